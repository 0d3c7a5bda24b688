"""The frontend's handle on one worker process."""

import asyncio
import os
import socket
import sys
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from mmref.server import messages as m
from mmref.server.frontend.route import ask
from mmref.server.runtime.local.wire import Connection
from mmref.server.settings import WORKER_ENVIRONMENT, Settings


class WorkerProcess:
    def __init__(self, name: str, stages: str, index: int) -> None:
        self.name = name
        self.stages = stages
        self.index = index
        self.process: asyncio.subprocess.Process | None = None
        self.connection: Connection | None = None
        self.info: m.ModelInfo | None = None
        self.status = m.Status()
        self.loaded = False
        self.ready = False  # loaded, and a warmup request has passed through it
        self.restarts = 0
        self.load = 0

    @property
    def connected(self) -> bool:
        return self.connection is not None and self.connection.failure is None

    async def start(self, settings: Settings) -> m.ModelInfo:
        ours, theirs = socket.socketpair()
        with theirs:
            await self._spawn(theirs)
        self.connection = Connection(self.name, *await asyncio.open_connection(sock=ours))
        self.info = await ask(self.connection, m.Start(settings, self.index), m.ModelInfo)
        self.loaded = True
        return self.info

    async def _spawn(self, theirs: socket.socket) -> None:
        self.process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "mmref.server.runtime.local.worker", self.name, str(theirs.fileno())),
            pass_fds=[theirs.fileno()],
            env=WORKER_ENVIRONMENT | dict(os.environ),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=sys.__stderr__,
            start_new_session=True,  # so that a signal to the frontend's group does not cut its requests short
        )

    async def stop(self, reason: str, status: int) -> None:
        """A worker keeps nothing that needs saving, so it is simply killed."""
        self.loaded = self.ready = False
        self.status = m.Status()
        if self.connection:
            self.connection.close(reason, status)
        if self.process:
            with suppress(ProcessLookupError):
                self.process.kill()
            await self.process.wait()

    async def report(self, seconds: float) -> m.Status:
        assert self.connection
        async with asyncio.timeout(seconds):  # unlike `wait_for` in Python 3.11, it never swallows a cancellation
            self.status = await ask(self.connection, m.GetStatus(), m.Status)
        return self.status

    async def call(self, call: m.Call) -> AsyncGenerator[m.Reply]:
        assert self.connection
        self.load += 1
        try:
            async with aclosing(self.connection.call(call)) as replies:
                del call
                async for reply in replies:
                    yield reply
        finally:
            self.load -= 1
