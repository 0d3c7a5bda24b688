"""Which layouts answer wrongly, and which of the others to run."""

import math

from mmref.tools.bench.show import figure
from mmref.tools.sweep.record import ONE_WORKER, LayoutRecord, Record

# A layout that fails one of these gives answers about the wrong media, even if one worker fails it too.
ESSENTIAL = ("pictures", "noise", "baseline", "order", "prefix-cache")


def wrong_probes(layout: LayoutRecord, one_worker: LayoutRecord | None) -> list[str]:
    """Other faults that one worker has too are the engine's. They are reported, but no layout would avoid them."""
    shared = {name for name, probe in (one_worker or layout).probes.items() if probe.status == "fail"}
    failed = [name for name, probe in layout.probes.items() if probe.status == "fail"]
    return [name for name in failed if name in ESSENTIAL or name not in shared]


def is_compared(layout: LayoutRecord) -> bool:
    baseline = layout.probes.get("baseline")
    return layout.name == ONE_WORKER or (baseline is not None and baseline.status == "pass")


def judge(record: Record) -> None:
    """Sets the recommendation, its ties and the verdict."""
    record.recommended, record.tied = None, []
    candidates = [each for each in record.layouts if each.candidate]
    ok = [each for each in candidates if each.status == "ok"]
    left_out = {
        "Answers wrongly": [each.name for each in candidates if each.status == "wrong"],
        "Did not run": [each.name for each in candidates if each.status == "failed"],
        "Could not be compared with one worker": [each.name for each in ok if not is_compared(each)],
    }
    notes = [f"{why}: {'; '.join(names)}." for why, names in left_out.items() if names]
    record.verdict = " ".join([_choose(record, [each for each in ok if is_compared(each)]), *notes])


def _choose(record: Record, verified: list[LayoutRecord]) -> str:
    if not verified:
        return "No layout can be recommended."
    if not record.setup.load:
        return f"Nothing was timed. Verified: {'; '.join(each.name for each in verified)}."
    best = max(verified, key=lambda each: each.merit)
    if not best.goodput:
        return "No layout meets the targets. Loosen them, or make the media smaller."
    # Of layouts that the measurements cannot tell apart, the one with the fewest kinds of worker is easiest to run.
    tied = [each for each in verified if each.goodput and best.merit - each.merit <= _noise(best, each)]
    chosen = min(tied, key=lambda each: (each.pattern.count("/"), -each.merit))
    record.recommended, record.tied = chosen.name, [each.name for each in tied if each is not chosen]
    serves = f"It serves {figure(chosen.merit)} good requests a second" + " per GPU" * bool(chosen.gpus)
    if record.tied:
        return f"Run {chosen.name}. {serves}. It ties with {'; '.join(record.tied)}, and is no harder to run."
    if not (others := [each for each in verified if each is not chosen]):
        return f"Run {chosen.name}. {serves}."
    second = max(others, key=lambda each: each.merit)
    return f"Run {chosen.name}. {serves}, against {figure(second.merit)} for {second.name}."


def _noise(*layouts: LayoutRecord) -> float:
    return math.hypot(*(each.noise / max(1, each.gpus) for each in layouts))
