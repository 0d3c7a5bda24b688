"""Moving tensors between workers: the owner offers them, the receiver fetches them, and the owner releases them."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Protocol

from msgspec.structs import replace
from torch import Tensor

from mmref.server.messages import Handle
from mmref.server.transport.in_process import InProcess
from mmref.server.transport.shared_memory import SharedMemory


class Transport(Protocol):
    name: str
    waits: bool  # whether a fetch waits for a network, and so must stay off the event loop

    def offer(self, tensors: dict[str, Tensor]) -> Handle:
        """Make the tensors fetchable until they are released."""

    def fetch(self, handle: Handle) -> dict[str, Tensor]:
        """The result outlives the offer. Raises a 502 if the offer has ended."""

    def release(self, handle: Handle) -> None: ...


class Transports:
    """One worker's transports, and the count of its open offers."""

    def __init__(self, between_processes: Transport | None = None) -> None:
        self.in_process = InProcess()
        self.between_processes = between_processes or SharedMemory()
        self.open = 0

    async def fetch(self, handle: Handle) -> dict[str, Tensor]:
        transport = self.in_process if handle.transport == self.in_process.name else self.between_processes
        return await asyncio.to_thread(transport.fetch, handle) if transport.waits else transport.fetch(handle)

    @asynccontextmanager
    async def offer(self, tensors: dict[str, Tensor], between_processes: bool) -> AsyncIterator[Handle]:
        """Keep the tensors on offer for the length of a block."""
        transport = self.between_processes if between_processes else self.in_process

        def release(offering: asyncio.Task[Handle]) -> None:
            self.open -= 1
            if not offering.cancelled() and not offering.exception():
                transport.release(offering.result())

        self.open += 1
        start, offering = time.time(), asyncio.create_task(asyncio.to_thread(transport.offer, tensors))
        del tensors
        try:
            yield replace(await asyncio.shield(offering), offer_seconds=time.time() - start)
        finally:
            offering.add_done_callback(release)  # the copy may still be under way, if the call was cancelled
