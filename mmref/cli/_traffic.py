"""The options with which `mmref bench`, `mmref plan` and `mmref sweep` describe traffic and load."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import BadParameter, Option

from mmref.errors import UserError

if TYPE_CHECKING:
    from mmref.tools.bench.workload import Targets, Workload

TRAFFIC, LOAD = "Traffic", "Load"


def _number(value: float | None) -> float | None:
    if value is not None and math.isnan(value):  # it would pass any range
        raise BadParameter("it must be a number")
    return value


def _option(help: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=help, rich_help_panel=TRAFFIC, **more, callback=_number if "min" in more else None)


WorkloadName = Annotated[
    str,
    _option("new-pictures, one-picture, many-pictures, documents, video, audio or mixed. The options below change it."),
]
Images = Annotated[int | None, _option("Images or pages in a request.", "--images", "--pages", min=0, max=256)]
ImageSize = Annotated[str | None, _option("Their size, or several with commas between them.", metavar="WxH")]
VideoSeconds = Annotated[float | None, _option("The length of a video in each request.", min=0, max=3600)]
VideoSize = Annotated[str | None, _option("The size of its frames.", metavar="WxH")]
AudioSeconds = Annotated[float | None, _option("The length of the audio in each request.", min=0, max=600)]
PromptTokens = Annotated[int | None, _option("Tokens of text in a prompt.", min=1, max=1_000_000)]
OutputTokens = Annotated[int | None, _option("Tokens in an answer.", min=1, max=100_000)]
TextShare = Annotated[float | None, _option("The share of requests without media.", min=0, max=1)]
Reuse = Annotated[float | None, _option("The share of the others that repeat earlier media.", min=0, max=1)]
Trace = Annotated[Path | None, _option("Take the requests from this JSONL file.", metavar="FILE")]
FirstToken = Annotated[
    float | None, _option("The target for the time to first token (TTFT). Default: 5000.", min=0.001, max=1e9)
]
PerToken = Annotated[
    float | None, _option("The target for the time per output token (TPOT). Default: 100.", min=0.001, max=1e9)
]
Folder = Annotated[Path | None, _option("Take the media from here.", exists=True, file_okay=False)]
ExtraBody = Annotated[str, _option("Fields for every request; null removes one.", metavar="JSON")]

Requests = Annotated[
    int | None, Option(min=1, max=100_000, help="At each level. Default: 4 a stream, 8 or more.", rich_help_panel=LOAD)
]
Concurrency = Annotated[str | None, Option(metavar="N,...", help="Requests under way at once.", rich_help_panel=LOAD)]
Rate = Annotated[str | None, Option(metavar="R,...", help="Poisson arrivals a second.", rich_help_panel=LOAD)]
Warmup = Annotated[int, Option(min=0, max=1000, help="Untimed requests first.", rich_help_panel=LOAD)]
ApiKey = Annotated[str | None, Option(envvar="MMREF_API_KEY", help="The endpoints' bearer token.")]
Timeout = Annotated[float, Option(min=0.1, help="Seconds to wait for each answer.")]


def json_object(flag: str, text: str) -> dict[str, Any]:
    import msgspec

    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (ValueError, RecursionError) as error:
        raise UserError(f"{flag} is not a JSON object: {error}") from None


def media_folder(folder: Path | None, trace: Path | None) -> Path | None:
    if trace and folder:
        raise UserError("--folder does not apply to a trace, which names its own media")
    return folder


def traffic(name: str, image_size: str | None, video_size: str | None, trace: Path | None, **more: Any) -> "Workload":
    from mmref.tools.bench.workload import parse_sizes, workload

    fixed = ("images", "prompt_tokens", "text_share", "reuse")
    if trace and (given := [key for key in fixed if more[key] is not None]):
        raise UserError(f"--{given[0].replace('_', '-')} does not apply to a trace, which has its own requests")
    if video_size and "," in video_size:
        raise UserError("--video-size takes one size")
    return workload(
        name,
        image_sizes=None if image_size is None else parse_sizes(image_size),
        video_size=None if video_size is None else parse_sizes(video_size)[0],
        **more,
    )


def targets(first_token_ms: float | None, per_token_ms: float | None, default: "Targets") -> "Targets":
    return type(default)(
        first_token_ms / 1000 if first_token_ms else default.first_token,
        per_token_ms / 1000 if per_token_ms else default.per_token,
    )
