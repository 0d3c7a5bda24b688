"""Calls between workers, in the messages of `mmref serve`, over Dynamo's request plane."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

import msgspec
from dynamo.runtime import Client, Context
from msgspec.structs import replace

from mmref.errors import RequestError, WorkerLost
from mmref.server import messages as m
from mmref.server.runtime.failed import Failed
from mmref.server.worker.stages import Worker

HEARTBEAT_SECONDS = 0.5

Frame = dict[str, Any]


class Watch(m.Message, frozen=True):
    """Answered by `ModelInfo`, then by a `Status` at each heartbeat. Silence is the only sign of a lost connection."""


Outcome = m.Reply | Failed | None  # None ends the replies: a stream that stops without it was cut short
CALLS, OUTCOMES = msgspec.msgpack.Decoder(m.Call | Watch), msgspec.msgpack.Decoder(Outcome)


class Member:
    """A worker of the deployment."""

    def __init__(self, name: str, stages: str) -> None:
        self.name = name
        self.stages = stages
        self.info: m.ModelInfo | None = None
        self.status = m.Status()
        self.ready = False  # a warmup request has passed through it, and it has not been lost since
        self.load = self.restarts = 0

    async def call(self, call: m.Call | Watch) -> AsyncGenerator[m.Reply]:
        counted = not isinstance(call, Watch)
        self.load += counted
        try:
            async with aclosing(self._call(call)) as replies:
                del call
                async for reply in replies:
                    yield reply
        except RequestError as error:
            raise Failed.of(error).error() from None  # a 502 or 504 becomes `WorkerLost`, which is retried
        finally:
            self.load -= counted

    def _call(self, call: m.Call | Watch) -> AsyncGenerator[m.Reply]:
        raise NotImplementedError


class Local(Member):
    """This process's worker."""

    info: m.ModelInfo

    def __init__(self, name: str, stages: str, worker: Worker) -> None:
        super().__init__(name, stages)
        self.worker, self.info, self.ready = worker, replace(worker.info, tokenizer=""), True

    def _call(self, call: m.Call | Watch) -> AsyncGenerator[m.Reply]:
        return self._heartbeats() if isinstance(call, Watch) else self.worker.call(call)

    async def _heartbeats(self) -> AsyncGenerator[m.Reply]:
        yield self.info
        while True:
            yield self.status
            await asyncio.sleep(HEARTBEAT_SECONDS)

    async def answer(self, request: Frame, context: Context) -> AsyncIterator[Frame]:
        """The endpoint that another worker's `Remote` calls."""
        frames: asyncio.Queue[Frame | None] = asyncio.Queue()

        async def produce() -> None:
            last = None
            try:
                async with aclosing(self.call(CALLS.decode(request.pop("message")))) as replies:
                    async for reply in replies:
                        frames.put_nowait(_frame(reply))
            except Exception as error:
                last = Failed.of(error)
            frames.put_nowait(_frame(last))

        # When the caller hangs up, Dynamo only marks the context. The call runs in a task so that it can be cancelled.
        work, stopped = asyncio.create_task(produce()), context.async_killed_or_stopped()
        work.add_done_callback(lambda _: frames.put_nowait(None))
        stopped.add_done_callback(lambda _: work.cancel())
        try:
            while (frame := await frames.get()) is not None:
                yield frame
        finally:
            stopped.cancel()


class Remote(Member):
    """One instance of an endpoint."""

    def __init__(self, stage: str, client: Client, instance: int) -> None:
        super().__init__(name_of(stage, instance), stage)
        self.client = client
        self.instance = instance
        self._calls: set[asyncio.Queue[Outcome]] = set()

    def lose(self, error: RequestError) -> None:
        """Fail the calls under way."""
        self.ready, self.info = False, None
        for outcomes in self._calls:
            outcomes.put_nowait(Failed.of(error))

    async def _call(self, call: m.Call | Watch) -> AsyncGenerator[m.Reply]:
        outcomes, context = asyncio.Queue[Outcome](), Context()
        self._calls.add(outcomes)
        receiving = asyncio.create_task(self._receive(_frame(call), context, outcomes))
        del call
        try:
            while (outcome := await outcomes.get()) is not None:
                if isinstance(outcome, Failed):
                    raise outcome.error()
                yield outcome
        finally:
            self._calls.remove(outcomes)
            context.stop_generating()
            receiving.cancel()

    async def _receive(self, request: Frame, context: Context, outcomes: asyncio.Queue[Outcome]) -> None:
        cause = "stopped unexpectedly"
        try:
            frames = await self.client.direct(request, self.instance, annotated=False, context=context)
            del request
            async for frame in frames:
                outcomes.put_nowait(outcome := OUTCOMES.decode(frame["message"]))
                if outcome is None or isinstance(outcome, Failed):
                    return
        except Exception as error:  # Dynamo raises plain `Exception` and `ValueError` too
            cause = "cannot be reached: " + str(error).partition("\n")[0]
        self.lose(WorkerLost(f"worker {self.name} {cause}"))


def name_of(stages: str, instance: int) -> str:
    return f"{stages}-{instance:x}"


def _frame(message: m.Message | None) -> Frame:
    return {"message": msgspec.msgpack.encode(message)}
