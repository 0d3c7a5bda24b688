"""Requests replayed from a JSONL file, which holds one chat request a line."""

import base64
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from mmref.errors import UserError
from mmref.families import Modality
from mmref.files import read_text
from mmref.tools.bench.content import Part, from_file, measured
from mmref.tools.bench.workload import Item, TrafficRequest

BYTES_PER_TOKEN = 4
KINDS: dict[str, Modality] = {"image_url": "image", "video_url": "video", "audio_url": "audio"}
TEXTS = ("text", "input_text", "output_text", "refusal", "thinking")

Count = Annotated[int, Meta(ge=1, le=10**7)]


class _Url(Struct):
    url: str


class _Sound(Struct):
    data: str


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None
    image_url: _Url | str | None = None
    video_url: _Url | str | None = None
    audio_url: _Url | str | None = None
    input_audio: _Sound | None = None


class _Message(Struct):
    content: str | list[_Part] | None = None


class _Line(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    timestamp: Annotated[float, Meta(ge=0, le=1e11)] | None = None


def read_trace(path: Path, output_tokens: int, count_all: bool = False) -> list[TrafficRequest]:
    """`output_tokens` applies to lines that set no limit of their own.

    A part of an unknown type can be replayed but not counted, so `count_all` refuses it.
    """
    known: dict[str, tuple[Item, str]] = {}
    requests = []
    for number, line in enumerate(read_text(path).replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        try:
            if line.strip():
                requests.append(_request(line, path.parent, known, output_tokens, count_all))
        except (ValueError, RecursionError, UserError) as error:
            raise UserError(f"{path}:{number}: {error}") from None
    times = [request.at for request in requests if request.at is not None]
    if not requests:
        raise UserError(f"{path} holds no requests")
    if not times:
        return requests
    if len(times) < len(requests):
        raise UserError(f"{path}: either every line has a timestamp, or none has")
    start = min(times)
    timed = sorted(zip(times, requests, strict=True), key=lambda pair: pair[0])
    return [replace(request, at=at - start) for at, request in timed]


def _request(
    text: str, folder: Path, known: dict[str, tuple[Item, str]], output_tokens: int, count_all: bool
) -> TrafficRequest:
    body = msgspec.json.decode(text, type=dict[str, Any])
    if isinstance(body.get("body"), dict):  # a line of OpenAI's batch files
        body = body["body"] | {"timestamp": body.get("timestamp")}
    line = msgspec.convert(body, _Line)
    tools = [body.get("tools"), *(message.get("tool_calls") for message in body["messages"])]
    items, text_bytes = [], sum(len(msgspec.json.encode(each)) for each in tools if each)
    for message, raw in zip(line.messages, body["messages"], strict=True):
        if not isinstance(message.content, list):
            text_bytes += len((message.content or "").encode())
            continue
        for part, raw_part in zip(message.content, raw["content"], strict=True):
            text_bytes += len((part.text or part.refusal or part.thinking or "").encode())
            if part.type in KINDS:
                items.append(_inline(raw_part, folder, known))
            elif part.input_audio:
                as_url = {"type": "audio_url", "audio_url": f"data:,{part.input_audio.data}"}
                items.append(_inline(as_url, folder, known))
            elif count_all and part.type not in TEXTS:
                kinds = ", ".join(KINDS)
                raise UserError(f"cannot count this part of type {part.type!r}: give media as {kinds} or input_audio")
    body.pop("timestamp", None)
    if not (limit := line.max_completion_tokens or line.max_tokens):
        limit = body["max_tokens"] = output_tokens
    return TrafficRequest(tuple(items), max(1, text_bytes // BYTES_PER_TOKEN), limit, line.timestamp, body)


def _inline(part: Part, folder: Path, known: dict[str, tuple[Item, str]]) -> Item:
    """Puts a local file into the part. Web addresses are left for the server to fetch."""
    field = part["type"]
    if not (source := part.get(field)):
        raise UserError(f"a part of type {field} has no {field}")
    source = {"url": source} if isinstance(source, str) else source
    if (url := source["url"]) not in known:
        item, scheme, sent = Item(KINDS[field], len(known), None), url.partition(":")[0].lower(), url
        if scheme == "data":
            item = measured(item, base64.b64decode(url.partition(",")[2]), "a data URL")
        elif scheme not in ("http", "https"):
            path = Path(url2pathname(urlsplit(url).path) if scheme == "file" else url)
            item, inlined = from_file(folder / path, item)
            sent = inlined[field]["url"]
        known[url] = item, sent
    item, sent = known[url]
    part[field] = source | {"url": sent}
    return item
