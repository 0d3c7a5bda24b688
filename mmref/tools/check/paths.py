"""Chooses a way at each branch that a script's text does not decide, until every way has been tried once."""

from collections.abc import Iterator
from contextlib import contextmanager

from mmref.tools.check.limits import Budget

MAX_RUNS = 40

Way = tuple[int, int]  # where the branch is, and which of its options


class Paths:
    def __init__(self) -> None:
        self._trail: tuple[Way, ...] = ()  # the choices that enclose what is being read
        self.cut_short: int | None = None  # the first branch that was left untried
        self._trails: dict[Way, tuple[Way, ...]] = {}
        self._tried: set[Way] = set()
        self._wanted: set[Way] = set()

    def choose(self, at: int, options: int, usual: int = 0) -> int:
        """The first run takes the usual way everywhere. Later ones make for what is still untried."""
        for option in range(options):
            self._trails.setdefault((at, option), self._trail)
        choice = next((option for option in (usual, *range(options)) if (at, option) in self._wanted), usual)
        self._tried.add((at, choice))
        return choice

    @contextmanager
    def inside(self, way: Way) -> Iterator[None]:
        trail = self._trail
        self._trail = (*trail[-MAX_RUNS:], way)
        try:
            yield
        finally:
            self._trail = trail

    def runs(self, budget: Budget) -> Iterator[None]:
        """One turn for each run that has something new to try, while the budget lasts."""
        for _ in range(MAX_RUNS):
            tried = len(self._tried)
            yield
            untried = self._trails.keys() - self._tried
            if not untried or len(self._tried) == tried:
                return
            self._wanted = untried | {step for way in untried for step in self._trails[way]}
            if budget.low:
                break
        self.cut_short = min(at for at, _ in untried)
