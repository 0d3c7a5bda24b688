"""Running the probes in turn, and saving the requests behind each failure."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from mmref.errors import UserError
from mmref.files import write_whole
from mmref.tools.endpoint import NO_ANSWER
from mmref.tools.verify.probes import Probe
from mmref.tools.verify.probes.baseline import record
from mmref.tools.verify.report import BaselineAnswers, Exchange, Finding, ProbeResult, VerifyReport
from mmref.tools.verify.session import Failure, Session, Untestable

PROBES_PAGE = "docs/reference/probes.md"


async def run(
    session: Session, probes: Sequence[Probe], folder: Path, show: Callable[[VerifyReport], None] = lambda _: None
) -> VerifyReport:
    """`show` sees the report before the first probe and after each."""
    report = VerifyReport(session.endpoint.url, session.endpoint.model, session.seed)
    show(report)
    await session.greet()
    fatal = ""
    for probe in probes:
        if fatal:
            result = ProbeResult(probe.name, "not testable", f"the endpoint has not answered since the {fatal} probe")
        else:
            result = await _run_probe(session, probe, folder / str(session.seed))
            if not await _survived(session):
                fatal = probe.name
                if not result.findings:
                    session.tally.failures.append(Failure("the endpoint stopped answering", session.tally.answers[-1]))
                    result = _result(session, probe, "", folder / str(session.seed))
        report.probes.append(result)
        report.ok &= result.status != "fail"
        show(report)
    if report.ok and session.refusal and not session.modalities:
        raise UserError(f"{report.url} took no media, so there is nothing to verify: {session.refusal}")
    report.reference = session.reference
    return report


async def live_reference(session: Session) -> BaselineAnswers:
    await session.greet()
    session.begin("baseline")
    try:
        return await record(session)
    except (Failure, Untestable) as error:
        raise UserError(f"--baseline {session.endpoint.url}: {error}") from None


async def _run_probe(session: Session, probe: Probe, folder: Path) -> ProbeResult:
    session.begin(probe.name)
    tally, summary = session.tally, ""
    try:
        summary = await probe.check(session) or ", ".join(tally.checked)
    except Failure as failure:
        tally.failures.append(failure)
    except Untestable as reason:
        tally.unchecked = {"": str(reason)}
    return _result(session, probe, summary, folder)


def _result(session: Session, probe: Probe, summary: str, folder: Path) -> ProbeResult:
    tally = session.tally
    usages = [answer.reply.usage for answer in tally.answers if answer.reply.usage]
    result = ProbeResult(
        probe.name,
        "pass",
        summary,
        [f"{case}: {reason}" for case, reason in tally.unchecked.items() if case],
        len(tally.answers),
        sum(usage.prompt_tokens for usage in usages),
        sum(usage.completion_tokens for usage in usages),
        link=f"{PROBES_PAGE}#{probe.name}",
    )
    if tally.failures:
        more = len(tally.failures) - 1
        result.status, result.detail = "fail", tally.failures[0].problem + (f" (and {more} more)" if more else "")
        result.likely_cause = probe.cause
        if all(failure.answers[-1].reply.status >= 500 for failure in tally.failures):
            result.likely_cause = f"An error inside the server, which its log should name. Usually: {probe.cause}"
        for number, failure in enumerate(tally.failures, 1):
            result.findings.append(_save(failure, session.endpoint.model, folder / f"{probe.name}-{number}"))
    elif (tally.unchecked and not tally.checked) or "" in tally.unchecked:
        result.status, result.detail = "not testable", "; ".join(dict.fromkeys(tally.unchecked.values()))
        result.unchecked = []
    return result


def _save(failure: Failure, model: str, stem: Path) -> Finding:
    exchanges = []
    for letter, answer in enumerate(failure.answers, ord("a")):
        path, saved = Path(f"{stem}{chr(letter)}.json"), ""
        # A read-only folder is no reason to lose the report, which says that nothing was saved.
        with suppress(OSError, UserError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, json.dumps({"model": model} | answer.request, indent=2).encode() + b"\n")
            saved = str(path)
        exchanges.append(Exchange(answer.sent, answer.received, saved))
    return Finding(failure.problem, exchanges)


async def _survived(session: Session) -> bool:
    """After a server error, see whether the first request still works. If not, no later probe means much."""
    replies = [answer.reply for answer in session.tally.answers]
    if not any(reply.status == NO_ANSWER or reply.status >= 500 for reply in replies):
        return True
    status = (await session.endpoint.chat(session.greeting)).status
    return NO_ANSWER < status < 500
