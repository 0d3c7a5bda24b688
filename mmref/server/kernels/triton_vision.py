"""Packed vision attention as one Triton kernel: a program takes a block of one image's queries, for one head."""

import triton
import triton.language as tl
from torch import Tensor

BLOCK, STAGES = 64, 2


@triton.jit  # type: ignore[untyped-decorator]
def packed_attention_kernel(  # type: ignore[no-untyped-def]
    query, key, value, output, cu_seqlens, scale, size: tl.constexpr, padded: tl.constexpr, block: tl.constexpr
):
    first, image, head = tl.program_id(0) * block, tl.program_id(1), tl.program_id(2)
    start = tl.load(cu_seqlens + image).to(tl.int64)
    length = (tl.load(cu_seqlens + image + 1) - start).to(tl.int32)
    if first >= length:
        return
    stride, lanes, dims = tl.num_programs(2) * size, tl.arange(0, block), tl.arange(0, padded)
    offsets = (start + lanes[:, None]) * stride + head * size + dims[None, :]  # [block, padded]
    own = (first + lanes[:, None] < length) & (dims[None, :] < size)
    q = tl.load(query + offsets + first * stride, mask=own, other=0.0)

    # The softmax is kept as a running maximum and sum, so that no row of scores is ever stored.
    top = tl.full([block], float("-inf"), tl.float32)
    total = tl.zeros([block], tl.float32)
    result = tl.zeros([block, padded], tl.float32)
    for other in range(0, length, block):
        present = other + lanes < length
        inside = present[:, None] & (dims[None, :] < size)
        k = tl.load(key + offsets + other * stride, mask=inside, other=0.0)
        v = tl.load(value + offsets + other * stride, mask=inside, other=0.0)
        scores = tl.where(present[None, :], tl.dot(q, tl.trans(k), input_precision="ieee") * scale, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        result = result * decay[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        top, total = new_top, total * decay + tl.sum(weights, 1)
    tl.store(output + offsets + first * stride, (result / total[:, None]).to(q.dtype), mask=own)


def packed_attention_triton(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, max_seqlen: int, scale: float
) -> Tensor:
    _, heads, size = query.shape
    output = query.new_empty(query.shape)
    grid = (triton.cdiv(max_seqlen, BLOCK), len(cu_seqlens) - 1, heads)
    tensors = (query.contiguous(), key.contiguous(), value.contiguous(), output, cu_seqlens.to(query.device))
    packed_attention_kernel[grid](
        *tensors, scale, size, max(16, triton.next_power_of_2(size)), BLOCK, num_stages=STAGES
    )
    return output
