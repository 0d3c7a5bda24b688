import asyncio
import base64
import io
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from mmref.errors import RequestError
from mmref.limits import LIMITS
from mmref.maintain.testbed.media import blotches, encode_audio, encode_video, saved, tone
from mmref.server.media.fetch import Fetcher
from mmref.server.media.video import load_video
from tests.support.media import HLG, PQ, as_hdr, public_file


def numbered(count):
    """Each frame shows its number in binary, as eight stripes that survive any codec."""
    stripes = [np.unpackbits(np.uint8([[number]]), axis=1) * 255 for number in range(count)]
    return [Image.fromarray(bits).resize((128, 32), Image.Resampling.NEAREST).convert("RGB") for bits in stripes]


def numbers(video):
    return [np.packbits(frame[16, 8::16, 0] > 127).item() for frame in video.frames]


@pytest.mark.parametrize("count", [1, 3])
def test_very_short_clips(count):
    video = load_video(encode_video(numbered(count), fps=30), fps=2, max_frames=8)
    assert numbers(video) == sorted({0, count - 1})


@pytest.mark.parametrize(
    ("codec", "container"),
    [("libx264", "mp4"), ("libx264", "matroska"), ("libx264", "mpegts"), ("libvpx-vp9", "webm"), ("mpeg4", "avi")],
)
def test_a_minute_is_sampled_from_end_to_end(codec, container):
    data = encode_video(numbered(120), 2, codec, container, "yuv420p", options={"g": "12"})
    video = load_video(data, fps=2, max_frames=8)
    assert numbers(video) == list(range(0, 120, 17))
    assert video.timestamps == [number / 2 for number in range(0, 120, 17)]
    assert video.duration == pytest.approx(60, abs=0.5)


def test_a_variable_rate_is_sampled_by_time_and_not_by_count():
    ticks = [*range(20), 50, 100]  # at 10 a second: two busy seconds, then two frames in eight
    video = load_video(encode_video(numbered(22), fps=10, ticks=ticks), fps=2, max_frames=8, num_frames=3)
    assert (numbers(video), video.timestamps) == ([0, 20, 21], [0, 5, 10])


