"""What a run records, and the figures that follow from it. Times are in seconds."""

from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta, Struct

from mmref.errors import UserError
from mmref.files import read_text
from mmref.tools.bench.workload import Item, Targets


class Sample(Struct):
    """One request. Its moments count from the start of the run."""

    sent: float
    items: tuple[Item, ...] = ()
    chunks: list[float] = []  # when each piece of the answer arrived
    ended: float = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    stages: dict[str, float] = {}  # the server's own account, if it gives one
    error: str = ""

    @property
    def first_token(self) -> float:
        return self.chunks[0] - self.sent

    @property
    def per_token(self) -> float | None:
        """By tokens and not by chunks, since a chunk may hold several."""
        return (self.chunks[-1] - self.chunks[0]) / (self.output_tokens - 1) if self.output_tokens > 1 else None

    @property
    def longest_pause(self) -> float | None:
        return max((later - earlier for earlier, later in pairwise(self.chunks)), default=None)


class Spread(Struct, frozen=True):
    p50: float
    p90: float
    p99: float
    max: float


def spread(values: Iterable[float | None]) -> Spread | None:
    known = [value for value in values if value is not None]
    return Spread(*map(float, np.percentile(known, [50, 90, 99, 100]))) if known else None


class Summary(Struct, frozen=True):
    requests: int
    failed: int
    seconds: float
    first_token: Spread | None
    per_token: Spread | None
    longest_pause: Spread | None
    requests_per_second: float
    tokens_per_second: float
    goodput: float
    goodput_per_gpu: float
    prompt_tokens: float  # these two are means
    output_tokens: float
    media_reuse: float
    cached_share: float  # of prompt tokens, where the server says
    stages: dict[str, float]  # medians, over the requests that had the stage


class Run(Struct):
    label: str
    model: str
    traffic: str
    load: str
    seed: int
    gpus: Annotated[float, Meta(gt=0)]
    samples: Annotated[list[Sample], Meta(min_length=1)]
    options: dict[str, Any] = {}  # what `--extra-body` added to each request

    @property
    def answered(self) -> list[Sample]:
        return [sample for sample in self.samples if sample.chunks and not sample.error]

    def summary(self, targets: Targets) -> Summary:
        """A failed request adds to the run's length, and to nothing else."""
        done = self.answered
        seconds = max(1e-9, max(sample.ended for sample in self.samples) - min(sample.sent for sample in self.samples))
        good = sum(targets.met(sample.first_token, sample.per_token) for sample in done)
        prompt, output = sum(each.prompt_tokens for each in done), sum(each.output_tokens for each in done)
        items = [item for sample in self.samples for item in sample.items]
        names = dict.fromkeys(name for sample in done for name in sample.stages)
        return Summary(
            requests=len(self.samples),
            failed=len(self.samples) - len(done),
            seconds=seconds,
            first_token=spread(sample.first_token for sample in done),
            per_token=spread(sample.per_token for sample in done),
            longest_pause=spread(sample.longest_pause for sample in done),
            requests_per_second=len(done) / seconds,
            tokens_per_second=output / seconds,
            goodput=good / seconds,
            goodput_per_gpu=good / seconds / self.gpus,
            prompt_tokens=prompt / max(1, len(done)),
            output_tokens=output / max(1, len(done)),
            media_reuse=1 - len(set(items)) / len(items) if items else 0,
            cached_share=sum(sample.cached_tokens for sample in done) / max(1, prompt),
            stages={name: float(np.median([s.stages[name] for s in done if name in s.stages])) for name in names},
        )


class BenchReport(Struct):
    targets: Targets
    runs: Annotated[list[Run], Meta(min_length=1)]

    def ranking(self) -> list[Run]:
        """Each label's best run, by goodput per GPU and then by throughput per GPU."""

        def merit(run: Run) -> tuple[float, float]:
            summary = run.summary(self.targets)
            return summary.goodput_per_gpu, summary.requests_per_second / run.gpus

        best: dict[str, Run] = {}
        for run in sorted(self.runs, key=merit, reverse=True):
            best.setdefault(run.label, run)
        return list(best.values())

    def json(self) -> str:
        runs = [{"summary": run.summary(self.targets)} | msgspec.to_builtins(run) for run in self.runs]
        ranking = [run.label for run in self.ranking()]
        return msgspec.json.encode({"targets": self.targets, "ranking": ranking, "runs": runs}).decode()


def read_report(path: Path) -> BenchReport:
    try:
        return msgspec.json.decode(read_text(path), type=BenchReport)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a run saved by `mmref bench`: {error}") from None
