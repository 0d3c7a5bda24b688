"""The devices that can be planned for, by their makers' peak figures."""

import re
from dataclasses import dataclass
from typing import Self

from mmref.errors import UserError

GIB = 1 << 30
MOST_GPUS = 64


@dataclass(frozen=True)
class Gpu:
    name: str
    gib: float
    tflops: float  # dense bfloat16
    memory_gbs: float
    link_gbs: float  # one way, to another GPU of the node
    network_gbs: float  # one way, to another node
    fp8: bool = True  # it multiplies FP8 itself, at twice the rate
    per_node: int = 8


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("L4", 24, 121, 300, 32, 25),
        Gpu("L40S", 45, 362, 864, 32, 50),
        Gpu("A100", 80, 312, 2039, 300, 25, fp8=False),
        Gpu("H100", 80, 989, 3350, 450, 50),
        Gpu("H200", 141, 989, 4800, 450, 50),
        Gpu("B200", 180, 2250, 7700, 900, 100),
        Gpu("GB200", 185, 2500, 8000, 900, 900, per_node=4),
        # One worker's share of a CPU. These are only where a calibration starts from.
        Gpu("CPU", 32, 0.5, 20, 2, 2, fp8=False, per_node=MOST_GPUS),
    )
}


@dataclass(frozen=True)
class Cluster:
    count: int
    gpu: Gpu

    @classmethod
    def parse(cls, *texts: str) -> Self:
        """Several of one kind add up."""
        found = [re.fullmatch(r"\s*(?:([0-9]{1,9})\s*[X×*]?\s*)?([A-Z]\w*?)\s*", text.upper()) for text in texts]
        counts = [int(each[1] or 1) if each and each[2] in GPUS else 0 for each in found]
        if not all(counts) or sum(counts) > MOST_GPUS:
            kinds = ", ".join(GPUS)
            raise UserError(f"--gpus takes a count up to {MOST_GPUS} and a kind, as in 8xH100. The kinds are {kinds}")
        name, *others = dict.fromkeys(each[2] for each in found if each)
        if others:
            raise UserError(f"a plan is for one kind of GPU, and --gpus names {name} and {others[0]}: plan each alone")
        return cls(sum(counts), GPUS[name])

    @property
    def transfer_speed(self) -> float:
        """Bytes a second between two workers."""
        return 1e9 * (self.gpu.link_gbs if self.count <= self.gpu.per_node else self.gpu.network_gbs)

    def __str__(self) -> str:
        return f"{self.count}x{self.gpu.name}"
