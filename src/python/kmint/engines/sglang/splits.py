"""A Triton kernel that deals a batch's splits of keys out to its blocks, and calls SGLang's kernel on each.

SGLang's kernel takes its request from `program_id(0)`, and its split from `program_id(2)`, which is 0 here.
So each split is shown to it as a whole request of one split, through pointers that are moved to make up for
the block's index. It then does the same arithmetic on the same keys, and writes to the same place.
"""

# Triton has no type information, and reads annotations as part of a kernel.
# mypy: allow-untyped-decorators, allow-untyped-defs, allow-incomplete-defs, disable-error-code=import-untyped

import functools
from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

# Two waves of blocks for heads of 128, of which an SM holds 5, and five for MLA's. With one wave, SMs that
# finish early stay idle; with many, the blocks that find no split begin to cost time.
_BLOCKS_PER_SM = 10

# SGLang's constants from `kv_group_num` on, in its order.
_CONSTANTS = (
    "kv_group_num",
    "q_head_num",
    "BLOCK_DMODEL",
    "BLOCK_DPE",
    "BLOCK_DV",
    "BLOCK_N",
    "BLOCK_H",
    "MIN_BLOCK_KV",
    "logit_cap",
    "xai_temperature_len",
    "Lk",
    "Lv",
    "HAS_MLA",
)


@triton.jit
def _cut(starts, split_counts, request, present, granule: tl.constexpr):
    """Where a request's keys start, how many they are, and how many a split has, by SGLang's formula."""
    start = tl.load(starts + request, mask=present, other=0)
    length = tl.load(starts + request + 1, mask=present, other=0) - start
    splits = tl.maximum(tl.load(split_counts + request, mask=present, other=1), 1)
    return start, length, tl.maximum(tl.cdiv(tl.cdiv(length, splits), granule), 1) * granule


@triton.jit(do_not_specialize=["batch"])
def kmint_dealt_attention(
    query,
    keys,
    values,
    scale,
    starts,
    slots,
    parts,
    log_sums,
    split_counts,
    strides,
    constants,
    bounds,  # scratch: the start and end of each block's present split
    batch,
    attend: tl.constexpr,
    most_requests: tl.constexpr,
    granule: tl.constexpr,
    value_width: tl.constexpr,
    page_size: tl.constexpr,
    v_tokens_last: tl.constexpr,
    dependent_launch: tl.constexpr,
):
    if dependent_launch:
        tl.extra.cuda.gdc_wait()
    block, blocks = tl.program_id(0), tl.num_programs(0)
    query_stride, request_stride, split_stride = strides[0], strides[10], strides[12]
    own_bounds = bounds + 2 * (tl.program_id(1) * blocks + block)

    # The batch's splits are numbered request by request, without the empty ones that a sliding window leaves.
    requests = tl.arange(0, most_requests)
    _, lengths, steps = _cut(starts, split_counts, requests, requests < batch, granule)
    ends = tl.cumsum(tl.cdiv(lengths, steps), 0)
    for number in range(block, tl.max(ends), blocks):
        request = tl.sum((ends <= number).to(tl.int32))
        split = number - tl.max(tl.where(ends <= number, ends, 0))
        start, length, step = _cut(starts, split_counts, request, request < batch, granule)
        tl.store(own_bounds, start + split * step)
        tl.store(own_bounds + 1, start + tl.minimum((split + 1) * step, length))
        tl.debug_barrier()
        moved = (request - block).to(tl.int64)
        place = moved * request_stride + split * split_stride
        attend(
            query + moved * query_stride,
            keys,
            values,
            scale,
            own_bounds - block,
            slots,
            parts + place,
            log_sums + place // value_width,
            split_counts,
            *strides,
            *constants,
            PAGE_SIZE=page_size,
            forced_kv_splits=1,
            USE_FORCED=True,
            V_TOKENS_LAST=v_tokens_last,
        )
        tl.debug_barrier()  # every warp has read the bounds
    if dependent_launch:
        tl.extra.cuda.gdc_launch_dependents()


@dataclass
class Dealer:
    """Is launched as SGLang's `kernel` would be."""

    kernel: Any
    sms: int

    def __getitem__(self, grid: Any) -> Any:
        return functools.partial(self._launch, grid)

    def _launch(self, grid: tuple[int, int, int], *arguments: Any, **options: Any) -> None:
        batch, head_tiles, blocks_per_request = grid
        blocks = min(batch * blocks_per_request, triton.cdiv(_BLOCKS_PER_SM * self.sms, head_tiles))
        operands, strides = arguments[:9], arguments[9:]
        starts: Tensor = operands[4]
        most_requests = 32
        while most_requests < batch:  # each value is a kernel to compile
            most_requests *= 4
        kmint_dealt_attention[blocks, head_tiles](
            *operands,
            strides,
            tuple(tl.constexpr(options[name]) for name in _CONSTANTS),
            starts.new_empty(head_tiles, blocks, 2),
            batch,
            attend=self.kernel,
            most_requests=most_requests,
            granule=options["MIN_BLOCK_KV"],
            value_width=options["Lv"],
            page_size=options["PAGE_SIZE"],
            v_tokens_last=options["V_TOKENS_LAST"],
            dependent_launch=options["USE_PDL"],
            launch_pdl=options["USE_PDL"],
            num_warps=options["num_warps"],
            num_stages=options["num_stages"],
        )
