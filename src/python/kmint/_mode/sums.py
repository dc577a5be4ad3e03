"""Sums along the last dimension of `[rows, columns]` or `[batch, rows, columns]`, with any strides.

The kernels add in a balanced binary tree over the columns. A slice of a row whose start and length are
multiples of one power of two is a subtree, so long rows are cut into such slices without changing a bit.
"""

from typing import Any

import torch
from torch import Tensor

from .._bridge import call

# Rows are sliced once a thread block would have to read this many elements, and each block then reads at
# least LEAST_PER_BLOCK. A launch is given about BLOCKS blocks, so that its last wave is a small part of it.
MOST_PER_BLOCK = 1 << 16
LEAST_PER_BLOCK = 1 << 13
BLOCKS = 2048
RUNNING_BLOCKS = 512  # for running sums, whose every block first adds up the earlier slices

# A block takes this many rows that are adjacent in memory.
_COALESCED_ROWS = 32

# A kernel counts columns in 32 bits.
LONGEST_ROW = 1 << 30


def _slice_columns(rows: Tensor, blocks: int) -> int:
    """The length of the slices that give the whole GPU work, or 0 if whole rows do."""
    shape = rows.shape
    columns = shape[-1]
    if columns * _COALESCED_ROWS < MOST_PER_BLOCK:
        return 0
    strides = rows.stride()
    rows_per_block = min(shape[-2], _COALESCED_ROWS) if 0 < strides[-2] < strides[-1] else 1
    per_block = columns * rows_per_block
    if per_block < MOST_PER_BLOCK or rows.numel() > per_block * blocks // 2:
        return 0
    return 1 << (max(rows.numel() // blocks, LEAST_PER_BLOCK) // rows_per_block - 1).bit_length()


def _slice_sums(rows: Tensor, width: int, terms: dict[str, Any]) -> Tensor:
    shape = *rows.shape[:-1], -(-rows.shape[-1] // width)
    return call("row_sum", input=rows, out=(shape, torch.float32, rows.device), slice_columns=width, **terms)[
        0
    ]


def row_sums(
    rows: Tensor, dtype: torch.dtype, *, divisor: float = 1, root: bool = False, **terms: Any
) -> Tensor:
    """Each row's sum over `divisor`, or the square root of that, as `[..., 1]` in FP32 or the rows' dtype.

    `terms` are the members of `kmint_sum_args` that change each element: `origin`, `center`, `about_mean`,
    `factor`, `squares` and `magnitudes`.
    """
    *leading, columns = rows.shape
    width = _slice_columns(rows, BLOCKS)
    if (width or columns > LONGEST_ROW) and terms.pop("about_mean", False):  # that needs whole rows
        terms["center"] = row_sums(rows, torch.float32, origin=terms.get("origin"), divisor=columns)
    if columns > LONGEST_ROW:
        factor = terms.pop("factor", None)
        parts = [slice(start, start + LONGEST_ROW) for start in range(0, columns, LONGEST_ROW)]
        sums = [
            row_sums(
                rows[..., part], torch.float32, factor=None if factor is None else factor[..., part], **terms
            )
            for part in parts
        ]
        return row_sums(torch.cat(sums, -1), dtype, divisor=divisor, root=root)
    if width:
        return row_sums(_slice_sums(rows, width, terms), dtype, divisor=divisor, root=root)
    out = (*leading, 1), dtype, rows.device
    return call("row_sum", input=rows, out=out, divisor=divisor, root=root, **terms)[0]


def running_sums(rows: Tensor, out: Tensor) -> None:
    """Writes the running sums of each row to `out`, which has the rows' dtype or FP32."""
    columns = rows.shape[-1]
    if columns <= LONGEST_ROW:
        width = _slice_columns(rows, RUNNING_BLOCKS)
        sums = _slice_sums(rows, width, {}) if width else None
        call("cumsum", input=rows, out=out, slice_columns=width, slice_sums=sums)
        return
    half = 1 << (columns - 1).bit_length() - 1
    running_sums(rows[..., :half], out[..., :half])
    right = torch.empty_like(rows[..., half:], dtype=torch.float32)
    running_sums(rows[..., half:], right)
    out[..., half:] = right.add_(row_sums(rows[..., :half], torch.float32))
