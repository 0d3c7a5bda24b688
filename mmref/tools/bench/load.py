"""Sending requests, at a set concurrency or at set times, and noting when each piece of each answer arrives."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec
import openai
from msgspec import Struct

from mmref.tools.bench.report import Sample
from mmref.tools.bench.workload import TrafficRequest
from mmref.tools.endpoint import CHAT, Body, Endpoint, ReplyChunk, _explain, join

STAGES = ("fetch", "queue", "preprocess", "encode", "prefill", "decode")
STREAMED = {"stream": True, "stream_options": {"include_usage": True}, "n": 1}


class _Cached(Struct):
    cached_tokens: int | None = None


class _Usage(Struct):
    prompt_tokens_details: _Cached | None = None


class _Transfer(Struct):
    what: str
    ms: float


class _Extras(Struct):
    """What `Chunk` leaves out. Other servers have `timings` too, of other shapes."""

    usage: _Usage | None = None
    timings: dict[str, Any] | None = None


@dataclass
class Load:
    endpoint: Endpoint
    extra_body: Body = field(default_factory=dict)
    on_done: Callable[[], None] = lambda: None
    start: float = field(default_factory=time.perf_counter)

    def now(self) -> float:
        return round(time.perf_counter() - self.start, 6)

    async def concurrently(self, requests: list[TrafficRequest], streams: int) -> list[Sample]:
        """Each stream sends its next request when its last has ended."""
        samples, waiting = [], iter(requests)

        async def stream() -> None:
            for request in waiting:
                samples.append(sample := Sample(self.now(), request.items))
                await self.send(request, sample)

        await asyncio.gather(*(stream() for _ in range(min(streams, len(requests)))))
        return samples

    async def at_times(self, requests: list[TrafficRequest], times: list[float]) -> list[Sample]:
        """Latency counts from when a request was due, so a client that falls behind cannot flatter the server."""
        zero = self.now()
        samples = [Sample(zero + at, request.items) for request, at in zip(requests, times, strict=True)]
        async with asyncio.TaskGroup() as group:
            for request, sample in zip(requests, samples, strict=True):
                await asyncio.sleep(sample.sent - self.now())
                group.create_task(self.send(request, sample))
        return samples

    async def send(self, request: TrafficRequest, sample: Sample) -> None:
        """Fills `sample` in as the answer arrives. Never raises for what the endpoint does."""
        body = request.body | self.extra_body | STREAMED | {"model": self.endpoint.model}
        body = {name: value for name, value in body.items() if value is not None}
        try:
            async with asyncio.timeout(self.endpoint.timeout):
                events = await self.endpoint.client.post(
                    CHAT, body=body, cast_to=object, stream=True, stream_cls=openai.AsyncStream[object]
                )
                async with events:
                    finished = [_note(event, sample, self.now()) async for event in events]
            if not any(finished):
                sample.error = "the stream ended without a finish reason"
        except (openai.APIError, TimeoutError, ValueError) as error:
            sample.error = _explain(error, self.endpoint.timeout)
        sample.output_tokens = sample.output_tokens or len(sample.chunks)
        sample.ended = self.now()
        self.on_done()


def _note(event: object, sample: Sample, now: float) -> bool:
    """Returns whether the event finishes the answer."""
    reply, extras = join([msgspec.convert(event, ReplyChunk)]), msgspec.convert(event, _Extras)
    finished = any(choice.finish_reason for choice in reply.choices)
    has_text = any(choice.text for choice in reply.choices)
    # An opening chunk that only names the role is no token. Later ones without text are: special tokens have none.
    if has_text or (reply.choices and (bool(sample.chunks) != finished)):
        sample.chunks.append(now)
    if reply.usage:
        sample.prompt_tokens, sample.output_tokens = reply.usage.prompt_tokens, reply.usage.completion_tokens
    if extras.usage and extras.usage.prompt_tokens_details:
        sample.cached_tokens = extras.usage.prompt_tokens_details.cached_tokens or 0
    if extras.timings and "transfers" in extras.timings:
        spent = {stage: msgspec.convert(extras.timings.get(f"{stage}_ms", 0), float) for stage in STAGES}
        for transfer in msgspec.convert(extras.timings["transfers"], list[_Transfer]):
            name = "KV transfer" if transfer.what == "kv" else "embeddings transfer"
            spent[name] = spent.get(name, 0) + transfer.ms
        sample.stages = {stage: ms / 1000 for stage, ms in spent.items() if ms}
    return finished
