"""One workload at each level of load, on each endpoint in turn."""

import math
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from msgspec.structs import replace

from mmref.errors import UserError
from mmref.tools.bench.content import fill
from mmref.tools.bench.load import Load
from mmref.tools.bench.report import Run
from mmref.tools.bench.workload import TrafficRequest, Workload, poisson
from mmref.tools.endpoint import Body, Endpoint, connect

MOST_STREAMS = 1000  # the SDK's pool of connections
WARMUP_TOKENS = 4


@dataclass(frozen=True)
class Level:
    """With neither set, requests go at the times that their trace gives."""

    streams: int = 0
    rate: float = 0

    def __str__(self) -> str:
        if self.streams:
            return f"{self.streams} stream{'s' * (self.streams > 1)}"
        return f"{self.rate:g} a second" if self.rate else "as traced"


def parse_levels(concurrency: str | None, rate: str | None) -> list[Level]:
    try:
        streams = [int(part) for part in concurrency.split(",")] if concurrency is not None else []
        rates = [float(part) for part in rate.split(",")] if rate is not None else []
    except ValueError:
        streams, rates = [0], []
    if not all(1 <= each <= MOST_STREAMS for each in streams) or not all(0 < each < math.inf for each in rates):
        raise UserError(f"--concurrency takes counts up to {MOST_STREAMS} and --rate takes positive numbers: 1,4,16")
    return [*(Level(streams=each) for each in streams), *(Level(rate=each) for each in rates)]


@dataclass(frozen=True)
class Bench:
    workload: Workload
    requests: int
    seed: int
    folder: Path | None = None
    trace: list[TrafficRequest] | None = None
    extra_body: Body = field(default_factory=dict)
    warmup: int = 1

    @property
    def traffic(self) -> str:
        if self.trace:
            return f"a trace of {len(self.trace)} requests"
        return f"{self.workload}, with media from {self.folder.name}" if self.folder else str(self.workload)

    def prepare(self, level: Level | str) -> list[TrafficRequest]:
        """Each level has media of its own, which an earlier one cannot have left in a cache."""
        random = Random(f"{self.seed} {level}")
        return self.trace or fill(self.workload.requests(self.requests, random), random, self.folder)

    async def warm_up(self, endpoint: Endpoint, like: list[TrafficRequest]) -> None:
        """With drawn media in the shape of the first request that has any. A refusal ends the whole command."""
        shape, random = next((each for each in like if each.items), like[0]), Random(f"{self.seed} warm-up")
        items = tuple(replace(item, size=item.size or self.workload.image_sizes[0]) for item in shape.items)
        for _ in range(self.warmup):
            request = fill([TrafficRequest(items, min(shape.text_tokens, 256), WARMUP_TOKENS)], random)[0]
            if self.trace:  # a server that takes the trace need not take the fields of drawn requests
                request.body.pop("ignore_eos")
            (sample,) = await Load(endpoint, self.extra_body).concurrently([request], 1)
            if sample.error:
                raise UserError(f"{endpoint.url} failed the warm-up request: {sample.error}")

    async def run(
        self,
        endpoint: Endpoint,
        level: Level,
        requests: list[TrafficRequest],
        on_done: Callable[[], None] = lambda: None,
    ) -> Run:
        load = Load(endpoint, self.extra_body, on_done)
        if level.streams:
            samples = await load.concurrently(requests, level.streams)
        elif level.rate:
            samples = await load.at_times(requests, poisson(level.rate, len(requests), Random(self.seed)))
        else:
            samples = await load.at_times(requests, [request.at or 0 for request in requests])
        label = endpoint.url.partition("://")[2].removesuffix("/v1")
        return Run(label, endpoint.model, self.traffic, str(level), self.seed, 1, samples, self.extra_body)

    async def compare(
        self,
        urls: list[str],
        levels: list[Level],
        api_key: str | None = None,
        model: str | None = None,
        timeout_seconds: float = 600,
        on_done: Callable[[], None] = lambda: None,
    ) -> list[list[Run]]:
        """Each endpoint's runs. No two are under load at once, since they may share a machine."""
        runs: list[list[Run]] = [[] for _ in urls]
        async with AsyncExitStack() as stack:
            endpoints = [await stack.enter_async_context(connect(url, api_key, model, timeout_seconds)) for url in urls]
            for level in levels:
                requests = self.prepare(level)
                for endpoint, own in zip(endpoints, runs, strict=True):
                    if not own:
                        await self.warm_up(endpoint, requests)
                    own.append(await self.run(endpoint, level, requests, on_done))
        return runs
