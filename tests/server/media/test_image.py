import re
import struct
import time
import tracemalloc
import zlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, PngImagePlugin

from mmref.errors import RequestError
from mmref.maintain.testbed.media import blotches, saved
from mmref.server.media.image import image_size, load_image
from tests.support.media import HLG, PQ, as_hdr, public_file

CLEAN = blotches(0, (48, 32))
Turn = Image.Transpose


def difference(data, clean=CLEAN):
    image = load_image(data)
    assert (image.mode, image.size, image_size(data)) == ("RGB", clean.size, clean.size)
    return np.abs(np.asarray(image, int) - np.asarray(clean.convert("RGB"))).mean()


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    list(
        enumerate(
            [
                None,
                Turn.FLIP_LEFT_RIGHT,
                Turn.ROTATE_180,
                Turn.FLIP_TOP_BOTTOM,
                Turn.TRANSPOSE,
                Turn.ROTATE_90,
                Turn.TRANSVERSE,
                Turn.ROTATE_270,
            ],
            1,
        )
    ),
)
def test_a_photo_is_upright(format, orientation, stored):
    exif = Image.Exif()
    exif[0x0112] = orientation
    image = CLEAN if stored is None else CLEAN.transpose(stored)
    assert difference(saved(image, format, exif=exif)) < 8


@pytest.mark.parametrize("format", ["WEBP", "AVIF", "HEIF", "GIF", "TIFF", "BMP"])
def test_phone_and_web_formats(format):
    assert difference(saved(CLEAN, format)) < 8


def test_transparency_is_flattened_on_white():
    clean = Image.new("L", (8, 8), 255)
    clean.paste(90, (0, 0, 4, 8))
    ink = clean.point(lambda value: 90 if value == 90 else 0)
    alpha = clean.point(lambda value: 255 if value == 90 else 0)
    twins = [
        saved(Image.merge("RGBA", [ink, ink, ink, alpha])),
        saved(Image.merge("LA", [ink, alpha])),
        saved(ink.convert("P"), transparency=0),
        saved(ink, transparency=0),
        saved(ink.convert("RGB"), transparency=(0, 0, 0)),
        saved(Image.fromarray(np.asarray(ink).astype(np.uint16) * 257), transparency=0),
    ]
    assert [difference(twin, clean) for twin in twins] == [0] * len(twins)


def test_other_depths_and_colour_models():
    grey = CLEAN.convert("L")
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    assert difference(saved(deep), grey) == difference(saved(deep, "TIFF"), grey) == 0
    assert difference(saved(Image.fromarray(np.asarray(grey, np.float32) / 255), "TIFF"), grey) == 0
    assert difference(saved(CLEAN.convert("CMYK"), "JPEG", quality=95)) < 3


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not an image"),
        (b"<html>Not found</html>", "not an image"),
        (saved(CLEAN, "EPS"), "not an image"),
        (saved(blotches(0), "JPEG")[:-300], "damaged"),
    ],
    ids=["empty", "html", "postscript", "truncated"],
)
def test_bad_data_names_its_cause(data, cause):
    with pytest.raises(RequestError, match=cause):
        load_image(data)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_bad_exif_does_not_spoil_a_photo(format):
    sideways, resolution_as_text = (0x0112, 3, 1, b"\6"), (0x011A, 2, 3, b"72")
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (sideways, resolution_as_text))
    mistyped = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    assert difference(saved(CLEAN.transpose(Turn.ROTATE_90), format, exif=mistyped)) < 8
    for unreadable in (b"Exif\0\0abcdefgh", b"Exif\0\0II*\0\1", mistyped[:18]):
        assert difference(saved(CLEAN, format, exif=unreadable)) < 8


def png_with(kind, body, times=1, image=CLEAN):
    chunk = struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
    data = saved(image)
    return data[:33] + chunk * times + data[33:]


