"""KV in one pool of pages, so that all sequences run in one batch and share prefixes."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from mmref.limits import PAGE_SIZE, pages_for
from mmref.server.engine.request import Request
from mmref.server.engine.runner import Runner
from mmref.server.engine.scheduler import Chunk
from mmref.server.kernels.cpu.pages import to_packed, to_plain
from mmref.server.kernels.paged_attention import PagedBatch, Segment, paged_attention

ATTENTION = "mmref_paged"


def kv_shape(config: Any) -> tuple[int, int, int]:
    """Layers, KV heads and head size."""
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return config.num_hidden_layers, config.num_key_value_heads, size


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: None,
    *,
    batch: PagedBatch,
    scaling: float,
    **more: Any,
) -> tuple[Tensor, None]:
    """transformers calls this in place of its own attention, with [1, heads, T, size] tensors and RoPE applied."""
    window = more.get("sliding_window")
    return paged_attention(query[0], key[0], value[0], batch, module.layer_idx, scaling, window)[None], None


AttentionInterface.register(ATTENTION, _attend)


def segments_of(chunks: list[Chunk[Request]]) -> list[Segment]:
    return [Segment(chunk.start, chunk.end, chunk.pages, chunk.sequence.blocks) for chunk in chunks]


class PagedRunner(Runner):
    reuses_prefixes = True
    layout = "kv"  # how a page is laid out; `read` names its tensor so

    def __init__(self, model: Any, pages: int) -> None:
        super().__init__(model)
        self.decoder.set_attn_implementation(ATTENTION)
        layers, heads, size = kv_shape(self.decoder.config)
        self.pool = self.head.weight.new_empty(layers, 2, heads, pages, PAGE_SIZE, size)  # 2: keys and values

    def drop_stock_weights(self) -> None:
        """A subclass that has packed its own copy of the weights frees the originals here."""

    def batch(self, segments: list[Segment]) -> PagedBatch:
        return PagedBatch(self.pool, segments)

    def forward(self, chunks: list[Chunk[Request]]) -> Tensor:
        output = self.decoder(**self.inputs(chunks), use_cache=False, batch=self.batch(segments_of(chunks)))
        last_rows = [end - 1 for end in accumulate(chunk.end - chunk.start for chunk in chunks)]
        logits: Tensor = self.head(output.last_hidden_state[0, last_rows])
        return logits

    def read(self, chunk: Chunk[Request]) -> dict[str, Tensor]:
        pages = torch.tensor(chunk.pages[: pages_for(chunk.end)], device=self.device)
        return {self.layout: self.pool.index_select(3, pages)}

    def write(self, chunk: Chunk[Request], kv: dict[str, Tensor]) -> None:
        missing = slice(chunk.start // PAGE_SIZE, pages_for(chunk.end))
        pages = torch.tensor(chunk.pages[missing], dtype=torch.long, device=self.device)
        ((layout, tensor),) = kv.items()
        tensor = tensor[:, :, :, missing]
        if (layout, tensor.dtype) != (self.layout, self.pool.dtype):  # prefill ran on another kind of device
            tensor = (tensor if layout == "kv" else to_plain(tensor)).to(self.pool.dtype)
            # Unused slots may hold NaN, which the CPU kernels must not read.
            tensor = tensor if self.layout == "kv" else to_packed(tensor.nan_to_num())
        self.pool.index_copy_(3, pages, tensor.to(self.device))
