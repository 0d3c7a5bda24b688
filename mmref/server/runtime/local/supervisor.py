"""Starts the workers of a pattern, watches them, and replaces one that dies or stops making progress."""

import asyncio
import logging
import time
from contextlib import suppress

from mmref.errors import RequestError, UserError
from mmref.limits import MIB
from mmref.server import messages as m
from mmref.server.frontend.responses import WorkerState
from mmref.server.frontend.router import Router
from mmref.server.frontend.warmup import warm_up
from mmref.server.runtime.local.process import WorkerProcess
from mmref.server.settings import Settings
from mmref.tasks import gather, race

logger = logging.getLogger(__name__)

REPORT_SECONDS = 1.0
FIRST_DELAY, LONGEST_DELAY = 0.25, 30.0  # seconds before a restart; the delay doubles while a worker keeps dying
LOAD_TIMEOUTS = 10  # a restart may take this many stall timeouts


class Supervisor:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        pattern = settings.topology
        self.workers = [
            WorkerProcess(*names, index) for index, names in enumerate(zip(pattern.names, pattern.workers, strict=True))
        ]
        self.router = Router(self.workers, lambda worker: worker.ready and worker.connected)

    def states(self) -> list[WorkerState]:
        return [
            {
                "name": worker.name,
                "stages": worker.stages,
                "pid": worker.process.pid if worker.process else None,
                "device": worker.info.device if worker.info else None,
                "dtype": worker.info.dtype if worker.info else None,
                "ready": worker.ready and worker.connected,
                "restarts": worker.restarts,
                "weight_bytes": worker.info.weight_bytes if worker.info else {},
            }
            for worker in self.workers
        ]

    @property
    def info(self) -> m.ModelInfo:
        """From the last worker, which decodes and so has sent the tokenizer."""
        if not (info := self.workers[-1].info):
            raise RequestError("the model is still loading", 503)
        return info

    async def start(self) -> None:
        """Load and warm up every worker. A failure at start-up needs the user's attention, so it is not retried."""
        try:
            await gather(map(self._load, self.workers))
            # Send as many warmup requests as the largest group has replicas, so that every worker gets one.
            groups = [[w for w in self.workers if w.stages == group.stages] for group in self.settings.topology.groups]
            for replica in range(max(map(len, groups))):
                await self._warm_up([group[replica % len(group)] for group in groups])
        except RequestError as error:
            raise UserError(error.message) from None
        for worker in self.workers:
            worker.ready = True

    async def watch(self) -> None:
        await gather(map(self._keep_alive, self.workers))

    async def stop(self) -> None:
        await gather(worker.stop("was shut down", 503) for worker in self.workers)

    async def refresh(self) -> None:
        """Ask each worker for its figures. If one is slow to answer, its previous figures stay."""

        async def report(worker: WorkerProcess) -> None:
            with suppress(RequestError, TimeoutError):
                await worker.report(REPORT_SECONDS)

        await gather(report(worker) for worker in self.workers if worker.loaded)

    async def _load(self, worker: WorkerProcess) -> None:
        start = time.monotonic()
        info = await worker.start(self.settings)
        weights = " and ".join(f"{size / MIB:,.1f} MiB of {part}" for part, size in info.weight_bytes.items() if size)
        place = f"on {info.device} in {info.dtype}, {time.monotonic() - start:.1f} s"
        logger.info("worker %s loaded %s weights (%s)", worker.name, weights or "no", place)

    async def _warm_up(self, route: list[WorkerProcess]) -> None:
        await warm_up(Router(route, lambda worker: worker.loaded), self.info, self.settings.enable_multimodal)

    async def _keep_alive(self, worker: WorkerProcess) -> None:
        delay = FIRST_DELAY
        while True:
            born = time.monotonic()
            try:
                if not worker.loaded:
                    worker.restarts += 1
                    async with asyncio.timeout(LOAD_TIMEOUTS * self.settings.stall_timeout):
                        await self._load(worker)
                await race(self._until_stuck(worker), self._serve(worker))
                await worker.stop("stopped unexpectedly", 502)
            except TimeoutError:
                await worker.stop(f"made no progress for {self.settings.stall_timeout:g} s", 504)
            except (RequestError, OSError) as error:
                await worker.stop(f"failed ({error})", 502)
            delay = FIRST_DELAY if time.monotonic() - born > 2 * LONGEST_DELAY else min(2 * delay, LONGEST_DELAY)
            logger.warning("%s; restarting it in %g s", worker.connection and worker.connection.failure, delay)
            await asyncio.sleep(delay)

    async def _serve(self, worker: WorkerProcess) -> None:
        """Warm a restarted worker up once the other stages are there. Returns when it dies."""
        assert worker.connection
        while not worker.ready and worker.connected:
            others = {w.stages: w for w in sorted(self.workers, key=lambda w: w.ready) if w.loaded}
            try:
                await self._warm_up(list((others | {worker.stages: worker}).values()))
                worker.ready = True
                logger.info("worker %s is ready again", worker.name)
            except RequestError as error:
                if error.status == 500:
                    raise
                await asyncio.sleep(FIRST_DELAY)
        await asyncio.shield(worker.connection.listening)

    async def _until_stuck(self, worker: WorkerProcess) -> None:
        """Raises if the process is frozen, or if it answers but its device has hung or failed."""
        limit = self.settings.stall_timeout
        while (status := await worker.report(limit)).stalled_seconds < limit:
            if status.failure:
                raise RequestError(status.failure, 502)
            await asyncio.sleep(REPORT_SECONDS)
        raise TimeoutError
