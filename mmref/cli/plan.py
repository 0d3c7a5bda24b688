"""`mmref plan`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from mmref.cli import _traffic as t
from mmref.cli._common import ProcessorOption
from mmref.cli._launch import Backends
from mmref.files import write_whole


def plan(
    model: Annotated[str, Argument(help="A model's name on huggingface.co, or a folder. No weights are read.")],
    gpus: Annotated[
        list[str],
        Option(metavar="NxKIND", help="Such as 8xH100: L4, L40S, A100, H100, H200, B200 or GB200. Repeats add up."),
    ],
    backend: Annotated[
        Backends | None,
        Option(case_sensitive=False, help="Whose habits to simulate. Default: vllm, or mmref on CPUs."),
    ] = None,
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
    trace: t.Trace = None,
    first_token_ms: t.FirstToken = None,
    per_token_ms: t.PerToken = None,
    mm_processor_kwargs: ProcessorOption = "{}",
    dtype: Annotated[Literal["bfloat16", "float16", "float32"], Option(help="Of weights and KV.")] = "bfloat16",
    calibration: Annotated[
        Path | None,
        Option(metavar="FILE", help="Take stage costs from a sweep's record, or from a bench of one EPD worker."),
    ] = None,
    seed: Annotated[int, Option(min=0, help="Of the simulated traffic.")] = 0,
    plot: Annotated[Path | None, Option(dir_okay=False, metavar="FILE.svg", help="Also draw the ranking.")] = None,
    json: Annotated[bool, Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Rank the layouts of a model on your GPUs, for your traffic. Exits with 1 if none can be recommended."""
    import msgspec
    from rich.console import Console

    from mmref.cli._common import processor_options
    from mmref.cli._model import find_model
    from mmref.tools.bench.workload import Targets
    from mmref.tools.plan import show
    from mmref.tools.plan.hardware import Cluster
    from mmref.tools.plan.plan import Planner

    media = {"images": images, "video_seconds": video_seconds, "audio_seconds": audio_seconds, "reuse": reuse}
    text = {"prompt_tokens": prompt_tokens, "output_tokens": output_tokens, "text_share": text_share}
    traffic = t.traffic(workload, image_size, video_size, trace, **media, **text)
    cluster, options = Cluster.parse(*gpus), processor_options(mm_processor_kwargs)
    measured = replayed = None
    if calibration:  # these two import the media libraries and the HTTP client, which most plans do without
        from mmref.tools.sweep.record import read_calibration

        measured = read_calibration(calibration)
    if trace:
        from mmref.tools.bench.trace import read_trace

        replayed = read_trace(trace, traffic.output_tokens, count_all=True)
    if measured and not options:
        options = processor_options(
            msgspec.json.encode(measured.runs[0].options.get("mm_processor_kwargs", {})).decode()
        )
    result = Planner(
        find_model(model, options, 4 if dtype == "float32" else 2),
        cluster,
        traffic,
        t.targets(first_token_ms, per_token_ms, Targets()),
        backend or ("mmref" if cluster.gpu.name == "CPU" else "vllm"),
        replayed,
        measured,
        options,
        seed,
    ).plan()
    if plot:
        write_whole(plot, f"{show.plot(result)}\n".encode())
    if json:
        print(msgspec.json.encode(result).decode())
    else:
        show.show(result, Console(highlight=False, markup=False, emoji=False))
    raise Exit(0 if result.recommended else 1)
