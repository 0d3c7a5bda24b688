"""The recorded runs of `mmref verify` on real engines."""

from handbook.markdown import code, table
from handbook.matrices import CHECKOUT
from mmref.tools.catalogue import evidence
from mmref.tools.verify.probes import PROBES


def _link(probe: str) -> str:
    return f"[{probe}](/reference/probes.md#{probe})"


def _literal(text: str) -> str:
    """It may quote a server."""
    return "".join(f"\\{c}" if c in "\\`*_[]<>{}&" else c for c in text)


def _said(outcome: evidence.Outcome) -> str:
    problems = [each.problem + ("" if each.confirmed else " (did not recur)") for each in outcome.findings]
    unchecked = [f"not checked, {each}" for each in outcome.unchecked]
    return _literal("; ".join([*(problems or [outcome.detail]), *unchecked]))


def _status(outcome: evidence.Outcome) -> str:
    return {"fail": "**fail**", "not testable": "–"}.get(outcome.status, outcome.status)


def _releases(run: evidence.Run) -> str:
    return ", ".join(f"{name} {version}" for name, version in run.versions.items())


def _full_runs() -> list[evidence.Run]:
    return [run for run in evidence.runs() if len(run.probes) == len(PROBES)]


def probe_matrix() -> str:
    runs = _full_runs()
    rows = [[_link(probe.name), *(_status(run.probes[probe.name]) for run in runs)] for probe in PROBES]
    return table(["Probe", *(run.name for run in runs)], rows)


def probe_failures() -> str:
    sections = []
    for run in _full_runs():
        rows = [[_link(name), _said(outcome)] for name, outcome in run.probes.items() if outcome.findings]
        found = table(["Probe", "What happened"], rows) if rows else "No probe failed.\n"
        setting = f"Model: {run.model}. Releases: {_releases(run)}.\n\nCommand: {code(run.command)}"
        sections.append(f"### {run.name}\n\n{setting}\n\n{found}")
    return "\n".join(sections)


def baseline_results() -> str:
    compared = [(run, run.probes["baseline"]) for run in evidence.runs() if run.baseline_command]
    rows = [[run.name, run.model, _status(outcome), _brief(outcome)] for run, outcome in compared]
    return table(["Deployment", "Model", "Result", "Against one vLLM worker"], rows)


def _brief(outcome: evidence.Outcome) -> str:
    if not outcome.findings:
        return _literal(outcome.detail)
    return _literal(f"{len(outcome.findings)} answers differ. For {outcome.findings[0].problem}")


def recorded_runs() -> str:
    return "\n".join(_run(run) for run in evidence.runs() if run.script)


def _run(run: evidence.Run) -> str:
    verdict = "agrees with the baseline" if run.agrees and run.follows_images else "answers wrongly"
    change = " without its fix" if run.without_fix_for else ""
    stale = evidence.script_hash(CHECKOUT / run.script) != run.sha256 and not run.without_fix_for
    rows = [[_link(name), outcome.status, _said(outcome)] for name, outcome in run.probes.items()]
    return f"""::::{{dropdown}} {code(run.script)}{change} {verdict}{", but has changed since" if stale else ""}
Model: {run.model}. Hardware: {run.hardware}. Releases: {_releases(run)}. Date: {run.date}.
SHA-256: {code(run.sha256[:16])}. Seed: {run.seed}.

Command: {code(run.command)}

Baseline: {code(run.baseline_command)}

{table(["Probe", "Result", "Detail"], rows)}
::::
"""
