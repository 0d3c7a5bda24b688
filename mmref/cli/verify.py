"""`mmref verify`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from mmref.cli import _launch as launch
from mmref.errors import UserError
from mmref.files import write_whole


def verify(
    url: Annotated[str, Argument(help="An OpenAI-compatible endpoint, with or without /v1.")],
    baseline: Annotated[
        str | None,
        Option(metavar="URL|FILE", help="A one-worker deployment to compare with, or its saved report."),
    ] = None,
    json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
    save: Annotated[Path | None, Option(dir_okay=False, help="Also write the JSON report to this file.")] = None,
    seed: Annotated[int | None, Option(min=0, help="Draw the same media as an earlier run.")] = None,
    only: Annotated[list[str] | None, Option(metavar="PROBES", help="Run these, with commas between them.")] = None,
    skip: Annotated[list[str] | None, Option(metavar="PROBES", help="Leave these out.")] = None,
    model: Annotated[str | None, Option(help="The model's name, if the endpoint serves several.")] = None,
    api_key: Annotated[str | None, Option(envvar="MMREF_API_KEY", help="The endpoint's bearer token.")] = None,
    baseline_api_key: Annotated[str | None, Option(help="The baseline's token, if it has another.")] = None,
    media_host: launch.MediaHost = None,
    eos_token_id: launch.EosTokenId = None,
    embeddings: launch.Embeddings = None,
    failures: Annotated[Path, Option(file_okay=False, help="The folder for requests that reproduce failures.")] = Path(
        "verify-failures"
    ),
    timeout: Annotated[float, Option(min=1, help="Seconds to wait for each answer.")] = 300,
) -> None:
    """Probe an endpoint for wrong answers. Exits with 0 when clean, 1 on failures, and 2 when it cannot run."""
    import asyncio
    import re
    import secrets

    from rich.console import Console
    from rich.live import Live

    from mmref.cli._progress import ProgressConsole
    from mmref.tools.endpoint import connect
    from mmref.tools.verify import show
    from mmref.tools.verify.probes import select
    from mmref.tools.verify.report import BaselineAnswers, VerifyReport, read_reference
    from mmref.tools.verify.run import live_reference, run
    from mmref.tools.verify.session import Session

    probes = select(only or (), skip or ())
    names = [probe.name for probe in probes]
    if baseline is not None and "baseline" not in names:
        raise UserError("--baseline needs the baseline probe, which --only or --skip leaves out")
    if save and not save.parent.is_dir():
        raise UserError(f"--save {save}: there is no folder {save.parent}")
    drawn = secrets.randbelow(10**9) if seed is None else seed

    errors = ProgressConsole(stderr=True, highlight=False, markup=False, emoji=False)

    async def trusted(source: str) -> BaselineAnswers:
        if not re.match(r"https?://|[\w.-]+:\d+(/|$)", source.strip(), re.IGNORECASE):
            return read_reference(Path(source))
        async with connect(source, baseline_api_key or api_key, model, timeout) as endpoint:
            with errors.status("Asking the baseline"):
                return await live_reference(Session(endpoint, drawn))

    async def probe() -> VerifyReport:
        async with connect(url, api_key, model, timeout) as endpoint:
            session = Session(endpoint, drawn, media_host, eos_token_id, launch.embeddings(embeddings))
            session.baseline = None if baseline is None else await trusted(baseline)
            with Live(console=errors, transient=True) as live:

                def progress(report: VerifyReport) -> None:
                    done = len(report.probes)
                    if errors.is_terminal:
                        live.update(show.table(report, names[done:]))
                    elif done and not json:
                        errors.print(f"[{done}/{len(names)}] {names[done - 1]}: {report.probes[-1].status}")

                return await run(session, probes, failures, progress)

    report = asyncio.run(probe())
    try:
        if save:  # first, since printing ends the command if its reader has left
            write_whole(save, f"{report.json()}\n".encode())
    finally:
        if json:
            print(report.json())
        else:
            show.everything(report, Console(highlight=False), has_key=bool(api_key))
    raise Exit(0 if report.ok else 1)
