"""Calls between the frontend and a worker: MessagePack frames, many calls at once over one socket.

The socket is one of a pair, so no other process can reach it, and each side sees at once when the other is gone.
"""

import asyncio
import itertools
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, closing, suppress

import msgspec

from mmref.server import messages as m
from mmref.server.runtime.failed import Failed

# A frame is a call's number and a message. None hangs up the call, or ends its replies.
CALLS = msgspec.msgpack.Decoder(tuple[int, m.Call | None])
REPLIES = msgspec.msgpack.Decoder(tuple[int, m.Reply | Failed | None])


def _send(writer: asyncio.StreamWriter, number: int, message: m.Message | None) -> None:
    if not writer.is_closing():
        frame = msgspec.msgpack.encode((number, message))
        writer.writelines([len(frame).to_bytes(8), frame])


async def _frames(reader: asyncio.StreamReader) -> AsyncIterator[bytes]:
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            yield await reader.readexactly(int.from_bytes(await reader.readexactly(8)))


class Connection:
    """The calling side."""

    def __init__(self, name: str, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.name = name
        self._writer = writer
        self._numbers = itertools.count()
        self._calls: dict[int, asyncio.Queue[m.Reply | Failed | None]] = {}
        self._lost: Failed | None = None
        self.listening = asyncio.create_task(self._listen(reader))

    @property
    def failure(self) -> str | None:
        return self._lost.message if self._lost else None

    async def call(self, call: m.Call) -> AsyncGenerator[m.Reply]:
        number = next(self._numbers)
        _send(self._writer, number, call)  # before `try`, so that a call that was never sent is not hung up
        del call
        replies = self._calls[number] = asyncio.Queue()
        try:
            if self._lost:
                replies.put_nowait(self._lost)
            while (reply := await replies.get()) is not None:
                if isinstance(reply, Failed):
                    raise reply.error()
                yield reply
        finally:
            del self._calls[number]
            _send(self._writer, number, None)

    def close(self, reason: str, status: int = 502) -> None:
        """Fail every call, present and future."""
        if self._lost is None:
            self._lost = Failed(f"worker {self.name} {reason}", status)
            self._writer.transport.abort()
            for replies in self._calls.values():
                replies.put_nowait(self._lost)

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        try:
            async for frame in _frames(reader):
                number, reply = REPLIES.decode(frame)
                if number in self._calls:
                    self._calls[number].put_nowait(reply)
        finally:
            self.close("stopped unexpectedly")


async def answer_calls(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, handle: Callable[[m.Call], AsyncGenerator[m.Reply]]
) -> None:
    """The answering side. Returns when the caller is gone."""
    tasks: dict[int, asyncio.Task[None]] = {}

    async def answer(number: int, replies: AsyncGenerator[m.Reply]) -> None:
        try:
            async with aclosing(replies):
                async for reply in replies:
                    _send(writer, number, reply)
            _send(writer, number, None)
        except Exception as error:
            _send(writer, number, Failed.of(error))

    with closing(writer):
        async for frame in _frames(reader):
            number, call = CALLS.decode(frame)
            if call is None:
                tasks.pop(number).cancel()
            else:
                tasks[number] = asyncio.create_task(answer(number, handle(call)))
            del frame, call