@pytest.mark.parametrize("container", ["mp4", "matroska"])
@pytest.mark.parametrize("after", range(1, 9))
def test_a_pause_in_a_screen_recording_is_counted_once(container, after):
    ticks = [*range(15), *range(300 - after, 300)]  # each length puts the B-frames somewhere else
    frames = [Image.new("RGB", (64, 48), (tick // 2,) * 3) for tick in ticks]
    data = encode_video(frames, 5, "libx264", container, "yuv420p", ticks, {"x264-params": "b-adapt=0:scenecut=0"})
    assert load_video(data, 1, 2).duration == pytest.approx(60, abs=0.01)


@pytest.mark.parametrize("container", ["mov", "matroska"])
def test_a_last_frame_that_stays_on_screen_counts(container):
    with av.open(file := io.BytesIO(), "w", format=container) as output:
        stream = output.add_stream("mjpeg", rate=1, width=128, height=32, pix_fmt="yuvj420p")
        for image, seconds in zip(numbered(3), (1, 1, 58), strict=True):
            (packet,) = stream.encode(av.VideoFrame.from_image(image))
            packet.duration = seconds
            output.mux(packet)
    assert load_video(file.getvalue(), 1, 2).duration == 60


def shown(frame, codec="libx264", turn=None, options=None, **tags):
    """What is loaded from a lossless clip of one frame, whose track has these properties."""
    with av.open(file := io.BytesIO(), "w", format="mov") as output:
        stream = output.add_stream(codec, rate=1, options=options or {"qp": "0", "preset": "ultrafast"})
        stream.width, stream.height, stream.pix_fmt = frame.width, frame.height, frame.format.name
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        if turn:
            stream.set_display_rotation(*turn)
        output.mux([*stream.encode(frame), *stream.encode()])
    return load_video(file.getvalue(), 1, 8).frames[0].astype(int)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_a_turned_or_mirrored_clip_is_upright(degrees, mirrored):
    upright = blotches(0, (48, 32))
    stored = upright.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else upright
    frame = av.VideoFrame.from_image(stored.rotate(-degrees, expand=True))
    assert np.array_equal(shown(frame, "png", (degrees, mirrored)), upright)


@pytest.mark.parametrize("degrees", [0, 90])
@pytest.mark.parametrize("width", [48, 96])
def test_pixels_that_are_not_square_are_stretched(width, degrees):
    image = blotches(0, (64, 32))
    frame = av.VideoFrame.from_image(image.resize((width, 32))).reformat(format="yuv444p")
    got = shown(frame, turn=(degrees,), sample_aspect_ratio=Fraction(64, width))
    assert np.abs(got - image.rotate(degrees, expand=True)).mean() < 2


@pytest.mark.parametrize(
    ("size", "matrix", "tags"),
    [
        ((64, 48), "ITU709", {"colorspace": 1, "color_range": 1}),
        ((64, 48), "ITU709", {"colorspace": 1, "color_range": 2}),
        ((1280, 720), "ITU601", {"colorspace": 6}),
        ((64, 48), "ITU601", {}),
    ],
)
@pytest.mark.parametrize("pix_fmt", ["yuv444p", "yuv444p10le"])
def test_the_colour_matrix_and_range_are_the_tagged_ones(size, matrix, tags, pix_fmt):
    image = blotches(0, size)
    frame = av.video.reformatter.VideoReformatter().reformat(
        av.VideoFrame.from_image(image), format=pix_fmt, dst_colorspace=matrix, dst_color_range=tags.get("color_range")
    )
    assert np.abs(shown(frame, **tags) - image).mean() < 1


def shown_from_hdr(image, transfer, gain=1):
    red, green, blue = np.moveaxis(as_hdr(image, transfer, gain), -1, 0)
    luma = 0.2627 * red + 0.678 * green + 0.0593 * blue
    planes = np.stack([64 + 876 * luma, 512 + 896 * (blue - luma) / 1.8814, 512 + 896 * (red - luma) / 1.4746])
    frame = av.VideoFrame(*image.size, "yuv444p10le")
    for plane, values in zip(frame.planes, planes, strict=True):
        plane.update(values.round().astype("<u2"))
    return shown(frame, color_trc=transfer, color_primaries=9, colorspace=9, color_range=1)


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_looks_like_its_sdr_twin_and_keeps_its_highlights(transfer):
    image, white = blotches(0, (64, 48)), Image.new("RGB", (64, 48), "white")
    assert np.abs(shown_from_hdr(image, transfer) - image).mean() < 3
    paper, lamp = (shown_from_hdr(white, transfer, gain).mean() for gain in (1, 4))
    assert 240 < paper < lamp - 5


def test_interlaced_motion_has_no_comb():
    fields = np.zeros((64, 64, 3), np.uint8)
    fields[0::2, :32] = fields[1::2, 32:] = 255  # a bar that moved between the two fields
    frame = av.VideoFrame.from_ndarray(fields).reformat(format="yuv420p")
    combs = [
        np.abs(np.diff(shown(frame, options={"qp": "1", "x264-params": params}), axis=0)).mean()
        for params in ("tff=1", "")
    ]
    assert combs[0] < 20 < 200 < combs[1]


def test_a_transparent_clip_is_flattened_on_white():
    assert shown(av.VideoFrame.from_ndarray(np.zeros((8, 8, 4), np.uint8), "rgba"), "png").min() == 255


def test_a_recording_that_changes_shape_is_letterboxed():
    with av.open(file := io.BytesIO(), "w", format="mov") as output:
        stream = output.add_stream("png", rate=1, width=64, height=32, pix_fmt="rgb24")
        for second, width in enumerate((64, 32)):
            packet = av.Packet(saved(Image.new("RGB", (width, 32), "white")))
            packet.stream, packet.time_base, packet.pts, packet.dts = stream, Fraction(1), second, second
            packet.duration = 1
            output.mux(packet)
    wide, square = load_video(file.getvalue(), 1, 8).frames
    assert (wide.min(), square[0, :, 0].tolist()) == (255, [0] * 16 + [255] * 32 + [0] * 16)


def test_the_default_track_is_the_one_shown():
    with av.open(file := io.BytesIO(), "w", format="matroska") as output:
        tracks = [output.add_stream("mjpeg", rate=1, width=128, height=32, pix_fmt="yuvj420p") for _ in range(2)]
        tracks[1].disposition = av.stream.Disposition.default
        for track, image in zip(tracks, numbered(2), strict=True):
            output.mux(track.encode(av.VideoFrame.from_image(image)))
    assert numbers(load_video(file.getvalue(), 1, 8)) == [1]


def frame_list(files):
    url = "data:video/jpeg;base64," + ",".join(base64.b64encode(file).decode() for file in files)
    return asyncio.run(Fetcher().fetch(url, lambda _: None))


@pytest.mark.parametrize(("count", "sampled"), [(1, [0]), (3, [0, 1, 2]), (10, [0, 3, 6, 9])])
def test_a_list_of_jpegs_is_a_video_of_one_frame_a_second(count, sampled):
    video = load_video(frame_list(saved(image, "JPEG") for image in numbered(count)), fps=2, max_frames=4)
    assert (numbers(video), video.timestamps, video.duration) == (sampled, sampled, count)


def test_a_list_of_jpegs_has_a_videos_limits():
    dot, vast = saved(blotches(0, (8, 8)), "JPEG"), saved(Image.new("1", (8000, 8000)))
    for files, cause in (([b"a"] * (LIMITS.video_seconds + 1), "too long"), ([dot, vast], "pixels a frame")):
        with pytest.raises(RequestError, match=cause):
            load_video(frame_list(files), 1, 8)
    with pytest.raises(RequestError, match=r"frame 2: .*known format"):
        load_video(frame_list([dot, b"junk"]), 1, 8)


def test_a_playlist_opens_nothing(host, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    host.answers["/clip.ts"] = clip = encode_video(numbered(4), 2, "libx264", "mpegts", "yuv420p")
    (tmp_path / "clip.ts").write_bytes(clip)
    for target in (f"{host.url}/clip.ts", "clip.ts"):
        hls = f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:2,\n{target}\n#EXT-X-ENDLIST\n"
        for playlist in (hls, f"ffconcat version 1.0\nfile {target}\n"):
            with pytest.raises(RequestError, match="unknown format"):
                load_video(playlist.encode(), 1, 8)
    assert host.seen == []


@pytest.mark.parametrize(
    ("data", "cause"),
    [(b"", "damaged"), (b"<html>" * 99, "damaged"), (encode_audio(tone(440)), "no video track")],
    ids=range(3),
)
def test_bad_data_names_its_cause(data, cause):
    with pytest.raises(RequestError, match=cause):
        load_video(data, 1, 8)


def test_public_clips():
    def load(name, count=256):
        return load_video(public_file(f"torchcodec/{name}").read_bytes(), 2, 8, count)

    counts = {"animated.gif": 4, "test_non_zero_start.mp4": 12, "discard_first_keyframe.mp4": 25}
    assert {name: len(load(name).frames) for name in counts} == counts
    assert load("test_non_zero_start.mp4").timestamps[0] == 0
    assert load("nasa_13013_rotated.mp4").frames.shape[1:] == (480, 270, 3)
    clips = [path for path in public_file("torchcodec").iterdir() if path.suffix in (".mp4", ".mkv", ".webm")]
    assert clips
    for path in clips:  # seeking gives the very frames that decoding everything does
        video = load(path.name, 4)
        with av.open(path) as container:
            track = container.streams.best("video")
            frames, width = list(container.decode(track)), round(track.width * (track.sample_aspect_ratio or 1))
        for sampled, timestamp in zip(video.frames, video.timestamps, strict=True):
            frame = min(frames, key=lambda frame: abs(frame.time - frames[0].time - timestamp))
            assert np.array_equal(
                sampled, np.rot90(frame.to_ndarray(width=width, format="rgb24"), frame.rotation // 90)
            )
