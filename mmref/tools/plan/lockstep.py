"""Replicas that begin every step together, as those of vLLM's `--data-parallel-size` did until December 2025."""

from collections.abc import Generator

import simpy

from mmref.tools.plan.costs import Costs
from mmref.tools.plan.layout import EngineProfile, Pool
from mmref.tools.plan.worker import SimulatedWorker


class Barrier:
    """Opens when all the replicas that have work are at it."""

    def __init__(self, env: simpy.Environment) -> None:
        self.env, self.opened = env, env.event()
        self.busy = self.arrived = 0

    def arrive(self) -> simpy.Event:
        opened = self.opened
        self.arrived += 1
        self._open_if_all_are_here()
        return opened

    def leave(self) -> None:
        self.busy -= 1
        self._open_if_all_are_here()

    def _open_if_all_are_here(self) -> None:
        if self.arrived == self.busy:
            self.opened.succeed()
            self.opened, self.arrived = self.env.event(), 0


class Rank(SimulatedWorker):
    """A step takes as long as the slowest replica's, so one request's images hold up the streams of all."""

    def __init__(self, barrier: Barrier, pool: Pool, costs: Costs, engine: EngineProfile) -> None:
        super().__init__(barrier.env, pool, costs, engine)
        self.barrier = barrier

    def _run(self) -> Generator[simpy.Event, None, None]:
        while True:
            self.barrier.busy += 1
            while self.batches or self.waiting or self.prefilling or self.streams:
                yield self.barrier.arrive()
                if self.batches:
                    yield from self._encode_turn()
                    yield self.env.timeout(0)  # its requests join this same step
                self._admit()
                yield from self._step()
            self.barrier.leave()
            yield from self._coast()
