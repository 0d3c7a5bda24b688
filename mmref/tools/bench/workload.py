"""Traffic, described without its bytes. `mmref bench` fills it with media, and `mmref plan` simulates it."""

import re
from itertools import count
from random import Random
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from mmref.errors import UserError
from mmref.families import Modality

Size = tuple[int, int]  # width, height

SMALLEST_SIDE, LARGEST_SIDE = 32, 16384


class Item(Struct, frozen=True):
    """An image, a video or an audio clip. Items that are equal are the same file."""

    kind: Modality
    key: int
    size: Size | None  # unknown for a URL in a trace; (0, 0) for audio
    seconds: float = 0


class TrafficRequest(Struct, frozen=True):
    items: tuple[Item, ...]
    text_tokens: int
    output_tokens: int
    at: float | None = None  # seconds from the start, where a trace says so
    body: dict[str, Any] = {}


class Workload(Struct, frozen=True):
    images: int = 1
    image_sizes: tuple[Size, ...] = ((1024, 768),)
    video_seconds: float = 0
    video_size: Size = (640, 360)
    audio_seconds: float = 0
    prompt_tokens: int = 32
    output_tokens: int = 64
    text_share: float = 0
    reuse: float = 0

    def requests(self, number: int, random: Random) -> list[TrafficRequest]:
        """Shares are dealt out, not drawn, so that a short run has them too. A reuse repeats a request's media."""
        keys, seen = count(), list[tuple[Item, ...]]()
        text_only = _deal(self.text_share, number, random)
        repeats = iter([False, *_deal(self.reuse, max(0, text_only.count(False) - 1), random)])
        requests = []
        for is_text in text_only:
            if is_text:
                items: tuple[Item, ...] = ()
            elif next(repeats):
                items = random.choice(seen)
            else:
                items = tuple(Item("image", next(keys), random.choice(self.image_sizes)) for _ in range(self.images))
                if self.video_seconds:
                    items += (Item("video", next(keys), self.video_size, self.video_seconds),)
                if self.audio_seconds:
                    items += (Item("audio", next(keys), (0, 0), self.audio_seconds),)
                seen.append(items)
            requests.append(TrafficRequest(items, self.prompt_tokens, self.output_tokens))
        return requests

    def __str__(self) -> str:
        sizes = " or ".join(f"{width}×{height}" for width, height in self.image_sizes)
        parts = [
            f"{self.images} image{'s' * (self.images > 1)} of {sizes}" * bool(self.images),
            f"{self.video_seconds:g} s of {self.video_size[0]}×{self.video_size[1]} video" * bool(self.video_seconds),
            f"{self.audio_seconds:g} s of audio" * bool(self.audio_seconds),
            f"{self.prompt_tokens} tokens of text in, {self.output_tokens} out",
            f"{self.text_share:.0%} text only" * bool(self.text_share),
            f"{self.reuse:.0%} media reuse" * bool(self.reuse),
        ]
        return ", ".join(filter(None, parts))


WORKLOADS = {
    "new-pictures": Workload(),
    "one-picture": Workload(reuse=1),
    "many-pictures": Workload(images=4),
    "documents": Workload(images=8, image_sizes=((827, 1169),), prompt_tokens=200, output_tokens=256),  # A4, 100 dpi
    "video": Workload(images=0, video_seconds=8),
    "audio": Workload(images=0, audio_seconds=5),
    "mixed": Workload(text_share=0.5),
}


class Targets(Struct, frozen=True):
    """A request is good if it meets both. In seconds."""

    first_token: float = 5.0
    per_token: float = 0.1

    def met(self, first_token: float, per_token: float | None) -> bool:
        return first_token <= self.first_token and (per_token or 0) <= self.per_token

    def __str__(self) -> str:
        return f"TTFT within {self.first_token:g} s and TPOT within {self.per_token * 1000:g} ms"


def workload(name: str, **changes: Any) -> Workload:
    """A named workload, with those of `changes` that are not None."""
    if name not in WORKLOADS:
        raise UserError(f"--workload takes {', '.join(WORKLOADS)}, not {name!r}")
    return replace(WORKLOADS[name], **{key: value for key, value in changes.items() if value is not None})


def parse_sizes(text: str) -> tuple[Size, ...]:
    """`1024x768`, or several with commas between them."""
    found = [re.fullmatch(r"\s*([0-9]{1,9})\s*[x×*]\s*([0-9]{1,9})\s*", part) for part in text.lower().split(",")]
    sizes = tuple((int(each[1]), int(each[2])) for each in found if each)
    if len(sizes) < len(found) or not all(SMALLEST_SIDE <= side <= LARGEST_SIDE for size in sizes for side in size):
        raise UserError(f"{text!r} is not a size such as 1024x768, with sides from {SMALLEST_SIDE} to {LARGEST_SIDE}")
    return sizes


def poisson(rate: float, number: int, random: Random) -> list[float]:
    """Arrival times. Given their number, those of a Poisson process are uniform, so the mean rate is exact."""
    return [0.0, *sorted(random.uniform(0, number / rate) for _ in range(number - 1))]


def _deal(share: float, number: int, random: Random) -> list[bool]:
    chosen = set(random.sample(range(number), round(share * number)))
    return [index in chosen for index in range(number)]
