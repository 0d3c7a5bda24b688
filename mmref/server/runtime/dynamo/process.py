"""The life of one worker process: load, join, serve, and leave."""

import asyncio
import hashlib
import logging
import signal
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from dynamo.llm import ModelInput, ModelRuntimeConfig, ModelType, WorkerType, register_model
from dynamo.runtime import DistributedRuntime, Endpoint
from prometheus_client import generate_latest

from mmref.errors import UserError
from mmref.server import messages as m
from mmref.server.frontend.admission import Admission
from mmref.server.frontend.metrics import Metrics
from mmref.server.frontend.pipeline import Pipeline
from mmref.server.frontend.route import ask
from mmref.server.models.fingerprint import fingerprint
from mmref.server.runtime.dynamo.chat import answer_chat
from mmref.server.runtime.dynamo.cluster import POLL_SECONDS, DynamoRuntime
from mmref.server.runtime.dynamo.peers import Local, name_of
from mmref.server.settings import Settings
from mmref.server.worker.stages import Worker
from mmref.tasks import race
from mmref.topology import STAGES

logger = logging.getLogger(__name__)

GRACE_SECONDS = 1.0  # for the others to learn that this worker has left


@dataclass(frozen=True)
class Place:
    """A worker's place in a Dynamo deployment."""

    stages: str
    namespace: str
    discovery_backend: str
    peer_timeout: float


class Expelled(Exception):
    """Dynamo's runtime has stopped, as when its lease in etcd runs out. Only a new process can start another."""


class DynamoProcess:
    """`settings.model` must be a folder, and `settings.served_model_name` must be set."""

    def __init__(self, settings: Settings, place: Place, worker: Worker) -> None:
        self.settings = settings
        self.place = place
        try:
            self.runtime = DistributedRuntime(asyncio.get_running_loop(), place.discovery_backend, "tcp")
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise UserError(f"cannot use {place.discovery_backend} for discovery: {cause}") from None
        config = Path(settings.model, "config.json").read_bytes()
        self.checkpoint = hashlib.sha256(config + fingerprint(Path(settings.model)).encode()).hexdigest()[:12]
        self.endpoint = self._endpoint("P" if "P" in place.stages else place.stages)
        worker.name = name_of(place.stages, self.endpoint.connection_id())
        self.local = Local(worker.name, place.stages, worker)
        self.cluster = DynamoRuntime(self.local, settings.enable_multimodal, place.peer_timeout)
        self.admission = Admission(settings.max_requests)
        self.metrics = Metrics(self.admission, [self.local])
        self.endpoint.metrics.register_prometheus_expfmt_callback(
            lambda: generate_latest(self.metrics.registry).decode()
        )

    def _endpoint(self, stage: str) -> Endpoint:
        """The name includes the checkpoint's hash, because workers with different weights must not find each other."""
        component = "backend" if stage == "P" else f"{STAGES[stage]}-{self.checkpoint}"
        return self.runtime.endpoint(f"{self.place.namespace}.{component}.generate")

    async def run(self) -> None:
        remote = [stage for stage in "ED" if "P" in self.place.stages and stage not in self.place.stages]
        following = [self.cluster.follow(stage, await self._endpoint(stage).client()) for stage in remote]
        await race(self._serve(), self._until_stuck(), self._until_told_to_stop(), *following)

    async def _serve(self) -> None:
        handler: Callable[..., AsyncIterator[Any]] = self.local.answer
        if "P" in self.place.stages:
            await self.cluster.until_complete()
            handler = partial(answer_chat, Pipeline(self.settings, self.cluster, self.admission, self.metrics))
        serving = asyncio.ensure_future(self.endpoint.serve_endpoint(handler))
        if "P" in self.place.stages:
            await self._register()
        logger.info("worker %s is serving checkpoint %s", self.local.name, self.checkpoint)
        await serving
        raise Expelled

    async def _register(self) -> None:
        """Register with Dynamo's frontend as a whole model that takes text, so that it forwards the client's request.

        A worker that takes tokens would never see `input_audio` or `logit_bias`, and could not tell a control token
        that a user typed from one that the template wrote.
        """
        config = ModelRuntimeConfig()
        config.context_length = self.cluster.context_length
        await register_model(
            ModelInput.Text,
            ModelType.Chat,
            self.endpoint,
            self.settings.model,
            self.settings.served_model_name,
            worker_type=WorkerType.Aggregated,
            runtime_config=config,
        )

    async def _until_stuck(self) -> None:
        """Keeps the status fresh. If the device hangs or fails, the worker exits so that it can be replaced."""
        while self.local.status.stalled_seconds < self.settings.stall_timeout:
            await asyncio.sleep(POLL_SECONDS)
            self.local.status = await ask(self.local.worker, m.GetStatus(), m.Status)
            if self.local.status.failure:
                raise UserError(f"worker {self.local.name} failed: {self.local.status.failure}")
        raise UserError(f"the device has made no progress for {self.settings.stall_timeout:g} s")

    async def _until_told_to_stop(self) -> None:
        """SIGTERM lets calls finish; Ctrl-C does not wait for them."""
        loop, signals = asyncio.get_running_loop(), asyncio.Queue[int]()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, signals.put_nowait, number)

        async def drain() -> None:
            await asyncio.sleep(GRACE_SECONDS)
            while self.admission.requests or self.local.load:  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECONDS)
            await asyncio.sleep(POLL_SECONDS)  # the last replies are still on their way

        async def leave(graceful: bool) -> None:
            await self.endpoint.unregister_endpoint_instance()
            if graceful:
                await drain()

        graceful = await signals.get() == signal.SIGTERM
        limit = self.settings.request_timeout if graceful else GRACE_SECONDS
        await race(leave(graceful), asyncio.sleep(limit), signals.get())
