"""From the bytes of an audio file to mono samples at a model's rate."""

from itertools import chain

import av
import numpy as np
from numpy.typing import NDArray

from mmref.errors import RequestError
from mmref.server.media.container import open_container


def load_audio(data: bytes, rate: int, max_seconds: float) -> NDArray[np.float32]:
    resampler = av.AudioResampler(format="fltp", rate=rate)
    pieces, length = [], 0
    with open_container(data, "audio") as container:
        best = container.streams.best("audio")  # the track that a player would choose
        track = best if isinstance(best, av.AudioStream) else container.streams.audio[0]
        for frame in chain(container.decode(track), [None]):  # None drains the resampler
            for resampled in resampler.resample(frame):
                # The mean keeps the level, where FFmpeg's own downmix of floats would raise it.
                pieces.append(resampled.to_ndarray().mean(axis=0))
                length += resampled.samples
            # Lossy codecs pad the end, so a clip cut to exactly the limit comes out a little longer.
            if length > (max_seconds + 0.1) * rate:
                raise RequestError(f"the audio is longer than the {max_seconds:g} s that this model takes an item", 413)
    if not length:
        raise RequestError("the audio has no samples")
    return np.concatenate(pieces, dtype=np.float32)
