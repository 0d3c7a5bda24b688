"""Drawn and synthesised media, and the request parts that carry it."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

RATE = 16000

Samples = NDArray[np.float32]


def data_url(data: bytes, media_type: str = "application/octet-stream") -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def saved(image: Image.Image, format: str = "PNG", **options: Any) -> bytes:
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def blotches(seed: int, size: tuple[int, int] = (120, 80)) -> Image.Image:
    """Smooth colours that look different for every seed, and under any flip or turn."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)).resize(size)


def sign(text: str, colour: str = "black", size: tuple[int, int] = (640, 320)) -> Image.Image:
    image = Image.new("RGB", size, "white")
    font = ImageFont.load_default(size[0] // 5)
    ImageDraw.Draw(image).text((size[0] // 2, size[1] // 2), text, colour, font, anchor="mm")
    return image


def encode_video(
    frames: Sequence[Image.Image],
    fps: int = 2,
    codec: str = "png",
    container: str = "mov",
    pix_fmt: str = "rgb24",
    ticks: Sequence[int] | None = None,
    options: dict[str, str] | None = None,
) -> bytes:
    """Lossless by default. `ticks` gives each frame's time in units of 1/fps, for a variable rate."""
    with av.open(file := io.BytesIO(), "w", format=container) as output:
        stream = output.add_stream(codec, rate=fps, options=options)
        assert isinstance(stream, av.VideoStream)
        (stream.width, stream.height), stream.pix_fmt = frames[0].size, pix_fmt
        for index, image in enumerate(frames):
            frame = av.VideoFrame.from_image(image)  # type: ignore[no-untyped-call]
            frame.pts = ticks[index] if ticks else index
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def tone(pitch: float, seconds: float = 1.0, rate: int = RATE) -> Samples:
    return (0.5 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def encode_audio(
    samples: Samples, rate: int = RATE, layout: str = "mono", codec: str = "pcm_f32le", container: str = "wav"
) -> bytes:
    with av.open(file := io.BytesIO(), "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        assert isinstance(stream, av.AudioStream)
        frame = av.AudioFrame.from_ndarray(np.tile(samples, (len(stream.layout.channels), 1)), "fltp", layout)
        frame.sample_rate = rate
        output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


@dataclass
class Clip:
    """Frames at `fps`. A clip is kept short enough that a server samples all of them."""

    frames: list[Image.Image]
    fps: int = 1


Content = str | bytes | Image.Image | Clip | Samples | dict[str, Any]
Turn = Sequence[Content]


def part(item: Content) -> dict[str, Any]:
    """The request part for text, an image, a video or audio."""
    if isinstance(item, dict):
        return item
    if isinstance(item, str):
        return {"type": "text", "text": item}
    if isinstance(item, Clip):
        return {"type": "video_url", "video_url": {"url": data_url(encode_video(item.frames, item.fps), "video/mp4")}}
    if isinstance(item, np.ndarray):
        data = base64.b64encode(encode_audio(item)).decode()
        return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}
    return image_part(data_url(item if isinstance(item, bytes) else saved(item), "image/png"))


def image_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def turns(*conversation: Turn) -> list[dict[str, Any]]:
    """Messages from lists of items: the user's, the assistant's, the user's, and so on."""
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": [part(item) for item in items]} for n, items in enumerate(conversation)]
