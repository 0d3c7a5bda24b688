"""Every way to spend the same GPUs on a pattern."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from mmref.tools.plan.fit import Fit, fit, parallels
from mmref.tools.plan.hardware import Cluster
from mmref.tools.plan.layout import Layout, Pool
from mmref.tools.plan.shape import Shape
from mmref.topology import Pattern


@dataclass(frozen=True)
class Candidates:
    shape: Shape
    cluster: Cluster
    longest: int
    most_tp: int

    def fits(self, encodes: bool = True, shared: bool = False) -> list[Fit]:
        gpu, spreads = self.cluster.gpu, parallels(self.shape, self.most_tp)
        return [fit(self.shape, gpu, parallel, self.longest, encodes, shared) for parallel in spreads]

    def layouts(self, pattern: Pattern, shared: bool = False) -> list[Layout]:
        """The last pool takes as many of the remaining GPUs as its workers can use."""
        stages = [group.stages for group in pattern.groups if not (shared and group.stages == "E")]
        found = []
        for fits in product(*(self._choices(each, shared) for each in stages)):
            for pools in _fill(list(zip(stages, fits, strict=True)), self.cluster.count):
                guests = [Pool("E", pools[0].replicas * pools[0].parallel.tp)] * shared
                found.append(Layout((*guests, *pools), shared))
        return found

    def why_not(self, pattern: Pattern, shared: bool = False) -> str:
        """For a pattern with no layouts."""
        needed = 0
        for stages in (group.stages for group in pattern.groups if not (shared and group.stages == "E")):
            if not (choices := self._choices(stages, shared)):
                widest = self.fits("E" in stages, shared and "P" in stages)[-1]
                return f"at {widest.parallel}, {widest.reason}"
            needed += choices[0].parallel.tp
        return f"it needs {needed} GPUs"

    def _choices(self, stages: str, shared: bool) -> list[Fit]:
        if stages == "E":
            return self.fits()[:1]
        return [each for each in self.fits("E" in stages, shared and "P" in stages) if not each.reason]


def _fill(kinds: list[tuple[str, Fit]], gpus: int) -> Iterator[list[Pool]]:
    (stages, own), *rest = kinds
    most = gpus // own.parallel.tp
    for replicas in range(1 if rest else max(1, most), most + 1):
        pool = Pool(stages, replicas, own.parallel, 0 if stages == "E" else own.kv_bytes)
        for others in _fill(rest, gpus - replicas * own.parallel.tp) if rest else [[]]:
            yield [pool, *others]
