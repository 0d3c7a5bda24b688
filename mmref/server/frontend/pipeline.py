"""The life of one chat request, from its first byte to its last token. Both runtimes take every request through it."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable
from contextlib import aclosing
from functools import cached_property
from typing import Any, Protocol

from msgspec.structs import replace

from mmref.errors import RequestError
from mmref.limits import LIMITS, MIB
from mmref.server import messages as m
from mmref.server.frontend.admission import Admission, Ticket
from mmref.server.frontend.completion import Choice, Completion
from mmref.server.frontend.intake import Intake
from mmref.server.frontend.metrics import Metrics
from mmref.server.frontend.responses import ChatCompletion
from mmref.server.frontend.router import Router
from mmref.server.frontend.schema import ChatRequest
from mmref.server.frontend.text import Vocabulary
from mmref.server.settings import Settings
from mmref.tasks import gather, race

logger = logging.getLogger(__name__)

CLIENT_GONE = 499
SMALL_BODY = 1 << 14  # bytes; a larger body is parsed in a thread, so that other streams go on meanwhile


class Runtime(Protocol):
    """All that the pipeline needs from whatever starts and reaches the workers."""

    @property
    def info(self) -> m.ModelInfo:
        """The model, with its tokenizer."""

    @property
    def router(self) -> Router[Any]: ...


class Pipeline:
    """What all requests share."""

    def __init__(self, settings: Settings, runtime: Runtime, admission: Admission, metrics: Metrics) -> None:
        self.settings = settings
        self.runtime = runtime
        self.admission = admission
        self.metrics = metrics
        self.model_name = settings.served_model_name or settings.model
        self.intake = Intake(settings)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.runtime.info.tokenizer)


class Chat:
    """One request. Its work runs in a task of its own, so that it ends by its deadline however slowly the client reads.

    `until_disconnect` returns when the client has gone. It is called only after `body` has been read.
    """

    completion: Completion

    def __init__(
        self, pipeline: Pipeline, body: AsyncIterable[bytes], until_disconnect: Callable[[], Awaitable[object]]
    ) -> None:
        self.pipeline = pipeline
        self.until_disconnect = until_disconnect
        self.progressed = asyncio.Event()  # a token has come, or the work has ended
        self.error: RequestError | None = None
        self.work = asyncio.create_task(self._work(body))
        self.work.add_done_callback(lambda _: self.progressed.set())

    async def whole(self) -> ChatCompletion:
        await self.work
        if self.error:
            raise self.error
        return self.completion.whole()

    async def chunks(self) -> AsyncGenerator[list[ChatCompletion]]:
        """Yields what is new each time, and then raises the request's error if it has one."""
        try:
            done = False
            while not done:
                await self.progressed.wait()
                self.progressed.clear()
                done = self.work.done()
                if hasattr(self, "completion") and (chunks := self.completion.chunks()):
                    yield chunks
            if self.error:
                raise self.error
        finally:
            self.work.cancel()

    async def _work(self, body: AsyncIterable[bytes]) -> None:
        timeout, status = self.pipeline.settings.request_timeout, CLIENT_GONE
        try:
            with self.pipeline.admission.admit() as ticket:
                async with asyncio.timeout(timeout):
                    start = time.time()
                    request = await self._read(body, ticket)
                    await race(self._generate(request, ticket, start), self._fail_on_disconnect())
            self.pipeline.metrics.observe(self.completion)
            status = 200
        except RequestError as error:
            self.error = RequestError(error.message, error.status, error.param)  # the copy frees the traceback
        except TimeoutError:
            self.error = RequestError(f"the request was not finished within --request-timeout, {timeout:g} s", 504)
        except Exception as error:
            logger.exception("a request failed")
            self.error = RequestError(f"internal error: {type(error).__name__}", 500)
        finally:
            self.pipeline.metrics.requests.labels(self.error.status if self.error else status).inc()

    async def _read(self, body: AsyncIterable[bytes], ticket: Ticket) -> ChatRequest:
        pieces = []
        with ticket.uploading():
            async for piece in body:
                ticket.add_bytes(len(piece))
                check_body_size(ticket.nbytes)
                pieces.append(piece)
        data = b"".join(pieces)
        request = (
            ChatRequest.parse(data) if len(data) < SMALL_BODY else await asyncio.to_thread(ChatRequest.parse, data)
        )
        if request.model not in (None, "", self.pipeline.model_name):
            raise RequestError(f"model: this server serves only {self.pipeline.model_name!r}", 404, "model")
        ticket.add_sequences(request.n - 1)
        return request

    async def _fail_on_disconnect(self) -> None:
        await self.until_disconnect()
        raise RequestError("the client hung up", CLIENT_GONE)

    async def _generate(self, request: ChatRequest, ticket: Ticket, start: float) -> None:
        pipeline, router = self.pipeline, self.pipeline.runtime.router
        job = await pipeline.intake.prepare(request, pipeline.runtime.info, ticket.add_bytes)
        request.messages.clear()  # they hold the media as base64
        completion = self.completion = Completion(request, pipeline.model_name, pipeline.vocabulary, start)
        completion.spans += job.spans
        prompt = await router.render(job)

        async def follow(choice: Choice, media: list[m.Media]) -> None:
            # Each choice passes through the stages by itself. The caches keep the choices from repeating work.
            sampling = replace(job.sampling, seed=job.sampling.seed + (choice.index << 32))
            async with aclosing(router.generate(prompt, media, sampling, warmup=False)) as replies:
                async for reply in replies:
                    completion.add(choice, reply)
                    if isinstance(reply, m.Token):
                        self.progressed.set()
                        if not media:
                            ticket.drop_bytes()
                    if choice.finish_reason:
                        return

        choices = [follow(choice, list(job.media)) for choice in completion.choices]
        job.media.clear()
        await gather(choices)


def check_body_size(nbytes: int) -> None:
    if nbytes > LIMITS.body_bytes:
        raise RequestError(f"the body is larger than {LIMITS.body_bytes // MIB} MiB", 413)
