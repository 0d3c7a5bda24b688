import io

import av
import numpy as np
import pytest

from mmref.errors import RequestError
from mmref.maintain.testbed.media import RATE, encode_audio, tone
from mmref.server.media.audio import load_audio
from tests.support.media import public_file


def pitch(samples):
    return np.abs(np.fft.rfft(samples)).argmax() * RATE / len(samples)


@pytest.mark.parametrize("rate", [8000, 44100, 48000])
@pytest.mark.parametrize("layout", ["mono", "stereo"])
@pytest.mark.parametrize(("codec", "container"), [("pcm_s16le", "wav"), ("libmp3lame", "mp3"), ("flac", "flac")])
def test_pitch_length_and_level_are_kept(rate, layout, codec, container):
    samples = load_audio(encode_audio(tone(440, 2, rate), rate, layout, codec, container), RATE, 30)
    assert (samples.dtype, samples.ndim) == (np.float32, 1)
    assert (pitch(samples), len(samples) / RATE, samples.std()) == pytest.approx((440, 2, 0.5 / 2**0.5), rel=0.06)


def test_audio_that_the_model_would_cut_off_is_refused():
    assert len(load_audio(encode_audio(tone(440, 3)), RATE, 3)) == 3 * RATE
    with pytest.raises(RequestError, match="longer than the 3 s"):
        load_audio(encode_audio(tone(440, 3.2)), RATE, 3)


def test_public_audio_files():
    sines = [load_audio(path.read_bytes(), RATE, 30) for path in public_file("torchcodec").glob("sine_mono_*.wav")]
    assert [len(sine) for sine in sines] == [4 * RATE] * 5
    assert len({pitch(sine) for sine in sines}) == 1
    speech = load_audio(public_file("torchcodec/nasa_13013.mp4.audio_44100.mp3").read_bytes(), RATE, 30)
    assert len(speech) / RATE == pytest.approx(13, abs=0.2)


def test_the_default_track_is_the_one_heard():
    with av.open(file := io.BytesIO(), "w", format="matroska") as output:
        tracks = [output.add_stream("pcm_f32le", rate=16000, layout="mono") for _ in range(2)]
        tracks[1].disposition = av.stream.Disposition.default
        for track, pitch in zip(tracks, (440, 880), strict=True):
            frame = av.AudioFrame.from_ndarray(tone(pitch)[None], "flt", "mono")
            frame.sample_rate = 16000
            output.mux([*track.encode(frame), *track.encode()])
    assert np.array_equal(load_audio(file.getvalue(), 16000, 30), tone(880))
