"""Bringing wide-gamut, HDR and transparent pixels to the plain sRGB that models were trained on."""

import io
from contextlib import suppress
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageFilter

# Files name their transfer function and primaries by the numbers of ITU-T H.273.
PQ, HLG = 16, 18
BT2020, DISPLAY_P3 = 9, 12
TO_SRGB = {  # in linear light
    BT2020: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    DISPLAY_P3: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],
}
WHITE_NITS = 203  # the brightness of white paper in HDR (ITU-R BT.2408)
KNEE = 0.8  # light above this share of white is compressed, which leaves room for highlights
TABLE_POINTS = 65  # the most that Pillow takes


def flatten(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def apply_profile(image: Image.Image, icc: bytes) -> Image.Image:
    """As in a browser, a profile that cannot be read or does not suit the pixels is ignored."""
    with suppress(OSError, ValueError, TypeError, ImageCms.PyCMSError):
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc))
        if image.mode in ("RGB", "RGBA", "P", "CMYK") and "sRGB" not in (profile.profile.profile_description or ""):
            mode = "RGBA" if image.has_transparency_data else "RGB"
            source = image if image.mode in (mode, "CMYK") else image.convert(mode)
            return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), source.mode, mode).apply(source)
    return image


def table_to_srgb(primaries: int, transfer: int) -> ImageFilter.Color3DLUT | None:
    """None for ordinary pixels, which are left exactly as they are."""
    known = primaries if primaries in TO_SRGB else None, transfer if transfer in (PQ, HLG) else None
    return _table(*known) if any(known) else None


@cache
def _table(primaries: int | None, transfer: int | None) -> ImageFilter.Color3DLUT:
    """FFmpeg's scaler can map HDR too, but it takes seconds a clip, and either clips highlights or dims all else."""
    steps = np.linspace(0, 1, TABLE_POINTS)
    signal = np.stack(np.meshgrid(steps, steps, steps, indexing="ij")[::-1], axis=-1)  # red changes fastest
    light = _light(signal, transfer)
    if primaries:
        light = (light @ np.transpose(TO_SRGB[primaries])).clip(0)
    if transfer:  # a curve that leaves the knee smoothly and never reaches white
        excess, room = (light - KNEE).clip(0), 1 - KNEE
        light = light.clip(max=KNEE) + room * excess / (room + excess)
    srgb = np.where(light > 0.0031308, 1.055 * light ** (1 / 2.4) - 0.055, 12.92 * light)
    return ImageFilter.Color3DLUT(TABLE_POINTS, srgb.astype(np.float32))


def _light(signal: NDArray[np.float64], transfer: int | None) -> NDArray[np.float64]:
    """What a display emits, with white at 1. The HDR curves are those of ITU-R BT.2100."""
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        nits = 10_000 * ((root - 0.8359375).clip(0) / (18.8515625 - 18.6875 * root)) ** (16384 / 2610)
    elif transfer == HLG:
        scene = np.where(signal > 0.5, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12, signal**2 / 3)
        nits = 1000 * scene * (scene @ [0.2627, 0.678, 0.0593])[..., None] ** 0.2
    else:
        return np.where(signal > 0.04045, ((signal + 0.055) / 1.055) ** 2.4, signal / 12.92)
    return np.asarray(nits / WHITE_NITS)
