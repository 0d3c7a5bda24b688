"""Attention over KV that is scattered in pages. Prefill and decode both use it: decode is a segment of one token."""

from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

T = TypeVar("T")


@dataclass(frozen=True)
class Segment:
    """One sequence's share of a batch: its new tokens run from `start` up to `end`."""

    start: int
    end: int
    pages: list[int]
    blocks: list[range] = field(default_factory=list)  # runs of tokens that also see later tokens of the same run

    def reach(self) -> list[int]:
        """How many keys each new token sees."""
        reach = list(range(self.start + 1, self.end + 1))
        for block in self.blocks:
            for index in range(max(block.start, self.start), min(block.stop, self.end)):
                reach[index - self.start] = block.stop
        return reach


class AttentionPlan(NamedTuple, Generic[T]):
    """A batch, as flat arrays for a kernel. A slot is a token's row in the pool, counted through all pages."""

    slots: T  # [tokens], where each one's KV goes
    indices: T  # [tokens], each one's place in its sequence
    visible: T  # [tokens], how many of its sequence's keys each one sees
    pages: T  # of all sequences, one after another
    jobs: T  # [jobs, 3]: first query row, number of rows, and where their sequence starts in `pages`


def plan_attention(segments: list[Segment], page_size: int, group: int, rows: int) -> AttentionPlan[list[Any]]:
    """A token has a query row for each of the `group` heads that share a KV head. A job takes up to `rows` of them."""
    plan: AttentionPlan[list[Any]] = AttentionPlan([], [], [], [], [])
    for segment in segments:
        new, first = range(segment.start, segment.end), len(plan.slots) * group
        end = first + len(new) * group
        plan.jobs.extend((row, min(rows, end - row), len(plan.pages)) for row in range(first, end, rows))
        plan.slots.extend(segment.pages[index // page_size] * page_size + index % page_size for index in new)
        plan.indices.extend(new)
        plan.visible.extend(segment.reach())
        plan.pages.extend(segment.pages)
    return plan


class PagedBatch:
    """What all layers of one step share. `pool` is [layers, 2, KV heads, pages, page size, head size]."""

    def __init__(self, pool: Tensor, segments: list[Segment]) -> None:
        self.pool = pool
        self.segments = segments
        offsets = torch.arange(page_size := pool.shape[4])
        self.slots = [
            (torch.tensor(segment.pages)[:, None] * page_size + offsets).flatten()[: segment.end].to(pool.device)
            for segment in segments
        ]
        self.new_slots = torch.cat(
            [slots[segment.start :] for segment, slots in zip(segments, self.slots, strict=True)]
        )
        self._masks: dict[int | None, list[Tensor | None]] = {}

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        """The plain way: gather each sequence's keys and values, and call PyTorch's attention."""
        if window not in self._masks:
            self._masks[window] = [_mask(segment, window, self.pool.device) for segment in self.segments]
        queries = query.split([segment.end - segment.start for segment in self.segments], dim=1)
        outputs = []
        for own, slots, mask in zip(queries, self.slots, self._masks[window], strict=True):
            seen = keys.index_select(1, slots)[None], values.index_select(1, slots)[None]
            outputs.append(scaled_dot_product_attention(own[None], *seen, mask, scale=scale, enable_gqa=True)[0])
        return torch.cat(outputs, dim=1).transpose(0, 1)


def _mask(segment: Segment, window: int | None, device: torch.device) -> Tensor | None:
    """[new tokens, all tokens], true where a query may see a key. None if it may see them all."""
    if segment.end - segment.start == 1 and (window is None or segment.end <= window):
        return None
    keys = torch.arange(segment.end, device=device)
    visible = keys < torch.tensor(segment.reach(), device=device)[:, None]
    return visible if window is None else visible & (keys > keys[segment.start :, None] - window)


def paged_attention(
    query: Tensor, key: Tensor, value: Tensor, batch: PagedBatch, layer: int, scale: float, window: int | None = None
) -> Tensor:
    """Store the new keys and values, then attend. Takes [heads, T, head size], and gives [T, heads, head size]."""
    keys, values = batch.pool[layer].flatten(2, 3)  # each [KV heads, slots, head size]
    keys.index_copy_(1, batch.new_slots, key)
    values.index_copy_(1, batch.new_slots, value)
    return batch.attend(query, keys, values, scale, window)
