import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mmref.errors import UserError

if TYPE_CHECKING:
    from mmref.tools.check import CheckReport

PARTS = ("findings", "warnings", "unchecked", "rewritten", "commands")


def check(
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Shell scripts, Markdown or Kubernetes YAML.")],
    fix: Annotated[bool, typer.Option("--fix", help="Rewrite what has exactly one replacement, in place.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Check launch commands against the backends' real flags, without running them.

    Exits with 0 when clean, 1 on findings, and 2 when a file cannot be read or written.
    """
    from mmref.tools.check import check_file

    reports: dict[Path, CheckReport] = {}
    errors = []
    for path in dict.fromkeys(files):
        try:
            reports[path] = check_file(path, fix)
        except UserError as error:
            errors.append(str(error))
    if as_json:
        parts = {
            part: [{"file": str(path), **asdict(each)} for path in reports for each in getattr(reports[path], part)]
            for part in PARTS
        }
        print(json.dumps({**parts, "errors": errors}, indent=2))
    elif reports:
        # What a file says is shown as text, whatever escapes or broken characters it holds.
        print("\n".join("".join(c if c.isprintable() else "?" for c in line) for line in _lines(reports)))
    for message in errors:
        print(f"mmref: {message}", file=sys.stderr)
    raise typer.Exit(2 if errors else int(any(report.findings for report in reports.values())))


def _lines(reports: "dict[Path, CheckReport]") -> list[str]:
    lines = []
    for path, report in reports.items():
        lines += [f"{path}:{each.line}: fixed: {each.message}" for each in report.rewritten]
        for each in sorted(report.findings + report.warnings + report.unchecked, key=lambda each: each.line):
            code = "" if each.code == "unresolved" else f" [{each.code}]"
            lines.append(f"{path}:{each.line}:{each.column}: {each.severity}: {each.message}{code}")
            if each.fix:
                lines.append(f"    fix: {each.fix}{' (--fix does this)' * each.fixable}")

    def count(part: str, noun: str) -> str:
        total = sum(len(getattr(report, part)) for report in reports.values())
        return f"{total} {noun}{'s' * (total != 1)}"

    releases = {each.command: each.release for report in reports.values() for each in report.commands}
    lines += [f"{command} was checked against {release}" for command, release in sorted(releases.items())]
    if not releases:
        lines.append("No launch command of a known server was found.")
    totals = [count("findings", "finding"), count("warnings", "warning"), count("unchecked", "unchecked part")]
    return [*lines, f"{count('commands', 'command')}: {', '.join(totals)}"]
