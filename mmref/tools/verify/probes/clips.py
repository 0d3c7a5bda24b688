"""Video and audio, where the endpoint takes them."""

import math
import os

import numpy as np
from PIL import Image

from mmref.tools import media
from mmref.tools.media import Card, Part
from mmref.tools.verify.answers import Answer, gap
from mmref.tools.verify.probes.caches import expect_miss
from mmref.tools.verify.session import Effect, Failure, Session, Untestable

WATCH = "What word is written in the video?"
LISTEN = "Describe this sound. Is its pitch high or low?"
FRAME = (224, 168)
FPS = 2
CODECS = {
    "H.265": ("libx265", "mp4", {"crf": "12", "x265-params": "log-level=none"}),
    "VP9": ("libvpx-vp9", "webm", {"crf": "8", "b": "0"}),
    "AV1": ("libsvtav1", "mp4", {"crf": "8"}),
}
LONG, BRIEF = 60, 4  # seconds; 16 frames spread evenly cannot miss the event
# No frame of the long clip depends on another, so frames outside the event decode alike with and without it.
SEPARATE_FRAMES = {"qp": "12", "g": "1"}


async def _first(s: Session, modality: str, part: Part, question: str) -> tuple[Answer, int]:
    """The answer, and what the item cost. Servers decline a modality with all kinds of status."""
    answer = await s.send(s.body(part, question))
    if answer.reply.error:
        raise Untestable(f"{modality} gets {answer.reply.error}")
    s.modalities.add(modality)
    blind = await s.send(s.body(question))
    if blind.prompt_tokens == answer.prompt_tokens != 0 and await s.effect(blind, answer) is not Effect.CLEAR:
        raise Failure(f"the {modality} is accepted, but adds no tokens and does not change the answer", blind, answer)
    return answer, answer.prompt_tokens - blind.prompt_tokens


def _distance(one: Answer, other: Answer) -> float:
    found = gap(one, other)
    return found.size if found else 0 if one.text == other.text else math.inf


def _expect_length(right: Answer, other: Answer, cost: int) -> None:
    if abs(other.prompt_tokens - right.prompt_tokens) > 2 + cost / 4:  # encoders pad a little
        raise Failure(f"the prompt has {other.prompt_tokens} tokens, not about {right.prompt_tokens}", right, other)


def _still(card: Card, codec: str = "H.264") -> Part:
    os.environ.setdefault("SVT_LOG", "1")  # or the AV1 encoder prints its settings
    return media.video([card.image] * 2 * FPS, FPS, f"{card.word} in {codec}", *CODECS.get(codec, ()))


async def _calibrate(s: Session) -> None:
    try:
        await s.control()
    except (Failure, Untestable):
        return  # without images, the least tolerance has to do


async def video(s: Session) -> str:
    await _calibrate(s)
    a, b = media.cards(s.random, 2, FRAME)
    first, cost = await _first(s, "video", _still(a), WATCH)
    await expect_miss(s, first, a.word, second := await s.ask(_still(b), WATCH))
    s.tally.checked.append("H.264")
    for codec in CODECS:
        with s.case(codec):
            answer = await s.ask(_still(a, codec), WATCH)
            _expect_length(first, answer, cost)
            # Codecs lose different details, so the answer need only be nearer its own clip's than another's.
            far = _distance(first, answer) > _distance(first, second)
            if s.differ(first, answer) and not answer.names(a.word) and (far or first.names(a.word)):
                raise Failure("the answer is not that for the same clip in H.264", first, answer)
    return f"{', '.join(s.tally.checked)}; 2 s cost {cost:,} tokens"


async def long_video(s: Session) -> str:
    await _calibrate(s)
    [event] = media.cards(s.random, 1, FRAME)
    short, _ = await _first(s, "video", _still(event), WATCH)
    empty = Image.new("RGB", FRAME, tuple(s.random.randrange(200, 250) for _ in "rgb"))

    async def watch(start: int | None) -> Answer:
        shown = range(0) if start is None else range(start * FPS, (start + BRIEF) * FPS)
        frames = [event.image if n in shown else empty for n in range(LONG * FPS)]
        shows = "nothing" if start is None else f"{event.word} from {start} s to {start + BRIEF} s"
        return await s.offer(media.video(frames, FPS, shows, options=SEPARATE_FRAMES), WATCH)

    late = await watch(start := s.random.randrange(40, 53))
    seen = f"{BRIEF} s at 0:{start} reach the model; the prompt has {late.prompt_tokens:,} tokens"
    if late.names(event.word):
        return seen
    quiet = await watch(None)
    effect = await s.effect(quiet, late)
    if effect is Effect.CLEAR:
        return seen
    early = await watch(0)  # every sampler takes the first frame
    if effect is Effect.NONE and await s.effect(quiet, early) is not Effect.NONE:
        raise Failure(f"{BRIEF} s at 0:{start} left the answer and its logprobs identical", quiet, late)
    if not late.has_logprobs and short.names(event.word) and early.names(event.word):
        raise Failure(f"the model reads a word at the start of the clip, but not at 0:{start}", early, late)
    raise Untestable("a brief event moves this model's answer no more than noise does")


def as_url(part: Part) -> Part:
    """The same audio in an `audio_url` part, which is the only kind that Dynamo's frontend passes on."""
    return Part("audio_url", media.audio_link(part["input_audio"]), f"{part.label}, as a URL")


async def audio(s: Session) -> str:
    await _calibrate(s)
    low, high = ([s.random.uniform(pitch, 1.5 * pitch) for _ in range(4)] for pitch in (150, 1200))
    by_url = False

    def part(samples: media.Samples, rate: int, shows: str, format: str = "wav") -> Part:
        made = media.audio_part(samples, rate, shows, format)
        return as_url(made) if by_url else made

    try:
        first, cost = await _first(s, "audio", part(media.tune(high, 16000), 16000, "high notes"), LISTEN)
    except Failure as dropped:
        by_url = True
        try:
            first, cost = await _first(s, "audio", part(media.tune(high, 16000), 16000, "high notes"), LISTEN)
        except Untestable:
            raise dropped from None
        s.tally.failures.append(Failure(f"as input_audio, {dropped.problem}; audio_url works", *dropped.answers))
    second = await s.ask(part(media.tune(low, 16000), 16000, "low notes"), LISTEN)
    await s.expect_change(first, second, "changing the audio")
    s.tally.checked.append("16 kHz WAV")

    for rate, format in ((44100, "wav"), (48000, "wav"), (44100, "mp3")):
        with s.case(f"{rate / 1000:g} kHz stereo {format.upper()}"):
            samples = media.tune(high, rate)
            answer = await s.ask(part(samples.repeat(2, 0), rate, "high notes", format), LISTEN)
            _expect_length(first, answer, cost)
            if s.differ(first, answer):  # a model that pads every clip to one length shows nothing in its count
                slowed = await s.ask(part(samples, 16000, "the same samples, slowed"), LISTEN)
                if not s.differ(slowed, answer) and 2 * _distance(slowed, answer) < _distance(first, answer):
                    raise Failure("the answer is that for the audio slowed down", first, slowed, answer)

    with s.case("the right channel"):
        sides = [np.pad(media.tune(notes, 16000), ((1, 0), (0, 0))) for notes in (high, low)]
        one, other = [await s.ask(part(side, 16000, "notes on the right only"), LISTEN) for side in sides]
        await s.expect_change(one, other, "changing it")
    return f"{', '.join(s.tally.checked)}; 2 s cost {cost:,} tokens"
