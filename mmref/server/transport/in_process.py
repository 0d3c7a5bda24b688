"""Passing tensors by reference, between two stages of one worker."""

from uuid import uuid4

from torch import Tensor

from mmref.errors import RequestError
from mmref.server.messages import Handle


class InProcess:
    name = "in-process"
    waits = False

    def __init__(self) -> None:
        self.offers: dict[str, dict[str, Tensor]] = {}

    def offer(self, tensors: dict[str, Tensor]) -> Handle:
        address = uuid4().hex
        self.offers[address] = tensors
        return Handle(self.name, address, [], sum(tensor.nbytes for tensor in tensors.values()))

    def fetch(self, handle: Handle) -> dict[str, Tensor]:
        if handle.address not in self.offers:
            raise RequestError("the tensors are no longer on offer", 502)
        return self.offers[handle.address]

    def release(self, handle: Handle) -> None:
        del self.offers[handle.address]
