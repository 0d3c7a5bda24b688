"""HDR signals and public files, for the tests of decoding."""

from pathlib import Path

import numpy as np
import pytest

PQ, HLG = 16, 18  # transfer functions, as H.273 numbers them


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


def public_file(name):
    """A file made by other people, from a collection that is kept beside the checkout."""
    path = Path(__file__).parents[3] / "shared" / "media" / name
    if not path.exists():
        pytest.skip("the collection of public media is not here")
    return path
