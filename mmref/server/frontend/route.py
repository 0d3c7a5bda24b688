"""Taking one request through the stages. The code is the same for every pattern, since a route may repeat a worker."""

from collections.abc import AsyncGenerator, Callable
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass
from typing import Protocol, TypeVar

from msgspec.structs import replace

from mmref.errors import RequestError
from mmref.server import messages as m
from mmref.tasks import gather

R = TypeVar("R", bound=m.Reply)


class Peer(Protocol):
    """A worker, in this process or another."""

    name: str

    def call(self, call: m.Call) -> AsyncGenerator[m.Reply]: ...


class Replica(Peer, Protocol):
    """A peer, with what routing and metrics need to know of it."""

    stages: str
    load: int  # calls under way
    restarts: int
    status: m.Status

    @property
    def info(self) -> m.ModelInfo | None: ...


@dataclass(frozen=True)
class Route:
    encode: Callable[[m.Media], Peer]
    prefill: Peer
    decode: Callable[[], Peer]  # called only when prefill hands the request over


async def ask(peer: Peer, call: m.Call, kind: type[R]) -> R:
    """Make a call that has a single reply."""
    async with aclosing(peer.call(call)) as replies:
        reply = await anext(replies)
    assert isinstance(reply, kind)
    return reply


async def run_stages(route: Route, request: m.Prefill, media: list[m.Media]) -> AsyncGenerator[m.Reply]:
    """Yields spans, the prompt and tokens. Empties `media` as soon as it is encoded.

    A call that has offered tensors is kept open until the next stage says that it has fetched them.
    """
    async with AsyncExitStack() as offers:
        spans: list[m.Span] = []

        async def encode(item: m.Media) -> m.Encoded:
            peer = route.prefill if item.precomputed else route.encode(item)
            call = peer.call(m.Encode(item, between_processes=peer is not route.prefill, warmup=request.warmup))
            try:
                async for reply in await offers.enter_async_context(aclosing(call)):
                    if isinstance(reply, m.Encoded):
                        return reply
                    assert isinstance(reply, m.Span)
                    spans.append(reply)
            except RequestError as error:
                raise error.about(item.label) from None
            raise AssertionError("an encode call ends with Encoded or an error")

        request = replace(request, items=await gather(map(encode, media)))
        media.clear()
        for span in spans:
            yield span

        async with aclosing(route.prefill.call(request)) as prefill:
            async for reply in prefill:
                if isinstance(reply, m.Fetched):
                    await offers.aclose()
                elif isinstance(reply, m.Handoff):
                    break
                else:
                    yield reply
            else:
                return
            async with aclosing(route.decode().call(m.Decode(reply, request.warmup))) as decode:
                async for reply in decode:
                    if isinstance(reply, m.Fetched):
                        await prefill.aclose()
                    else:
                        yield reply
