"""Attention over pages that are laid out as `tile` reads them.

A head's page of keys is [words of the head size, 16 tokens], and of values [words of tokens, head size].
"""

from typing import Any

import numpy as np

from mmref.server.kernels.cpu.jit import kernel
from mmref.server.kernels.cpu.simd import (
    LANES,
    address,
    exp2,
    first_lanes,
    largest,
    load,
    maximum,
    per_word,
    scratch,
    splat,
    store,
    total,
)
from mmref.server.kernels.cpu.tile import COLUMNS, ROWS, VECTORS, one_run, tile

PAGE = LANES
MAX_HEAD_SIZE = 256
BLOCK = 512  # keys at a time, so that their scores stay in the first-level cache
SCORES, SUMS, STATE = ROWS * BLOCK, ROWS * MAX_HEAD_SIZE, 2 * ROWS


@kernel
def write_token(keys: Any, values: Any, slot: int, key: Any, value: Any, size: int, newest: bool) -> None:
    """Put one head's key and value for one token into that head's pages."""
    pair, token = per_word(key), slot % PAGE
    keys, values = keys + (slot - token) * size, values + (slot - token) * size
    if newest:  # clear the rest of the page: a NaN left there would survive its attention weight of zero
        for index in range((token // pair + 1) * pair * size, PAGE * size, LANES):
            store(values + index, splat(0.0))
        if (token + 1) % pair:
            for index in range(size):
                values[token * size + index * pair + 1] = 0
    keys, values = keys + token * pair, values + (token // pair * pair * size + token % pair)
    for word in range(size // pair):
        for half in range(pair):
            keys[word * PAGE * pair + half] = key[word * pair + half]
    for index in range(size):
        values[index * pair] = value[index]


@kernel
def _softmax(
    scores: Any, weights: Any, count: int, padded: int, scale: float, state: Any, sums: Any, size: int
) -> None:
    """One row's weights for a block of keys. Updates `state`, the running maximum and sum, and rescales `sums`."""
    for index in range(max(count, 0) // LANES * LANES, padded, LANES):
        store(scores + index, first_lanes(load(scores + index), count - index))
    tops = splat(state[0])
    for index in range(0, padded, LANES):
        tops = maximum(tops, load(scores + index))
    top, mass = largest(tops), splat(0.0)
    shift, scales = splat(top * scale), splat(scale)
    for index in range(0, padded, LANES):
        weight = exp2(load(scores + index) * scales - shift, weights)
        store(weights + index, weight)
        mass += weight
    decay = exp2(splat(state[0] - top) * scales, sums)
    for index in range(0, size, LANES):
        store(sums + index, load(sums + index) * decay)
    state[0], state[1] = top, state[1] * largest(decay) + total(mass)


@kernel
def attend(job: int, shape: Any, batch: Any, queries: Any, pool: Any, output: Any, floats: Any) -> None:
    """Up to 6 query rows of one sequence and KV head. A token has a row for each head that shares that KV head."""
    head, own = job // len(batch.jobs), job % len(batch.jobs)
    first, rows, pages = batch.jobs[own, 0], batch.jobs[own, 1], address(batch.pages) + batch.jobs[own, 2]
    size, group, pair = shape.head_size, shape.heads // shape.kv_heads, per_word(queries)
    queries = queries + (head * len(batch.slots) * group + first) * size
    keys, values = (pool[0] + head * pool[1], pool[0] + (shape.kv_heads + head) * pool[1])
    scores, weights = scratch(floats, SCORES), scratch(queries, SCORES)
    sums, state = scratch(floats, SUMS), scratch(floats, STATE)
    for row in range(rows):
        state[2 * row], state[2 * row + 1] = -np.inf, 0
        for index in range(0, size, LANES):
            store(sums + (row * MAX_HEAD_SIZE + index), splat(0.0))

    reach = batch.visible[(first + rows - 1) // group]
    for start in range(0, reach, BLOCK):
        block, count = pages + start // PAGE, (min(reach - start, BLOCK) + PAGE - 1) // PAGE
        for page in range(0, count, VECTORS):
            right = (keys, _four(block, page, count - 1, PAGE * size), PAGE * pair)
            tile(rows, (scores + page * PAGE, BLOCK, False), (queries, size), right, one_run(size // pair))
        for row in range(rows):
            visible, at = batch.visible[(first + row) // group] - start, row * BLOCK
            _softmax(
                scores + at,
                weights + at,
                visible,
                count * PAGE,
                shape.scale,
                state + 2 * row,
                sums + row * MAX_HEAD_SIZE,
                size,
            )
        for column in range(0, size, COLUMNS):
            last, step = (size - column - LANES) * pair, LANES * pair  # a narrow head repeats its last vector
            right = (
                values + column * pair,
                (0, min(step, last), min(2 * step, last), min(3 * step, last)),
                size * pair,
            )
            tile(
                rows,
                (sums + column, MAX_HEAD_SIZE, True),
                (weights, BLOCK),
                right,
                (block, PAGE * size, count, PAGE // pair),
            )

    for row in range(rows):
        token, member = divmod(first + row, group)
        destination = output + (token * shape.heads + head * group + member) * size
        for index in range(0, size, LANES):
            store(destination + index, load(sums + (row * MAX_HEAD_SIZE + index)) * (1 / state[2 * row + 1]))


@kernel
def _four(pages: Any, first: int, last: int, stride: int) -> tuple[int, int, int, int]:
    """The offsets of four pages, repeating the last if there are fewer."""
    a, b, c, d = pages[first], pages[min(first + 1, last)], pages[min(first + 2, last)], pages[min(first + 3, last)]
    return a * stride, b * stride, c * stride, d * stride
