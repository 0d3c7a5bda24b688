"""Runs side by side in one HTML file, which needs no network and no script."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jinja2

from mmref.tools.bench.report import BenchReport, Run, Spread, Summary
from mmref.tools.bench.show import cells, figure

WIDTH, HEIGHT = 360, 220  # of a chart's plotting area


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    title: str
    open_loop: bool  # Poisson arrivals, rather than a fixed number of streams


@dataclass(frozen=True)
class Chart:
    title: str
    x_ticks: dict[float, str]  # by position
    y_ticks: dict[float, str]
    target: float | None
    series: dict[str, list[Point]]


def page(template: str, report: BenchReport, **facts: object) -> str:
    by_label: dict[str, list[tuple[Run, Summary]]] = {}
    for run in report.runs:
        by_label.setdefault(run.label, []).append((run, run.summary(report.targets)))
    charts = [
        _chart("Median TTFT, ms", by_label, report.targets.first_token, lambda s: s.first_token),
        _chart("Median TPOT, ms", by_label, report.targets.per_token, lambda s: s.per_token),
    ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mmref.tools.bench"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["figure"] = figure
    return environment.get_template(template).render(
        facts,
        report=report,
        charts=[chart for chart in charts if chart],
        tables={label: [(run.load, cells(summary)) for run, summary in runs] for label, runs in by_label.items()},
        stages={label: _stages(runs[0][1]) for label, runs in by_label.items()},
        width=WIDTH,
        height=HEIGHT,
    )


def _stages(summary: Summary) -> dict[str, float]:
    """Seconds of a median request. Only mmref's server accounts for its stages."""
    if summary.stages or not summary.first_token:
        return summary.stages
    decode = summary.per_token.p50 * (summary.output_tokens - 1) if summary.per_token else 0
    return {"up to the first token": summary.first_token.p50, "decode": decode}


def _chart(
    title: str,
    by_label: dict[str, list[tuple[Run, Summary]]],
    target: float,
    spread: Callable[[Summary], Spread | None],
) -> Chart | None:
    found = {
        label: sorted(
            (each.requests_per_second, 1000 * y.p50, run.load)
            for run, each in runs
            if (y := spread(each)) and y.p50 > 0
        )
        for label, runs in by_label.items()
    }
    if not (everything := [point for points in found.values() for point in points]):
        return None
    xs, ys = _ticks(max(x for x, *_ in everything)), _ticks(max(y for _, y, _ in everything))

    def down(y: float) -> float:
        return round(HEIGHT * (1 - y / ys[-1]), 1)

    def across(x: float) -> float:
        return round(WIDTH * x / xs[-1], 1)

    series = {
        label: [Point(across(x), down(y), f"{load}: {figure(y)} ms", "stream" not in load) for x, y, load in points]
        for label, points in found.items()
    }
    line = down(1000 * target) if 1000 * target <= ys[-1] else None
    return Chart(title, {across(x): f"{x:,g}" for x in xs}, {down(y): f"{y:,g}" for y in ys}, line, series)


def _ticks(most: float) -> list[float]:
    """Round numbers from 0 to just past `most`."""
    power = 10.0 ** math.floor(math.log10(most / 5))
    step = next(power * factor for factor in (1, 2, 5, 10) if 5 * power * factor >= most)
    return [step * number for number in range(math.ceil(most / step) + 1)]
