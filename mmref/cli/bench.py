"""`mmref bench`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from mmref.cli import _traffic as t
from mmref.errors import UserError
from mmref.files import write_whole


def _readable(text: str) -> str:
    """An argument or a file's name may hold bytes that are not UTF-8, and JSON cannot."""
    return re.sub(r"[\ud800-\udfff]", "\ufffd", text)


def bench(
    urls: Annotated[list[str], Argument(metavar="URL...", help="OpenAI-compatible endpoints, or saved runs.")],
    workload: t.WorkloadName = "new-pictures",
    images: t.Images = None,
    image_size: t.ImageSize = None,
    video_seconds: t.VideoSeconds = None,
    video_size: t.VideoSize = None,
    audio_seconds: t.AudioSeconds = None,
    prompt_tokens: t.PromptTokens = None,
    output_tokens: t.OutputTokens = None,
    text_share: t.TextShare = None,
    reuse: t.Reuse = None,
    folder: t.Folder = None,
    trace: t.Trace = None,
    first_token_ms: t.FirstToken = None,
    per_token_ms: t.PerToken = None,
    requests: t.Requests = None,
    concurrency: t.Concurrency = None,
    rate: t.Rate = None,
    warmup: t.Warmup = 1,
    seed: Annotated[int | None, Option(min=0, help="Draw the same requests as an earlier run.")] = None,
    label: Annotated[list[str] | None, Option(help="A name for each URL, in order. Repeatable.")] = None,
    gpus: Annotated[list[int] | None, Option(min=1, help="The GPUs behind each URL, or behind all.")] = None,
    extra_body: t.ExtraBody = "{}",
    json: Annotated[bool, Option("--json", help="Print the runs as JSON.")] = False,
    save: Annotated[Path | None, Option(dir_okay=False, help="Also write that JSON to this file.")] = None,
    html: Annotated[Path | None, Option(dir_okay=False, help="Also write the runs as one offline page.")] = None,
    model: Annotated[str | None, Option(help="The model's name, if an endpoint serves several.")] = None,
    api_key: t.ApiKey = None,
    timeout: t.Timeout = 600,
) -> None:
    """Time endpoints side by side, on one stream unless a load is given. Exits with 1 if any request fails."""
    import asyncio
    import secrets
    from collections import Counter

    import msgspec
    from rich.console import Console
    from rich.progress import Progress

    from mmref.tools.bench.page import page
    from mmref.tools.bench.report import BenchReport, read_report
    from mmref.tools.bench.run import Bench, Level, parse_levels
    from mmref.tools.bench.show import show
    from mmref.tools.bench.trace import read_trace
    from mmref.tools.bench.workload import Targets

    shape = {"images": images, "video_seconds": video_seconds, "audio_seconds": audio_seconds, "reuse": reuse}
    lengths = {"prompt_tokens": prompt_tokens, "output_tokens": output_tokens, "text_share": text_share}
    traffic = t.traffic(workload, image_size, video_size, trace, **shape, **lengths)
    fields, folder = t.json_object("--extra-body", extra_body), t.media_folder(folder, trace)
    if (label and len(label) != len(urls)) or (gpus and len(gpus) not in (1, len(urls))):
        raise UserError(f"give --label and --gpus once for each of the {len(urls)} endpoints and files")
    for flag, file in {"--save": save, "--html": html}.items():
        if file and not file.parent.is_dir():
            raise UserError(f"{flag} {file}: there is no folder {file.parent}")

    files = [url for url in urls if "://" not in url and (url.endswith(".json") or Path(url).is_file())]
    saved = {name: read_report(Path(name)) for name in files}
    live = [url for url in urls if url not in saved]
    replayed = read_trace(trace, traffic.output_tokens)[:requests] if trace else None
    levels = parse_levels(concurrency, rate) or [Level() if replayed and replayed[0].at is not None else Level(1)]
    count = len(replayed) if replayed else requests or max(8, *(4 * level.streams or 64 for level in levels))
    job = Bench(traffic, count, secrets.randbelow(10**9) if seed is None else seed, folder, replayed, fields, warmup)

    errors = Console(stderr=True)
    with Progress(console=errors, transient=True, refresh_per_second=1, disable=not errors.is_terminal) as progress:
        task = progress.add_task("Requests", total=count * len(levels) * len(live))
        timing = job.compare(live, levels if live else [], api_key, model, timeout, lambda: progress.advance(task))
        timed = iter(asyncio.run(timing))

    sources = [saved[url].runs if url in saved else next(timed) for url in urls]
    uses = Counter(name for runs in sources for name in {run.label for run in runs})
    report = BenchReport(t.targets(first_token_ms, per_token_ms, saved[files[0]].targets if files else Targets()), [])
    for index, (url, runs) in enumerate(zip(urls, sources, strict=True)):
        for run in runs:
            # Layouts that were started one after another have the same address, so their files tell them apart.
            name = f"{url} {run.label}" if url in saved and uses[run.label] > 1 else run.label
            names = {"label": _readable(label[index] if label else name), "traffic": _readable(run.traffic)}
            report.runs.append(
                msgspec.structs.replace(run, **names, gpus=gpus[index % len(gpus)] if gpus else run.gpus)
            )
    try:
        if save:  # first, since printing ends the command if its reader has left
            write_whole(save, f"{report.json()}\n".encode())
        if html:
            write_whole(html, page("bench.html.j2", report).encode())
    finally:
        if json:
            print(report.json())
        else:
            show(report, Console(highlight=False, markup=False, emoji=False))
    raise Exit(1 if any(sample.error for run in report.runs for sample in run.samples) else 0)
