"""The report as a person reads it."""

import shlex
from collections import Counter
from collections.abc import Sequence

from rich.console import Console
from rich.padding import Padding
from rich.spinner import Spinner
from rich.table import Column, Table
from rich.text import Text

from mmref.tools.endpoint import CHAT
from mmref.tools.verify.report import ProbeResult, VerifyReport

STYLES = {"pass": "green", "fail": "bold red", "not testable": "yellow"}
FINDINGS_SHOWN = 2  # for each probe; the rest get a line each


def table(report: VerifyReport, pending: Sequence[str] = ()) -> Table:
    title = Text(f"{report.model!r} at {report.url}, seed {report.seed}", style="bold")
    columns = [Column("probe", no_wrap=True), Column("result", no_wrap=True), Column("tokens", justify="right")]
    rows = Table(*columns, Column(overflow="fold"), title=title, title_justify="left", box=None, pad_edge=False)
    for result in report.probes:
        detail = Text(result.detail)
        if result.unchecked:
            detail.append(f"; not checked: {', '.join(each.partition(':')[0] for each in result.unchecked)}", "dim")
        tokens = result.prompt_tokens + result.completion_tokens
        rows.add_row(result.name, Text(result.status, STYLES[result.status]), f"{tokens:,}" if tokens else "", detail)
    if pending:
        rows.add_row(pending[0], Spinner("dots"), "", Text(f"{len(pending) - 1} to follow", "dim"))
    return rows


def everything(report: VerifyReport, console: Console, has_key: bool) -> None:
    if not console.is_terminal:
        console.width = 120
    console.print(table(report))
    saved = []
    for result in report.probes:
        if result.findings:
            console.print(Text(f"\n{result.name} failed", STYLES["fail"]))
            console.print(Padding(_details(result), (0, 0, 0, 2), expand=False))
            saved += [each.request_file for each in result.findings[0].exchanges if each.request_file]
    if saved:
        key = ' -H "Authorization: Bearer $MMREF_API_KEY"' if has_key else ""
        command = f"curl {shlex.quote(report.url + CHAT)}{key} --json {shlex.quote(f'@{saved[0]}')}"
        console.print(Text(f"\nTo see a failure again, send its saved requests in order:\n  {command}"), soft_wrap=True)
    console.print(_summary(report))


def _details(result: ProbeResult) -> Table:
    grid = Table.grid(Column(style="dim", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for number, finding in enumerate(result.findings):
        grid.add_row("problem", Text(finding.problem, "bold"))
        for exchange in finding.exchanges:
            if number < FINDINGS_SHOWN:
                grid.add_row("sent", Text(exchange.sent))
                grid.add_row("got", Text(exchange.received))
            grid.add_row("saved as", Text(exchange.request_file or "nothing: --failures cannot be written"))
    grid.add_row("likely cause", Text(result.likely_cause))
    grid.add_row("read", Text(result.link))
    return grid


def _summary(report: VerifyReport) -> Text:
    counts = Counter(result.status for result in report.probes)
    requests = sum(result.requests for result in report.probes)
    tokens = sum(result.prompt_tokens + result.completion_tokens for result in report.probes)
    return Text(
        f"\n{counts['pass']} passed, {counts['fail']} failed, {counts['not testable']} not testable. "
        f"{requests} requests, {tokens:,} tokens. Repeat with --seed {report.seed}.",
        STYLES["pass" if report.ok else "fail"],
    )
