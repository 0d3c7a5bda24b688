"""A pattern placed on GPUs, and the habits of the engine that runs it."""

import math
from dataclasses import dataclass, replace
from typing import Self

from mmref.tools.catalogue import BACKENDS
from mmref.tools.plan.fit import Parallel
from mmref.tools.plan.hardware import Gpu
from mmref.topology import Group, Pattern


@dataclass(frozen=True)
class Pool:
    stages: str
    replicas: int
    parallel: Parallel = Parallel()  # noqa: RUF009
    kv_bytes: int = 0
    lockstep: bool = False  # the replicas begin every step together


@dataclass(frozen=True)
class Layout:
    pools: tuple[Pool, ...]
    shared: bool = False  # the encoders are processes on the prefill workers' GPUs

    @property
    def pattern(self) -> Pattern:
        return Pattern(tuple(Group(pool.stages, pool.replicas) for pool in self.pools))

    @property
    def counts(self) -> str:
        """Such as `1E/7PD`. Unlike a pattern's name, it always has its numbers."""
        return "/".join(map(str, self.pattern.groups))

    @property
    def gpus(self) -> int:
        return sum(pool.replicas * pool.parallel.tp for pool in self.pools[self.shared :])

    def reduced(self) -> tuple[Self, int]:
        """The smallest layout of which this is so many copies."""
        copies = math.gcd(*(1 if pool.lockstep else pool.replicas for pool in self.pools))
        return replace(self, pools=tuple(replace(p, replicas=p.replicas // copies) for p in self.pools)), copies

    def __str__(self) -> str:
        spread = {pool.stages: pool.parallel for pool in self.pools if pool.stages != "E"}
        notes = [f"{stages} at {parallel}" for stages, parallel in spread.items() if parallel.tp > 1]
        if len(set(spread.values())) == 1:
            notes = [note.partition(" at ")[2] for note in notes[:1]]
        return ", ".join([self.counts, *notes, *["shared GPUs"] * self.shared])


@dataclass(frozen=True)
class EngineProfile:
    """vLLM's habits, unless changed."""

    chunk: int = 8192  # prompt tokens a step
    max_running: int = 256
    interleaves: bool = False  # streams get a step between the tower's layers, and not only after the whole item
    least_loaded: bool = False  # otherwise requests go to the workers in turn
    video_at_prefill: bool = False  # even where there is an encode worker
    spreads_items: bool = True  # of one request, over the encode workers; otherwise one of them takes all
    frames_of: str = ""  # the backend that picks the frames, if the traffic has video

    @classmethod
    def of(cls, backend: str, gpu: Gpu, video: bool = False) -> Self:
        habits = BACKENDS[backend].habits
        if habits.like_mmref:
            return cls(128 if gpu.name == "CPU" else 4096, 64, interleaves=True, least_loaded=True)
        # As in vLLM's `EngineArgs.get_batch_defaults`.
        limits = (2048, 256) if gpu.gib < 70 or gpu.name == "A100" else (8192 if gpu.gib < 160 else 16384, 1024)
        at_prefill = video and BACKENDS[backend].deployment("E/PD").media["video"].worker != "E"
        return cls(*limits, video_at_prefill=at_prefill, spreads_items=habits.spreads_items, frames_of=backend * video)
