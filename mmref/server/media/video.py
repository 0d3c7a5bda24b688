"""Sampling a video by timestamp, decoding only what leads to the chosen frames."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.typing import NDArray
from PIL import Image, ImageOps

from mmref.errors import RequestError
from mmref.limits import LIMITS
from mmref.server.media.colour import flatten, table_to_srgb
from mmref.server.media.container import open_container
from mmref.server.media.fetch import FRAME_LIST, decode_base64
from mmref.server.media.image import image_size, load_image

Pixels = NDArray[np.uint8]

# The scaler's quick conversion is up to two values too dark, which an HDR curve would magnify.
ACCURATE = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
MAX_PIXEL_ASPECT = 8  # anything beyond is a mistake, and would let a small file ask for vast frames


@dataclass(frozen=True)
class Video:
    frames: Pixels  # [frames, height, width, 3], as a player shows them
    timestamps: list[float]  # seconds since the first frame
    duration: float


@dataclass(frozen=True)
class Index:
    """What the packets say without being decoded. Times are in ticks of the stream's time base."""

    frames: list[int]
    keyframes: list[int]
    end: int
    tick: Fraction


def load_video(data: bytes, fps: float, max_frames: int, num_frames: int | None = None) -> Video:
    """Take `num_frames` frames, or else `fps` a second up to `max_frames`, evenly from the first to the last."""
    listed = data.startswith(FRAME_LIST)
    index = _index_of_list(data) if listed else _index_of_file(data)
    first, last = index.frames[0], index.frames[-1]
    duration = float((index.end - first) * index.tick)
    # Never fewer than two, so that a short clip still shows what changes.
    count = min(num_frames or min(max(round(duration * fps), 2), max_frames), len(index.frames))
    moments = [first + (last - first) * step // max(count - 1, 1) for step in range(count)]
    on_screen = [index.frames[bisect_right(index.frames, moment) - 1] for moment in moments]
    wanted = index.frames if count == len(index.frames) else on_screen

    frames = _frames_of_list(data, wanted) if listed else _frames_of_file(data, wanted, index)
    return Video(_stack(frames, count), [float((moment - first) * index.tick) for moment in wanted], duration)


def _stack(frames: Iterable[Pixels], count: int) -> Pixels:
    """A frame of another shape than the first is letterboxed, as when a recorded window was resized."""
    first = next(frames := iter(frames))
    stacked = np.empty((count, *first.shape), np.uint8)
    stacked[0], size = first, (first.shape[1], first.shape[0])
    for number, frame in enumerate(frames, 1):
        fits = frame.shape == first.shape
        stacked[number] = frame if fits else np.asarray(ImageOps.pad(Image.fromarray(frame), size))
    return stacked


def _check_size(width: int, height: int) -> None:
    if width * height > LIMITS.video_frame_pixels:
        limit = f"{LIMITS.video_frame_pixels:,} pixels a frame"
        raise RequestError(f"the video is {width}x{height}, and the limit is {limit}", 413)


def _check_length(frames: int, seconds: Fraction | int) -> None:
    if frames > LIMITS.video_packets or seconds > LIMITS.video_seconds:
        limits = f"{LIMITS.video_seconds} s and {LIMITS.video_packets:,} frames"
        raise RequestError(f"the video is too long: the limits are {limits}", 413)


def _kept_size(width: float, height: float, count: int) -> tuple[int, int]:
    scale = min(1.0, math.sqrt(LIMITS.sampled_pixels / (count * width * height)))
    return max(1, round(width * scale)), max(1, round(height * scale))


def _index_of_list(data: bytes) -> Index:
    """A list has no times of its own. vLLM takes its frames to be a second apart."""
    count = data.count(b",")
    _check_length(count, count)
    return Index(list(range(count)), [], count, Fraction(1))


def _frames_of_list(data: bytes, numbers: list[int]) -> Iterator[Pixels]:
    texts = data.split(b",")[1:]
    for number in numbers:
        try:
            _check_size(*image_size(file := decode_base64(texts[number])))
            image = load_image(file)
        except RequestError as error:
            raise RequestError(f"frame {number + 1}: {error.message}", error.status) from None
        yield np.asarray(image.resize(_kept_size(*image.size, len(numbers))))


def _track(container: InputContainer) -> av.VideoStream:
    """The one that a player would choose. The first may be a preview or a second camera."""
    best = container.streams.best("video")
    return best if isinstance(best, av.VideoStream) else container.streams.video[0]


def _index_of_file(data: bytes) -> Index:
    with open_container(data, "video") as container:
        stream = _track(container)
        if stream.codec_context is None or not (stream.time_base and stream.width and stream.height):
            raise RequestError("the video is damaged or in an unknown codec")
        _check_size(stream.width, stream.height)
        # MP4 stores the time from one packet to the next in decoding order, so with B-frames a pause in the
        # recording lands on the wrong frame. Only the final packet's duration says how long the last frame stays.
        by_decoding_order = container.format.name.startswith("mov")
        frames: list[int] = []
        keyframes, last, stays = [], 0, 1
        for packet in container.demux(stream):
            moment = packet.dts if packet.pts is None else packet.pts
            if moment is None:
                continue
            if packet.is_keyframe:
                keyframes.append(moment)
            if not packet.is_discard:  # a trimmed file keeps the packets that its first frame depends on
                last = max(last, moment) if frames else moment
                frames.append(moment)
                if by_decoding_order or moment == last:
                    stays = packet.duration or 1
                _check_length(len(frames), (last - frames[0]) * stream.time_base)
        if not frames:
            raise RequestError("the video has no frames")
        _check_length(len(frames), (last + stays - frames[0]) * stream.time_base)
        return Index(sorted(frames), sorted(keyframes), last + stays, stream.time_base)


def _frames_of_file(data: bytes, moments: list[int], index: Index) -> Iterator[Pixels]:
    with open_container(data, "video") as container:
        aspect, scaler = float(_track(container).sample_aspect_ratio or 1), VideoReformatter()
        stretch = aspect if 1 / MAX_PIXEL_ASPECT <= aspect <= MAX_PIXEL_ASPECT else 1
        for frame in _frames_at(container, moments, index):
            _check_size(frame.width, frame.height)
            size = _kept_size(frame.width * stretch, frame.height, len(moments))
            yield _upright(_to_srgb(frame, size, scaler), frame)


def _to_srgb(frame: av.VideoFrame, size: tuple[int, int], scaler: VideoReformatter) -> Pixels:
    table = table_to_srgb(frame.color_primaries, frame.color_trc)
    alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    pixels = scaler.reformat(
        _deinterlaced(frame) if frame.interlaced_frame else frame,
        *size,
        format="rgba" if alpha else "rgb24",
        interpolation=ACCURATE if table else None,
    ).to_ndarray()
    if table:
        pixels = np.asarray(Image.fromarray(pixels).filter(table))
    return np.asarray(flatten(Image.fromarray(pixels)) if alpha else pixels, np.uint8)


def _deinterlaced(frame: av.VideoFrame) -> av.VideoFrame:
    graph = av.filter.Graph()
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1))
    graph.link_nodes(source, graph.add("yadif"), graph.add("buffersink")).configure()
    graph.vpush(frame)
    graph.vpush(None)  # the filter would otherwise wait for the next frame
    return graph.vpull()


def _upright(pixels: Pixels, frame: av.VideoFrame) -> Pixels:
    """The track's matrix shows the stored point (x, y) at (ax + cy, bx + dy), which may mirror as well as turn."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return pixels
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def _frames_at(container: InputContainer, moments: list[int], index: Index) -> Iterator[av.VideoFrame]:
    stream = _track(container)
    stream.thread_type = "AUTO"
    # Only these formats index their keyframes. In the others, a seek may land beyond its target.
    seekable = container.format.name.startswith(("mov", "matroska"))
    decoded = container.decode(stream)
    frame, now = None, min(index.keyframes[:1] + index.frames[:1]) - 1
    for moment in moments:
        keyframe = bisect_right(index.keyframes, moment) - 1
        if seekable and keyframe > 0 and index.keyframes[keyframe] > now:
            container.seek(index.keyframes[keyframe], stream=stream)
            decoded = container.decode(stream)
        while now < moment and (following := next(decoded, None)) is not None:
            frame, now = following, next(t for t in (following.pts, following.dts, moment) if t is not None)
        if frame is None:
            raise RequestError("the video has no frame that can be decoded")
        yield frame
