"""A whole deployment on one host: the HTTP server and its workers, started and stopped together."""

import asyncio
import logging
import os
import resource
import socket
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import uvicorn
from msgspec.structs import replace

from mmref.errors import RequestError, UserError
from mmref.families import check_options
from mmref.server.frontend.admission import Admission
from mmref.server.frontend.api import create_app
from mmref.server.frontend.metrics import Metrics
from mmref.server.frontend.pipeline import Pipeline
from mmref.server.models.download import find_checkpoint
from mmref.server.runtime.local.supervisor import Supervisor
from mmref.server.settings import Settings

logger = logging.getLogger(__name__)

LINGER_SECONDS = 5.0  # at shutdown, for clients to finish sending or reading once no answer is being worked on


class HttpServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Leave signals to the caller, which has workers to stop too."""
        yield


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET, backlog=2048
        )
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
        raise UserError(f"cannot listen on {host} port {port}: {reason}") from None


class LocalServer:
    """The port is taken first, so that a busy one is reported before anything is downloaded."""

    def __init__(self, settings: Settings, host: str, port: int, api_key: str | None = None) -> None:
        self.settings = settings
        self.socket = listen(host, port)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.socket.getsockname()[1]}"
        self.supervisor = Supervisor(replace(settings, model=str(find_checkpoint(settings.model))))
        admission = Admission(settings.max_requests)
        self.pipeline = Pipeline(settings, self.supervisor, admission, Metrics(admission, self.supervisor.workers))
        app = create_app(self.pipeline, self.supervisor, api_key)
        # Idle connections stay open longer than clients and proxies keep them, so none is closed just as it is reused.
        config = uvicorn.Config(
            app, lifespan="off", ws="none", log_config=None, access_log=False, timeout_keep_alive=75
        )
        self.http = HttpServer(config)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The server is ready inside the block. On leaving it, requests may finish, unless an exception ended it."""
        with suppress(ValueError):  # each connection and each open transfer is a file
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        serving, watching = asyncio.create_task(self.http.serve([self.socket])), None
        caller = asyncio.current_task()
        assert caller
        try:
            logger.info("starting %s: %s", self.settings.topology, ", ".join(self.settings.topology.names))
            await self.supervisor.start()
            self._check_defaults()
            watching = asyncio.create_task(self.supervisor.watch())
            # With no supervisor, nothing would restart a worker. So its failure ends the block, and is raised below.
            watching.add_done_callback(lambda done: done.cancelled() or caller.cancel())
            yield
            await self._drain(serving)
        finally:
            if watching:
                watching.cancel()
                await asyncio.wait([watching])
            await self.supervisor.stop()
            self.http.should_exit = True
            await asyncio.wait([serving], timeout=1)  # time enough to send the errors of requests that were cut off
            for connection in list(self.http.server_state.connections):  # of clients that have stalled
                connection.transport.abort()
            if watching and not watching.cancelled():
                watching.result()

    async def _drain(self, serving: asyncio.Task[None]) -> None:
        """Close the port and let answers finish. Each has a deadline, so only a stalled client could hold this up."""
        self.http.should_exit = True
        admission, deadline = self.pipeline.admission, time.monotonic() + LINGER_SECONDS
        while not serving.done() and time.monotonic() < deadline:
            if admission.requests > admission.uploads:
                deadline = time.monotonic() + LINGER_SECONDS
            await asyncio.wait([serving], timeout=0.1)

    def _check_defaults(self) -> None:
        try:
            check_options(self.settings.mm_processor_kwargs, self.supervisor.info.options)
        except RequestError as error:
            raise UserError(error.message) from None
        _ = self.pipeline.vocabulary  # parsing it would otherwise delay the first request
