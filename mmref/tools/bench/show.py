"""Runs side by side in a terminal."""

from collections import Counter

from rich.console import Console
from rich.table import Column, Table

from mmref.tools.bench.report import BenchReport, Run, Summary

FEWEST_REQUESTS = {"p90": 10, "p99": 100}  # with fewer, the percentile would only repeat the slowest request


def figure(value: float | None) -> str:
    """Three significant digits or more, and never an exponent."""
    if value is None:
        return "–"
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 9.995 else 2 if value >= 0.1 or not value else 3}f}"


def cells(summary: Summary) -> dict[str, str]:
    shown = {"requests": f"{summary.requests}" + f" ({summary.failed} failed)" * bool(summary.failed)}
    times = {"TTFT": summary.first_token, "TPOT": summary.per_token, "longest ITL": summary.longest_pause}
    for name, spread in times.items():
        for point in ("p50", "p99", "max") if name == "longest ITL" else ("p50", "p90", "p99"):
            if summary.requests - summary.failed >= FEWEST_REQUESTS.get(point, 0):
                shown[f"{name} {point}, ms"] = figure(1000 * getattr(spread, point) if spread else None)
    shown |= {
        "requests/s": figure(summary.requests_per_second),
        "output tokens/s": figure(summary.tokens_per_second),
        "goodput, requests/s": figure(summary.goodput),
        "tokens in, out": f"{summary.prompt_tokens:,.0f}, {summary.output_tokens:,.0f}",
        "media reuse": f"{summary.media_reuse:.0%}",
    }
    if summary.cached_share:
        shown["prompt found in cache"] = f"{summary.cached_share:.0%}"
    return shown | {f"  {stage} p50, ms": figure(1000 * seconds) for stage, seconds in summary.stages.items()}


def show(report: BenchReport, console: Console) -> None:
    # The columns are the endpoints, with a table for each level of load. For one endpoint, they are its levels.
    alone = len({run.label for run in report.runs}) == 1 < len(report.runs)
    groups: dict[tuple[str, str], list[Run]] = {}
    for run in report.runs:
        groups.setdefault((run.traffic, run.label if alone else run.load), []).append(run)
    for (traffic, title), runs in groups.items():
        columns = [cells(run.summary(report.targets)) for run in runs]
        heads = [Column(run.load if alone else run.label, justify="right", overflow="fold") for run in runs]
        table = Table("", *heads, box=None)
        for name in dict.fromkeys(name for column in columns for name in column):
            table.add_row(name, *(column.get(name, "–") for column in columns))
        console.print(f"{title}: {traffic}", style="bold")
        console.print(table, "")
    if len(ranking := report.ranking()) > 1:
        table = Table("", "best at", *(Column(name, justify="right") for name in ("GPUs", "goodput per GPU")), box=None)
        for run in ranking:
            table.add_row(run.label, run.load, f"{run.gpus:g}", figure(run.summary(report.targets).goodput_per_gpu))
        console.print(table, "")
    console.print(f"Good means {report.targets}. Seed {', '.join({str(run.seed): 0 for run in report.runs})}.")
    for what, values in {
        "traffic": {traffic for traffic, _ in groups},
        "model": {r.model for r in report.runs},
    }.items():
        if len(values) > 1:
            console.print(f"These runs differ in their {what}, so the ranking may mislead.", style="yellow")
    errors = Counter((run.label, sample.error) for run in report.runs for sample in run.samples if sample.error)
    for (label, error), times in errors.most_common(5):
        console.print(f"{label}, {times}×: {error}", style="red")
