"""Is an image the same to the model, however it was saved?"""

import base64
import io
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from mmref.tools import media
from mmref.tools.media import Card, Part
from mmref.tools.verify.answers import Answer, gap
from mmref.tools.verify.session import DESCRIBE, READ, Session, Untestable

FINE_JPEG: dict[str, Any] = {"quality": 100, "subsampling": 0}
LOSSY = ("data:image/jpeg", "data:image/avif", "data:image/heic")
# How a camera stores an upright scene under each EXIF orientation.
STORED = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}
FORMATS: dict[str, dict[str, Any]] = {
    "WEBP": {"lossless": True},
    "AVIF": {"quality": 100, "subsampling": "4:4:4", "speed": 10},
    "HEIF": {"quality": -1, "chroma": 444, "matrix_coefficients": 0},
    "GIF": {},
    "TIFF": {"compression": "tiff_lzw"},
    "BMP": {},
}


async def _plain(s: Session) -> tuple[Card, Answer]:
    """An image of the control's, one that the model reads if there is one."""
    control = await s.sighted()
    index = control.reads.index(any(control.reads))
    return control.cards[index], control.answers[index]


async def _expect_twins(s: Session, right: Answer, word: str, twins: dict[str, Part]) -> None:
    for name, part in twins.items():
        with s.case(name):
            twin = await s.ask(part, READ)
            if part["image_url"]["url"].startswith(LOSSY) and s.differ(right, twin):
                s.expect_same(await _as_decoded(s, part, right, twin), twin, word)
            else:
                s.expect_same(right, twin, word)


async def _as_decoded(s: Session, part: Part, right: Answer, twin: Answer) -> Answer:
    """A model may notice what a lossy format lost, so the fair twin is a PNG of what a correct decoder yields."""
    file = io.BytesIO(base64.b64decode(part["image_url"]["url"].partition(",")[2]))
    pixels = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
    decoded = await s.ask(media.image_part(pixels, "the same file, correctly decoded"), READ)
    loss, error = gap(right, decoded), gap(decoded, twin)
    if loss and error and s.tolerance < error.size < 2 * loss.size and decoded.prompt_tokens == twin.prompt_tokens:
        raise Untestable("this model notices differences as small as those between two decoders")
    return decoded


async def orientation(s: Session) -> str:
    card, _ = await _plain(s)

    def photo(tag: int, image: Image.Image) -> Part:
        (exif := Image.Exif())[ExifTags.Base.Orientation] = tag
        return media.image_part(image, f"{card.word}, EXIF orientation {tag}", "JPEG", exif=exif, **FINE_JPEG)

    upright = await s.ask(photo(1, card.image), READ)
    twins = {f"EXIF {tag}": photo(tag, card.image.transpose(turn)) for tag, turn in STORED.items()}
    await _expect_twins(s, upright, card.word, twins)
    if not s.tally.failures:
        # Models read sideways text well. A server that ignores the tag would still show in a mirrored image.
        mirrored = await s.ask(
            media.image_part(card.image.transpose(STORED[7]), f"{card.word}, as stored under 7"), READ
        )
        if not s.differ(upright, mirrored):
            raise Untestable("the model answers alike for an upright image and a mirrored, sideways one")
    return f"{len(s.tally.checked)} EXIF orientations match the upright photo"


async def colour_modes(s: Session) -> None:
    card, _ = await _plain(s)
    # The ink is not quite black, so that clipping 16 bits to 8 turns it white. Transparent pixels have the ink's
    # colour, so that dropping their transparency hides the word.
    ink, inked = 16, np.asarray(card.image.convert("L")) < 200
    solid, opaque = (Image.fromarray(np.where(inked, *levels).astype(np.uint8)) for levels in ((ink, 255), (255, 0)))
    hidden = Image.new("L", solid.size, ink)
    indexed = Image.frombytes("P", solid.size, inked.astype(np.uint8).tobytes())
    indexed.putpalette([ink, ink, ink + 1, ink, ink, ink])
    files: dict[str, tuple[Image.Image, dict[str, Any]]] = {
        "RGBA": (Image.merge("RGBA", [hidden, hidden, hidden, opaque]), {}),
        "grey with alpha": (Image.merge("LA", [hidden, opaque]), {}),
        "palette with transparency": (indexed, {"transparency": 0}),
        "RGB with tRNS": (indexed.convert("RGB"), {"transparency": (ink, ink, ink + 1)}),
        "16-bit grey": (Image.fromarray(np.asarray(solid, np.uint16) * 257), {}),
        "CMYK": (solid.convert("CMYK"), {"format": "JPEG", **FINE_JPEG}),
    }
    right = await s.ask(media.image_part(solid.convert("RGB"), f"{card.word}, dark on white"), READ)
    twins = {
        name: media.image_part(image, f"{card.word}, {name}", **options) for name, (image, options) in files.items()
    }
    await _expect_twins(s, right, card.word, twins)


async def formats(s: Session) -> None:
    card, right = await _plain(s)
    twins = {name: media.image_part(card.image, card.word, name, **options) for name, options in FORMATS.items()}
    await _expect_twins(s, right, card.word, twins)


async def data_urls(s: Session) -> None:
    card, right = await _plain(s)
    data = media.encode(card.image)
    text = base64.b64encode(data).decode()
    spellings = {
        "a parameter": f"data:image/png;charset=utf-8;base64,{text}",
        "capitals": f"DATA:IMAGE/PNG;BASE64,{text}",
        "a wrong MIME type": f"data:image/jpeg;base64,{text}",
        "wrapped lines": f"data:image/png;base64,{base64.encodebytes(data).decode()}",
    }
    twins = {name: Part("image_url", {"url": url}, f"{card.word}, with {name}") for name, url in spellings.items()}
    await _expect_twins(s, right, card.word, twins)


async def embeddings(s: Session) -> str:
    if not s.embeddings:
        raise Untestable("needs --embeddings, an image and the file of its embeddings")
    await s.sighted()
    image, file = s.embeddings
    right = await s.ask(Part("image_url", {"url": media.data_url(image, "image/png")}, "the image"), DESCRIBE)
    s.expect_same(
        right, await s.offer(Part("image_embeds", base64.b64encode(file).decode(), "its embeddings"), DESCRIBE)
    )
    return "the embeddings get the image's own answer"
