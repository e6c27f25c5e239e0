# mypy: disable-error-code="no-untyped-def"
"""The GPU's kernel for cached_attention.py. It reads entries where they lie."""

import triton
import triton.language as tl
from torch import Tensor

# The smallest tile that a tensor core multiplies.
_TILE = 16


# These change from step to step, and must not set off the compiler.
@triton.jit(do_not_specialize=["count", "queries", "bias_stride", "bias_head_stride"])
def _attend(
    query, cache, entries, bias, result, scale, count, queries, query_stride, bias_stride,
    bias_head_stride, HEADS: tl.constexpr, WIDTH: tl.constexpr, LANES: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    group, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    rows, lanes = tl.program_id(2) * ROWS + tl.arange(0, ROWS), tl.arange(0, LANES)
    in_head, is_lane = head * WIDTH + lanes[None, :], lanes[None, :] < WIDTH
    is_real, rows = (rows[:, None] < queries) & is_lane, (group * queries + rows)[:, None]
    asked = tl.load(query + rows * query_stride + in_head, is_real, 0.0)
    top, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    mixed = tl.zeros([ROWS, LANES], tl.float32)
    for first in range(0, count, KEYS):
        places = first + tl.arange(0, KEYS)
        numbers = tl.load(entries + group * count + places, places < count, 0)
        at, is_seen = cache + numbers[:, None] * (2 * HEADS * WIDTH) + in_head, numbers != 0
        keys = tl.load(at, is_seen[:, None] & is_lane, 0.0).to(asked.dtype)
        values = tl.load(at + HEADS * WIDTH, is_seen[:, None] & is_lane, 0.0).to(asked.dtype)
        scores = tl.dot(asked, tl.trans(keys), input_precision="ieee") * scale
        if bias is not None:
            own = bias + group * bias_stride + head * bias_head_stride + places
            scores += tl.load(own, is_seen, 0.0)[None, :]
        scores = tl.where(is_seen[None, :], scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, fading = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        more = tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        top, total = higher, total * fading + tl.sum(weights, 1)
        mixed = mixed * fading[:, None] + more
    mixed = (mixed / total[:, None]).to(asked.dtype)
    tl.store(result + rows * (HEADS * WIDTH) + in_head, mixed, is_real)


def triton_attend(
    query: Tensor, cache: Tensor, entries: Tensor, scale: float, bias: Tensor | None
) -> Tensor:
    (rows, heads, width), (groups, count) = query.shape, entries.shape
    query = query if query.stride()[1:] == (width, 1) else query.contiguous()
    result, queries = query.new_empty(query.shape), rows // groups
    if bias is not None:
        bias = bias.float().contiguous().expand(groups, heads, count)
    lanes = max(triton.next_power_of_2(width), _TILE)
    _attend[groups, heads, triton.cdiv(queries, _TILE)](
        *(query, cache, entries.contiguous(), bias, result, scale, count, queries, query.stride(0)),
        *((0, 0) if bias is None else bias.stride()[:2]),
        *(heads, width, lanes, _TILE, min(max(4096 // lanes, _TILE), 64)),
    )
    return result
