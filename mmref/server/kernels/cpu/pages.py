"""Converting pages of KV between the plain layout, [tokens, head size], and the one that the CPU kernels read."""

import torch
from torch import Tensor


def to_packed(kv: Tensor) -> Tensor:
    """`kv` is [layers, 2, KV heads, pages, page size, head size], and so is the result."""
    pair, (keys, values) = 4 // kv.itemsize, kv.unbind(1)
    keys = keys.unflatten(-1, (-1, pair)).transpose(-3, -2)  # [..., words, tokens, pair]
    values = values.unflatten(-2, (-1, pair)).transpose(-2, -1)  # [..., words of tokens, head size, pair]
    return torch.stack([keys.flatten(-3), values.flatten(-3)], 1).view(kv.shape)


def to_plain(kv: Tensor) -> Tensor:
    order = torch.arange(kv.shape[-2] * kv.shape[-1], dtype={2: torch.int16, 4: torch.int32}[kv.itemsize])
    places = to_packed(order.view(kv.shape[-2:]).expand(1, 2, 1, 1, -1, -1)).flatten(-2).argsort()
    return kv.flatten(-2).take_along_dim(places, -1).view(kv.shape)
