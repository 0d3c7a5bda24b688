"""Paged attention as one Triton kernel, for prefill and decode alike."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmref.server.kernels.paged_attention import AttentionPlan, PagedBatch, Segment, plan_attention

KEYS_AT_ONCE = 64
PREFILL_ROWS, DECODE_ROWS = 64, 16
DECODE_SPLITS = 8  # a small batch would leave most of a GPU idle, so this many programs share each sequence's keys


@triton.jit  # type: ignore[untyped-decorator]
def paged_attention_kernel(  # type: ignore[no-untyped-def]
    query, keys, values, output, masses, jobs, pages, indices, visible, scale, window, head_stride, tokens,
    group: tl.constexpr, size: tl.constexpr, padded: tl.constexpr, page_size: tl.constexpr,
    rows: tl.constexpr, block: tl.constexpr,
):  # fmt: skip
    job, head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first, count, table = tl.load(jobs + 3 * job), tl.load(jobs + 3 * job + 1), tl.load(jobs + 3 * job + 2)
    row, dims = first + tl.minimum(tl.arange(0, rows), count - 1), tl.arange(0, padded)  # spare lanes repeat a row
    heads = tl.num_programs(1) * group
    place = (row // group * heads + head * group + row % group).to(tl.int64)  # among [tokens, heads]
    q = tl.load(query + place[:, None] * size + dims[None, :], mask=dims[None, :] < size, other=0.0)
    begin, end = tl.maximum(tl.load(indices + row // group) - window + 1, 0), tl.load(visible + row // group)

    top = tl.full([rows], -1e30, tl.float32)  # finite, because a row may see none of this split's keys
    total = tl.zeros([rows], tl.float32)
    result = tl.zeros([rows, padded], tl.float32)
    reach = tl.max(end, 0)
    for start in range(tl.min(begin, 0) + split * block, reach, splits * block):
        index = start + tl.arange(0, block)
        page = tl.load(pages + table + index // page_size, mask=index < reach, other=0).to(tl.int64)
        offsets = (
            head.to(tl.int64) * head_stride + (page * page_size + index % page_size)[:, None] * size + dims[None, :]
        )
        inside = (index < reach)[:, None] & (dims[None, :] < size)
        k, v = tl.load(keys + offsets, mask=inside, other=0.0), tl.load(values + offsets, mask=inside, other=0.0)
        seen = (index[None, :] >= begin[:, None]) & (index[None, :] < end[:, None])
        scores = tl.where(seen, tl.dot(q, tl.trans(k), input_precision="ieee") * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        result = result * decay[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        top, total = new_top, total * decay + tl.sum(weights, 1)

    place, own, total = place + split * tokens * heads, tl.arange(0, rows) < count, tl.maximum(total, 1e-30)
    tl.store(masses + place, top + tl.log(total), mask=own)
    result = (result / total[:, None]).to(output.dtype.element_ty)
    tl.store(output + place[:, None] * size + dims[None, :], result, mask=own[:, None] & (dims[None, :] < size))


def launch_options(size: int, itemsize: int) -> dict[str, Any]:
    """Wide heads take fewer keys at once and fewer stages, to fit in shared memory."""
    padded = max(16, triton.next_power_of_2(size))
    wide = padded * itemsize > 256
    return {"size": size, "padded": padded, "block": KEYS_AT_ONCE // (1 + wide), "num_stages": 1 if wide else 2}


class TritonBatch(PagedBatch):
    """The plan is tensors on the device, so a CUDA graph can replay a step with another plan written into them."""

    def __init__(self, pool: Tensor, plan: AttentionPlan[Tensor], rows: int) -> None:
        self.pool, self.plan, self.rows = pool, plan, rows
        self.new_slots = plan.slots

    @classmethod
    def of(cls, pool: Tensor, segments: list[Segment], group: int) -> "TritonBatch":
        rows = DECODE_ROWS if all(segment.end - segment.start == 1 for segment in segments) else PREFILL_ROWS
        plan = plan_attention(segments, pool.shape[4], group, rows)
        return cls(pool, AttentionPlan(*(torch.tensor(part, device=pool.device) for part in plan)), rows)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
        query, plan = query.transpose(0, 1).contiguous(), self.plan
        (tokens, heads, size), splits = query.shape, DECODE_SPLITS if self.rows == DECODE_ROWS else 1
        output = query.new_empty(splits, *query.shape, dtype=query.dtype if splits == 1 else torch.float32)
        masses = query.new_empty(splits, tokens, heads, 1, dtype=torch.float32)  # the log of each split's sum
        paged_attention_kernel[len(plan.jobs), len(keys), splits](
            *(query, keys, values, output, masses, plan.jobs, plan.pages, plan.indices, plan.visible),
            *(scale, window or 1 << 30, keys.stride(0), tokens),
            group=heads // len(keys),
            page_size=self.pool.shape[4],
            rows=self.rows,
            **launch_options(size, query.itemsize),
        )
        return output[0] if splits == 1 else (output * masses.softmax(0)).sum(0).to(query.dtype)
