"""Passing tensors between processes of one host: the owner writes them once, and the receiver maps them."""

import mmap
import os
import sys
import tempfile
from typing import IO
from uuid import UUID, uuid4

import torch
from torch import Tensor

from mmref.errors import RequestError
from mmref.server.messages import Handle
from mmref.server.transport.layout import STAMP, bytes_of, lay_out, views


def _new_file() -> tuple[IO[bytes], str]:
    """A private file, and the path by which another process of this user opens it."""
    if sys.platform == "linux":
        # A memfd has no name to leave behind, however its owner dies, and a container's small /dev/shm is no limit.
        descriptor = os.memfd_create("mmref-transfer")
        os.fchmod(descriptor, 0o600)
        return os.fdopen(descriptor, "wb"), f"/proc/{os.getpid()}/fd/{descriptor}"
    file = tempfile.NamedTemporaryFile(prefix="mmref-transfer-")  # noqa: SIM115 (release closes it)
    return file, file.name


class SharedMemory:
    name = "shared-memory"
    waits = False

    def __init__(self) -> None:
        self.offers: dict[str, IO[bytes]] = {}

    def offer(self, tensors: dict[str, Tensor]) -> Handle:
        file, path = _new_file()
        stamp, (layout, _) = uuid4(), lay_out(tensors)
        file.write(stamp.bytes)  # paths get reused, so the receiver checks that it has opened this very offer
        for (*_, offset), tensor in zip(layout, tensors.values(), strict=True):
            file.seek(offset)
            file.write(bytes_of(tensor))
        file.truncate()
        file.flush()
        address = f"{stamp}{path}"
        self.offers[address] = file
        return Handle(self.name, address, layout, sum(tensor.nbytes for tensor in tensors.values()))

    def fetch(self, handle: Handle) -> dict[str, Tensor]:
        stamp, path = UUID(handle.address[:36]), handle.address[36:]
        try:
            with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        except (OSError, ValueError):
            memory = None
        if memory is None or memory[:STAMP] != stamp.bytes:
            raise RequestError("a worker went away before its tensors were fetched", 502)
        return dict(views(torch.frombuffer(memory, dtype=torch.uint8), handle.layout))

    def release(self, handle: Handle) -> None:
        self.offers.pop(handle.address).close()
