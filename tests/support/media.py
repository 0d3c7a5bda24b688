"""Media that tests draw or synthesise, and the request parts that carry it."""

import base64
import io
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont

RATE = 16000
PQ, HLG = 16, 18  # transfer functions, as H.273 numbers them


def data_url(data, media_type="application/octet-stream"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def saved(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def blotches(seed, size=(120, 80)):
    """Smooth colours that look different for every seed, and under any flip or turn."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)).resize(size)


def sign(text, colour="black", size=(640, 320)):
    image = Image.new("RGB", size, "white")
    font = ImageFont.load_default(size[0] // 5)
    ImageDraw.Draw(image).text((size[0] // 2, size[1] // 2), text, colour, font, anchor="mm")
    return image


def as_hdr(image, transfer, gain=1):
    """The BT.2100 signal, from 0 to 1, that shows an sRGB image with its white at `gain` times 203 nits."""
    values = np.asarray(image) / 255
    light = np.where(values > 0.04045, ((values + 0.055) / 1.055) ** 2.4, values / 12.92)
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])  # BT.2087
    nits = 203 * gain * light @ to_bt2020.T
    if transfer == PQ:
        power = (nits / 10000) ** (2610 / 16384)
        return ((3424 + 32 * 2413 * power) / (4096 + 32 * 2392 * power)) ** (2523 / 32)
    luminance = (nits / 1000 @ [0.2627, 0.678, 0.0593]).clip(1e-9)
    scene = nits / 1000 / luminance[..., None] ** (0.2 / 1.2)
    high = 0.17883277 * np.log((12 * scene - 0.28466892).clip(1e-9)) + 0.55991073
    return np.where(scene > 1 / 12, high, np.sqrt(3 * scene))


def encode_video(frames, fps=2, codec="png", container="mov", pix_fmt="rgb24", ticks=None, options=None):
    """Lossless by default. `ticks` gives each frame's time in units of 1/fps, for a variable rate."""
    with av.open(file := io.BytesIO(), "w", format=container) as output:
        stream = output.add_stream(codec, rate=fps, options=options)
        (stream.width, stream.height), stream.pix_fmt = frames[0].size, pix_fmt
        for index, image in enumerate(frames):
            frame = av.VideoFrame.from_image(image)
            frame.pts = ticks[index] if ticks else index
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def tone(pitch, seconds=1.0, rate=RATE):
    return (0.5 * np.sin(2 * np.pi * pitch * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def encode_audio(samples, rate=RATE, layout="mono", codec="pcm_f32le", container="wav"):
    with av.open(file := io.BytesIO(), "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.tile(samples, (len(stream.layout.channels), 1)), "fltp", layout)
        frame.sample_rate = rate
        output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


@dataclass
class Clip:
    """Frames at `fps`. A clip is kept short enough that a server samples all of them."""

    frames: list
    fps: int = 1


def part(item):
    """The request part for a string, an image, a clip or a sound."""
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


def image_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def turns(*conversation):
    """Messages from lists of items: the user's, the assistant's, the user's, and so on."""
    roles = ("user", "assistant")
    return [{"role": roles[n % 2], "content": [part(item) for item in items]} for n, items in enumerate(conversation)]


def public_file(name):
    """A file made by other people, from a collection that is kept beside the checkout."""
    path = Path(__file__).parents[3] / "shared" / "media" / name
    if not path.exists():
        pytest.skip("the collection of public media is not here")
    return path
