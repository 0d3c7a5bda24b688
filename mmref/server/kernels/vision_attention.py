"""Attention for vision towers. The patches of all images are packed in one row, and each sees only its own image."""

from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Literal, Self, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from mmref.errors import UserError

Backend: TypeAlias = Literal["sdpa", "eager", "triton"]

BACKENDS: dict[str, Backend] = {
    "sdpa": "sdpa",
    "eager": "eager",
    "flash_attention_2": "triton",
    "flash_attention_3": "triton",
}


def vision_backend(name: str | None, device: torch.device) -> Backend:
    """Our backend for one of transformers' attention names."""
    if name is None:
        return "sdpa"
    if name not in BACKENDS:
        raise UserError(f"unknown vision attention {name!r}: use one of {', '.join(BACKENDS)}")
    if BACKENDS[name] == "triton" and device.type != "cuda":
        raise UserError(f"vision attention {name!r} needs a GPU: use sdpa on {device.type}")
    return BACKENDS[name]


@dataclass(frozen=True)
class Packing:
    """Where the images start and end. It is made once a batch, because each read from a GPU makes the CPU wait."""

    cu_seqlens: Tensor  # [images + 1], running boundaries from 0
    lengths: list[int]
    max_seqlen: int

    @classmethod
    def of(cls, cu_seqlens: Tensor) -> Self:
        lengths = [end - start for start, end in pairwise(cu_seqlens.tolist())]
        return cls(cu_seqlens, lengths, max(lengths))


def packed_attention(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, scale: float, backend: Backend = "sdpa"
) -> Tensor:
    """Arguments and result are [patches, heads, head size]."""
    if backend == "triton":
        from mmref.server.kernels.triton_vision import packed_attention_triton

        return packed_attention_triton(query, key, value, packing.cu_seqlens, packing.max_seqlen, scale)
    outputs, start = [], 0
    for length, run in groupby(packing.lengths):  # neighbours of one length, such as windows or frames, go together
        end = start + length * len(list(run))
        q, k, v = (tensor[start:end].unflatten(0, (-1, length)).transpose(1, 2) for tensor in (query, key, value))
        if backend == "eager":
            output = (q @ k.mT * scale).softmax(-1, dtype=torch.float32).to(v.dtype) @ v
        else:
            output = scaled_dot_product_attention(q, k, v, scale=scale)
        outputs.append(output.transpose(1, 2).flatten(0, 1))
        start = end
    return torch.cat(outputs) if len(outputs) > 1 else outputs[0]
