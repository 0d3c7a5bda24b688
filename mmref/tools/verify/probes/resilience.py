"""Does an awkward request harm anyone but itself?"""

import asyncio
from contextlib import aclosing, suppress

import openai
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families

from mmref.tools import media
from mmref.tools.endpoint import Body, Reply
from mmref.tools.media import Part
from mmref.tools.verify.answers import Answer
from mmref.tools.verify.session import DESCRIBE, READ, Failure, Session, answered, in_words

SIZES = ((1, 1), (100, 3), (26, 28), (1093, 5))
# What an idle server holds none of.
GAUGES = (
    *("mmref_requests_in_flight", "mmref_kv_pages_in_use", "mmref_transfers_open"),
    *("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc"),
    *("sglang:num_running_reqs", "sglang:num_queue_reqs", "dynamo_frontend_inflight_requests"),
)
HANG_UPS = (0.02, 0.1, 0.4, None)  # seconds after sending, or at the first token
SETTLE_SECONDS = 30


async def odd_sizes(s: Session) -> None:
    await s.control()
    for width, height in SIZES:
        with s.case(f"{width}×{height}"):
            image = Image.frombytes("RGB", (width, height), s.random.randbytes(3 * width * height))
            await s.ask(media.image_part(image, "random pixels"), DESCRIBE, max_tokens=2)


async def damaged_file(s: Session) -> str:
    control = await s.control()
    whole = media.encode(media.cards(s.random, 1)[0].image, "JPEG")
    half = Part("image_url", {"url": media.data_url(whole[: len(whole) // 2], "image/jpeg")}, "half of a JPEG")
    bodies = [control.answers[n % 3].request for n in range(7)]
    answers = await s.together(*bodies[:3], s.body(half, READ), *bodies[3:])
    damaged = answers.pop(3)
    with s.case("its neighbours"):
        for n, answer in enumerate(answers):
            if answer.reply.error:
                raise Failure(f"a good request sent at the same time got {answer.reply.error}", damaged, answer)
            s.expect_same(control.answers[n % 3], answer, control.cards[n % 3].word)
    with s.case("the damaged file"):
        if not damaged.refused and answered(damaged).prompt_tokens < control.answers[0].prompt_tokens:
            raise Failure("it is dropped, and the model answers without it", damaged)
    return f"half a JPEG gets HTTP {damaged.reply.status}, and the seven requests around it are unharmed"


async def disconnects(s: Session) -> str:
    control = await s.control()
    idle = {name for name, value in (await _gauges(s)).items() if value == 0}
    fresh = [card.part for card in media.cards(s.random, 2)]  # for the earliest hang-ups to find an encoder at work
    parts = [*fresh, *(card.part for card in control.cards[:2])]
    dropped = []
    for part, delay in zip(parts, HANG_UPS, strict=True):
        dropped.append(await _hang_up(s, s.body(part, "Describe the picture at length.", max_tokens=64), delay))

    after = await s.send(control.answers[0].request)
    if after.reply.error:
        raise Failure(f"the next request got {after.reply.error}", *dropped, after)
    s.expect_same(control.answers[0], after, control.cards[0].word)
    if not idle:
        return "the next request is answered; /metrics has no idle gauge that would show a leak"

    stuck = {name: value for name, value in (await _gauges(s)).items() if name in idle and value}
    for _ in range(4 * int(min(SETTLE_SECONDS, s.endpoint.timeout))):
        if not stuck:
            break
        await asyncio.sleep(0.25)
        now = await _gauges(s)
        # Other users' requests move a gauge, and a leak does not.
        stuck = {name: value for name, value in stuck.items() if now.get(name) == value}
    if stuck:
        raise Failure(", ".join(f"{name} was 0 and stays at {value:g}" for name, value in stuck.items()), *dropped)
    return f"the next request is answered, and none of {len(idle)} gauges sticks"


async def _hang_up(s: Session, body: Body, delay: float | None) -> Answer:
    body = body | {"stream": True}
    with suppress(TimeoutError, openai.APIError, ValueError):
        async with asyncio.timeout(delay or s.endpoint.timeout), aclosing(s.endpoint.chunks(body)) as chunks:
            async for chunk in chunks:
                if any(choice.delta and choice.delta.content for choice in chunk.choices or ()):
                    break
    moment = f"after {delay:g} s" if delay else "at the first token"
    s.tally.answers.append(answer := Answer(in_words(body), body, Reply(error=f"nothing: hung up {moment}")))
    return answer


async def _gauges(s: Session) -> dict[str, float]:
    totals: dict[str, float] = {}
    with suppress(ValueError):  # not a Prometheus page
        for family in text_string_to_metric_families(await s.endpoint.metrics()):
            if family.name in GAUGES:
                totals[family.name] = sum(sample.value for sample in family.samples)
    return totals
