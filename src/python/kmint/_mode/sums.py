"""Sums along the last dimension of `[rows, columns]` or `[batch, rows, columns]`, with any strides.

The kernels add in a balanced binary tree over the columns. A piece of a row whose start and length are
multiples of one power of two is a subtree, so long rows are cut into such pieces without changing a bit.
"""

import torch
from torch import Tensor

from .._bridge import call

# One thread block sums a row. Longer rows than this are cut up, so that the whole GPU shares them.
LONG_ROW = 1 << 18
PIECE = 1 << 15

# A kernel counts columns in 32 bits.
LONGEST_SCAN = 1 << 30


def row_sums(rows: Tensor, dtype: torch.dtype, *, squares: bool = False, divisor: float = 1) -> Tensor:
    """Each row's sum, or that of its squares, over `divisor`, as `[..., 1]` in FP32 or the rows' dtype."""
    *leading, columns = rows.shape
    if columns <= LONG_ROW:
        return call(
            "row_sum", input=rows, out=((*leading, 1), dtype, rows.device), squares=squares, divisor=divisor
        )[0]
    matrix, whole = rows.flatten(0, -2), columns // PIECE * PIECE
    sums = [row_sums(matrix[:, :whole].unflatten(1, (-1, PIECE)), torch.float32, squares=squares).squeeze(2)]
    if whole < columns:
        sums.append(row_sums(matrix[:, whole:], torch.float32, squares=squares))
    return row_sums(torch.cat(sums, 1), torch.float32, divisor=divisor).to(dtype).view(*leading, 1)


def running_sums(rows: Tensor, out: Tensor) -> None:
    """Writes the running sums of each row to `out`, which has the rows' dtype or FP32."""
    columns = rows.shape[-1]
    if columns <= LONGEST_SCAN:
        call("cumsum", input=rows, out=out)
        return
    half = 1 << (columns - 1).bit_length() - 1
    running_sums(rows[..., :half], out[..., :half])
    right = torch.empty_like(rows[..., half:], dtype=torch.float32)
    running_sums(rows[..., half:], right)
    out[..., half:] = right.add_(row_sums(rows[..., :half], torch.float32))
