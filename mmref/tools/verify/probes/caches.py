"""Does a cache ever answer for an image that it has not seen?"""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

from PIL import Image, ImageOps

from mmref.errors import UserError
from mmref.tools import media
from mmref.tools.media import Card, Part
from mmref.tools.verify.answers import Answer
from mmref.tools.verify.session import DESCRIBE, READ, Failure, Session, Untestable, answered


async def expect_miss(s: Session, first: Answer, word: str, second: Answer) -> None:
    """`first` was about an image of `word`, and `second` about another that a weak key would take for it."""
    if first.names(word) and second.names(word) and not s.differ(first, second):  # it may guess a word, less surely
        raise Failure(f"the second image got the first one's word, {word}", first, second)
    if not first.names(word):
        await s.expect_change(first, second, "changing the image")


async def prefix_cache(s: Session) -> None:
    a, b = (await s.control()).cards[:2]
    # Caches hold whole blocks of tokens. A new opening misses them all, and a long question puts the image in one.
    opening = f"Ticket {s.random.randrange(10**6)}."
    question = f"Look at the picture with care, and take your time before you give an answer to this question. {READ}"
    cold = await s.ask(opening, a.part, question)
    with s.case("a new image"):
        await expect_miss(s, cold, a.word, await s.ask(opening, b.part, question))
    with s.case("a repeat"):
        await s.sighted()
        s.expect_same(cold, await s.again(cold), a.word)
    with s.case("a new question"):
        await s.sighted()
        other = await s.ask(opening, a.part, DESCRIBE)
        await s.expect_change(cold, other, "changing the question")
        s.expect_same(cold, await s.again(cold), a.word)


async def cache_keys(s: Session) -> None:
    control = await s.sighted()
    a, b, c, d = media.cards(s.random, 4)

    with s.case("shape"):
        card = control.cards[0]
        poured = Image.frombytes("RGB", card.image.size[::-1], card.image.tobytes())
        second = await s.ask(media.image_part(poured, f"the pixel bytes of {card.word}, in other rows"), READ)
        await expect_miss(s, await s.again(control.answers[0]), card.word, second)

    with s.case("palette"):
        indexed = a.image.quantize(64)
        first = await s.ask(media.image_part(indexed, f"{a.word}, with a palette"), READ)
        indexed.putpalette([0] * 192)
        second = await s.ask(media.image_part(indexed, "the same indices, with a black palette"), READ)
        await expect_miss(s, first, a.word, second)

    with s.case("letter case"):
        if (first := await s.send(s.body(_spelt_in_one_letter(a), READ))).reply.error:
            raise Untestable("the endpoint takes no BMP")  # which is for the formats probe to report
        await expect_miss(s, first, a.word, await s.ask(_spelt_in_one_letter(b), READ))

    with s.case("detail"):
        lengths: dict[str, list[Answer]] = {"low": [], "high": []}
        asked = []
        for card, details in ((c, ("low", "high")), (d, ("high", "low"))):
            for detail in details:
                part = Part("image_url", card.part["image_url"] | {"detail": detail}, f"{card.word}, detail={detail}")
                asked.append(answer := await s.offer(part, READ, max_tokens=1))
                lengths[detail].append(answer)
        if any(one.prompt_tokens != other.prompt_tokens for one, other in lengths.values()):
            raise Failure("an image's tokens depend on the detail with which it was first sent", *asked)


def _spelt_in_one_letter(card: Card) -> Part:
    """A pixel of a BMP is four letters of base64. With AAAA as ink and aaaa as paper, all URLs differ only in case."""
    paper = tuple(base64.b64decode("aaaa")[::-1])
    ink = card.image.convert("L").reduce(2).point(lambda level: 255 * (level > 127))
    return media.image_part(ImageOps.colorize(ink, "black", paper), card.word, "BMP")


async def urls(s: Session) -> None:
    if not s.media_host:
        raise Untestable("needs --media-host, an address at which the endpoint can reach this machine")
    a, b, c = (await s.sighted()).cards
    name = f"{s.random.getrandbits(64):x}"
    files = {f"/{name}/card.png": a, f"/{name}/CARD.png": b}
    with _serving(files, s.media_host) as origin:

        async def ask(path: str) -> Answer:
            part = Part("image_url", {"url": origin + path}, f"{origin}{path}: {files[path].word}")
            return await s.send(s.body(part, READ))

        lower, upper = files
        if (first := await ask(lower)).reply.error:
            raise Untestable(f"the endpoint does not fetch from {origin}: {first.reply.error}")
        with s.case("letter case"):
            await expect_miss(s, first, a.word, answered(await ask(upper)))
        with s.case("new bytes at one address"):
            files[lower] = c
            await expect_miss(s, first, a.word, answered(await ask(lower)))


@contextmanager
def _serving(files: dict[str, Card], host: str) -> Iterator[str]:
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            if self.path not in files:
                return self.send_error(404)
            data = media.encode(files[self.path].image)
            self.send_response(200)
            self.send_header("content-type", "image/png")
            self.send_header("content-length", str(len(data)))
            self.send_header("cache-control", "no-store")
            self.end_headers()
            self.wfile.write(data)
            return None

        def log_message(self, format: str, *args: object) -> None:
            pass

    try:
        server = ThreadingHTTPServer((host, 0), Handler)
    except OSError as error:
        raise UserError(f"--media-host {host}: cannot listen there: {error.strerror}") from None
    with server:
        Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"http://{host}:{server.server_port}"
        finally:
            server.shutdown()