def swapped_profile():
    """sRGB with its red and blue primaries exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = re.sub(b"[rb]XYZ", lambda tag: b"bXYZ" if tag[0] == b"rXYZ" else b"rXYZ", profile)
    return profile.replace("sRGB".encode("utf-16-be"), "swap".encode("utf-16-be"))


SWAPPED = Image.merge("RGB", CLEAN.split()[::-1])


def test_large_metadata_in_a_png_is_read():
    assert difference(saved(SWAPPED, icc_profile=swapped_profile().ljust(1_500_000, b"\0"))) < 1
    xmp = PngImagePlugin.PngInfo()
    xmp.add_itxt("XML:com.adobe.xmp", "<li>layer</li>" * 120_000 + 'tiff:Orientation="6"', zip=True)
    assert difference(saved(CLEAN.transpose(Turn.ROTATE_90), pnginfo=xmp)) == 0


@pytest.mark.parametrize(("kind", "head"), [(b"iCCP", b"p\0\0"), (b"zTXt", b"k\0\0"), (b"iTXt", b"k\0\1\0en\0\0")])
@pytest.mark.parametrize(("mebibytes", "times"), [(100, 1), (4, 2000)])
def test_a_metadata_bomb_in_a_png_is_passed_over(kind, head, mebibytes, times):
    data = png_with(kind, head + zlib.compress(bytes(mebibytes << 20)), times)
    tracemalloc.start()
    try:
        start = time.process_time()
        assert difference(data) == 0
        assert time.process_time() - start < 2
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 1}], ids=str)
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(options):
    for seed in range(12):
        data = saved(blotches(seed, (48, 32)), "JPEG", **options)
        assert difference(data[:-2], load_image(data)) == difference(data[:-1], load_image(data)) == 0
    final_scan = data.rindex(b"\xff\xda")
    early_scans = range(data.index(b"\xff\xda"), (data.index(b"\xff\xda") + final_scan) // 2)
    for length in [*early_scans, *range(final_scan + 2, len(data) - 4)]:
        with pytest.raises(RequestError):
            load_image(data[:length])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_a_colour_profile_is_applied_unless_it_is_unreadable(format):
    assert difference(saved(SWAPPED, format, icc_profile=swapped_profile())) < 8
    assert difference(saved(CLEAN, format, icc_profile=b"not a profile")) < 8


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_an_hdr_image_looks_like_its_sdr_twin(transfer):
    signal = Image.fromarray((as_hdr(CLEAN, transfer) * 255).round().astype(np.uint8))
    assert difference(png_with(b"cICP", bytes([9, transfer, 0, 1]), image=signal)) < 3
    tags = {"color_primaries": 9, "transfer_characteristics": transfer, "matrix_coefficients": 6, "full_range_flag": 1}
    assert difference(saved(signal, "HEIF", quality=-1, chroma=444, save_nclx_profile=True, **tags)) < 4
    avif = saved(signal, "AVIF", quality=100, subsampling="4:4:4")
    assert difference(re.sub(b"(?s)colrnclx....", b"colrnclx" + struct.pack(">HH", 9, transfer), avif)) < 6  # lossy


def test_display_p3_is_brought_to_srgb():
    red_in_p3 = Image.new("RGB", (8, 8), (234, 51, 35))  # sRGB's pure red
    assert difference(png_with(b"cICP", bytes([12, 13, 0, 1]), image=red_in_p3), Image.new("RGB", (8, 8), "red")) < 3


FILES = [saved(CLEAN, format) for format in ("PNG", "JPEG", "WEBP", "GIF", "TIFF", "BMP", "AVIF", "HEIF")]


@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from(FILES),
    st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), max_size=4),
    st.integers(1, 5000),
)
def test_a_damaged_file_is_an_image_or_a_refusal(file, changes, length):
    data = bytearray(file)
    for index, value in changes:
        data[index] = value
    try:
        assert load_image(bytes(data[:length])).mode == "RGB"
    except RequestError as error:
        assert error.status in (400, 413)


def test_public_images():
    def load(name):
        return load_image(public_file(name).read_bytes())

    upright = load("exif/Landscape_1.jpg")
    assert upright.size == (1800, 1200)
    assert all(difference(public_file(f"exif/Landscape_{n}.jpg").read_bytes(), upright) < 6 for n in (3, 5, 6, 8))
    assert load("torchcodec/gradient_rotated.heic").size == (720, 1280)
    assert 50 < np.mean(load("torchcodec/grayscale_16bit.png")) < 200
    for name in ("rgba.png", "rgba.webp", "rgba.avif", "grayscale_alpha.png", "transparent.gif"):
        with Image.open(public_file(f"torchcodec/{name}")) as file:
            alpha = np.asarray(file.convert("RGBA"))[..., 3]
        assert np.asarray(load(f"torchcodec/{name}"))[alpha == 0].min() == 255
    images = [
        path
        for path in public_file("").rglob("*")
        if path.suffix in (".jpg", ".png", ".gif", ".webp", ".avif", ".heic")
    ]
    assert images
    assert all(load_image(data := path.read_bytes()).size == image_size(data) for path in images)


def test_an_avif_with_unreadable_exif_is_still_upright():
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "a camera"
    data = saved(CLEAN.transpose(Turn.ROTATE_90), "AVIF", exif=exif)
    spoilt = re.sub(rb"MM\0\*|II\*\0", b"abcd", data)
    assert spoilt != data
    assert difference(data) == difference(spoilt) < 8
