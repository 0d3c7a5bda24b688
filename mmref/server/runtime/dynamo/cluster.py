"""Routing among workers that come and go."""

import asyncio
import hashlib
import logging
from contextlib import aclosing

from dynamo.runtime import Client
from msgspec.structs import replace

from mmref.errors import RequestError, WorkerLost
from mmref.server import messages as m
from mmref.server.frontend.router import Router
from mmref.server.frontend.warmup import warm_up
from mmref.server.runtime.dynamo.peers import Local, Member, Remote, Watch
from mmref.tasks import race
from mmref.topology import STAGES

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.1  # Dynamo's client keeps the list of instances in memory, and has no callback for changes
RETRY_SECONDS = 1.0


class DynamoRuntime(Router[Member]):
    """The prefill worker's view: itself, and the encode and decode workers that discovery lists."""

    def __init__(self, local: Local, multimodal: bool, timeout_seconds: float) -> None:
        super().__init__([local], lambda member: member.ready)
        self.local = local
        self.multimodal = multimodal
        self.timeout_seconds = timeout_seconds
        self.router = self
        tokenizer = local.worker.preprocessor.checkpoint.tokenizer.backend_tokenizer
        self.info = replace(local.info, tokenizer=tokenizer.to_str())

    def choose(self, stage: str, content_hash: str | None = None) -> Member:
        """Rendezvous hashing: all prefill workers pick one encoder for an item, and few items move if one leaves."""
        if stage == "E" and (encoders := self.candidates(stage)):
            return max(encoders, key=lambda each: hashlib.sha256(f"{each.name} {content_hash}".encode()).digest())
        return super().choose(stage, content_hash)

    async def until_complete(self) -> None:
        for stage in "EPD" if self.multimodal else "PD":
            if not self.candidates(stage):
                logger.info("waiting for a worker to %s, with the same checkpoint", STAGES[stage])
            while not self.candidates(stage):  # noqa: ASYNC110
                await asyncio.sleep(POLL_SECONDS)
        if len(self.workers) == 1:
            await warm_up(self, self.local.info, self.multimodal)

    async def follow(self, stage: str, client: Client) -> None:
        """Track the workers that discovery lists for a stage. One that leaves finishes its calls, and gets no more."""
        kept: dict[Remote, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                listed = set(client.instance_ids())
                for instance in listed - {remote.instance for remote in kept if remote in self.workers}:
                    self.workers.append(remote := Remote(stage, client, instance))
                    kept[remote] = group.create_task(self._keep(remote))
                for remote in list(kept):
                    if remote in self.workers and remote.instance not in listed:
                        logger.info("worker %s has left", remote.name)
                        self.workers.remove(remote)
                    if remote not in self.workers and not remote.load:
                        kept.pop(remote).cancel()
                await asyncio.sleep(POLL_SECONDS)

    async def _keep(self, remote: Remote) -> None:
        last = None
        while True:
            try:
                await race(self._listen(remote), self._admit(remote))
            except RequestError as error:
                if remote.ready or error.message != last:
                    logger.warning("%s", last := error.message)
                remote.lose(error)
            await asyncio.sleep(RETRY_SECONDS)

    async def _listen(self, remote: Remote) -> None:
        try:
            async with asyncio.timeout(self.timeout_seconds) as silence, aclosing(remote.call(Watch())) as replies:
                async for reply in replies:
                    silence.reschedule(asyncio.get_running_loop().time() + self.timeout_seconds)
                    if isinstance(reply, m.ModelInfo):
                        remote.info = reply
        except TimeoutError:
            raise WorkerLost(f"worker {remote.name} has been silent for {self.timeout_seconds:g} s", 504) from None

    async def _admit(self, remote: Remote) -> None:
        """Send a warmup request through the worker, which also shows that NIXL can reach it. Never returns."""
        while not remote.ready:
            known = sorted((member for member in self.workers if member.info), key=lambda member: member.ready)
            route = {member.stages: member for member in known} | {remote.stages: remote}
            router = Router(list(route.values()), lambda _: True)
            if not (remote.info and router.candidates("D")):
                await asyncio.sleep(POLL_SECONDS)
                continue
            # Unless this worker encodes, a decode worker is warmed up with text, so that it needs no encoder.
            await warm_up(router, self.local.info, self.multimodal and "E" in remote.stages + self.local.stages)
            remote.ready = True
        logger.info("worker %s has joined", remote.name)
        await asyncio.Future()
