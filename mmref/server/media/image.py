"""From the bytes of an image to the pixels that a person would see."""

import io
import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, PngImagePlugin, UnidentifiedImageError
from pillow_heif import register_heif_opener

from mmref.errors import RequestError
from mmref.limits import LIMITS, MIB
from mmref.server.media.colour import apply_profile, flatten, table_to_srgb

# Pillow can read more, some of it by running other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "AVIF", "HEIF", "TIFF", "BMP", "PPM")
ORIENTATION = 0x0112
Turn = Image.Transpose
TURNS = {
    2: Turn.FLIP_LEFT_RIGHT,
    3: Turn.ROTATE_180,
    4: Turn.FLIP_TOP_BOTTOM,
    5: Turn.TRANSPOSE,
    6: Turn.ROTATE_270,
    7: Turn.TRANSVERSE,
    8: Turn.ROTATE_90,
}
UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, TypeError, struct.error)

PNG_METADATA_BYTES = 16 * MIB  # for all of a file's profiles and text, once inflated
# The type of each chunk that holds such metadata, and the fields before its compressed data if it has any.
PNG_METADATA = re.compile(rb"(?s)(?:iCCP|zTXt)[^\0]*\0.|iTXt[^\0]*\0[^\0].[^\0]*\0[^\0]*\0|(iTXt|tEXt)")
AVIF_EXIF = re.compile(rb"(?s)(infe\x02.{7})Exif")  # the entry that gives an item its type
JPEG_END = b"\xff\xd9"
# Arbitrary scan data, then more of it after each restart marker.
JPEG_FILLER = b"".join(bytes(range(254, 0, -1)) + bytes([0xFF, 0xD0 + restart]) for restart in range(8))

register_heif_opener()
Image.MAX_IMAGE_PIXELS = None  # _open has its own limit
PngImagePlugin.MAX_TEXT_CHUNK = PNG_METADATA_BYTES


@contextmanager
def _open(data: bytes) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(_bound_png_metadata(_hide_avif_exif(data))), formats=FORMATS) as image:
            if image.width * image.height > LIMITS.image_pixels:
                size = f"{image.width}x{image.height}"
                raise RequestError(f"the image is {size}, and the limit is {LIMITS.image_pixels:,} pixels", 413)
            yield image
    except UnidentifiedImageError:
        raise RequestError(f"this is not an image in a known format ({', '.join(FORMATS)})") from None
    except UNREADABLE as error:
        raise RequestError(f"the image is damaged: {error}") from None


def image_size(data: bytes) -> tuple[int, int]:
    """Upright width and height, from the header alone."""
    with _open(data) as image:
        sideways = _orientation(image) >= 5 and image.format != "TIFF"  # Pillow has turned a TIFF already
        return (image.height, image.width) if sideways else image.size


def load_image(data: bytes) -> Image.Image:
    """Upright, 8-bit sRGB, flattened on white. An animation gives its first frame."""
    with _open(data) as opened:
        image = _decode(opened, data)
        if (turn := TURNS.get(_orientation(image))) is not None:
            image = image.transpose(turn)
        if image.mode.startswith(("I", "F")):
            image = _to_eight_bits(image)
        if table := table_to_srgb(*_colour_tags(opened, data)):
            image = image.convert("RGBA" if image.has_transparency_data else "RGB").filter(table)
        elif icc := opened.info.get("icc_profile"):
            image = apply_profile(image, icc)
        return flatten(image)


def _orientation(image: Image.Image) -> int:
    """1, which is upright, unless the metadata clearly says otherwise."""
    with suppress(*UNREADABLE):
        # PNG's own method decodes the pixels, to look for EXIF behind them.
        if (value := Image.Image.getexif(image).get(ORIENTATION)) in TURNS:
            return int(value)
    return 1


def _colour_tags(image: Image.Image, data: bytes) -> tuple[int, int]:
    """Primaries and transfer function, or zeros. Pillow does not report those of a PNG or an AVIF."""
    if image.format == "PNG" and (tag := data.find(b"\0\0\0\4cICP", 0, data.find(b"IDAT"))) > 0:
        return struct.unpack_from("BB", data, tag + 8)
    if image.format == "AVIF" and "icc_profile" not in image.info and (tag := data.find(b"colrnclx")) > 0:
        return struct.unpack_from(">HH", data, tag + 8)
    tags = image.info.get("nclx_profile") if image.format == "HEIF" else None
    return (tags["color_primaries"], tags["transfer_characteristics"]) if tags else (0, 0)


def _decode(image: Image.Image, data: bytes) -> Image.Image:
    try:
        image.load()
    except OSError:
        if image.format not in ("JPEG", "MPO") or (whole := _with_end_marker(data)) is None:
            raise
        return whole
    return image


def _with_end_marker(data: bytes) -> Image.Image | None:
    """The image, if the marker is all that this JPEG lacks.

    Given an end marker, libjpeg makes up whatever is missing before it. So the file is decoded again with filler
    before the marker: a whole image ignores the filler, and a truncated one takes it for pixels.
    """
    data, scan = data.removesuffix(b"\xff"), data.rfind(b"\xff\xda") + 2
    header = data[scan : scan + int.from_bytes(data[scan : scan + 2])]
    if len(header) < 8 or header[-2] != 63 or header[-1] & 0xF:  # then this is not the image's final scan
        return None
    plain, filled = (Image.open(io.BytesIO(data + end), formats=["JPEG"]) for end in (JPEG_END, JPEG_FILLER + JPEG_END))
    return plain if plain.tobytes() == filled.tobytes() else None


def _hide_avif_exif(data: bytes) -> bytes:
    """libavif refuses an image whose EXIF is unreadable. An AVIF keeps its orientation elsewhere, so none is needed."""
    return AVIF_EXIF.sub(rb"\1skip", data, count=1) if data.startswith((b"ftypavif", b"ftypavis"), 4) else data


def _bound_png_metadata(data: bytes) -> bytes:
    """Leave out metadata past the budget. Pillow would refuse the image, or inflate profiles without end."""
    if not data.startswith(b"\x89PNG"):
        return data
    view, kept, resume = memoryview(data), bytearray(), 0
    start, budget = 8, PNG_METADATA_BYTES
    while start < len(data):
        end = start + 12 + int.from_bytes(view[start : start + 4])
        if found := PNG_METADATA.match(data, start + 4, end - 4):
            if budget > 0:
                body = view[found.end() : end - 4]
                budget -= len(body) if found[1] else _inflated_size(body, budget)
            if budget <= 0:
                kept += view[resume:start]
                resume = end
        start = end
    return bytes(kept + view[resume:]) if resume else data


def _inflated_size(compressed: memoryview, most: int) -> int:
    try:
        return len(zlib.decompressobj().decompress(compressed, most))
    except zlib.error:  # the work done before the error is unknown, so assume the most
        return most


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scale deep greyscale, which `convert` would clip. White is 65535 for integers, and 1 or 255 for floats."""
    values = np.nan_to_num(np.asarray(image, np.float32))
    white = 0xFFFF if image.mode != "F" else 1 if values.max() <= 1 else 0xFF
    if "transparency" in image.info:
        values[values == image.info["transparency"]] = white
    return Image.fromarray((values.clip(0, white) * (0xFF / white)).round().astype(np.uint8))
