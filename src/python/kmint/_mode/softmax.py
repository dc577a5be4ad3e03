"""`softmax` and `log_softmax` along any dimension."""

import math

import torch
from torch import Tensor

from .._bridge import call
from .._rows import softmax_rows
from . import dispatch
from .replay import Replayed
from .results import FLOATS, returned
from .shapes import ShapeBudget
from .sums import row_sums

# The longest row that the kernels take.
MOST_COLUMNS = 1 << 24

# Rows up to this long may have any strides, and gain nothing from a kernel for their own length.
SHORT_ROW = 512


def _of_long_rows(op: str, rows: Tensor, out: Tensor) -> None:
    """It works in parts, which bounds the memory for FP32 terms. Each is a subtree of the row's sum."""
    largest = rows.amax(-1, keepdim=True).float()
    parts = rows.split(MOST_COLUMNS // 4, -1)
    sums = [row_sums((part - largest).exp_(), torch.float32) for part in parts]
    total = row_sums(torch.cat(sums, -1), torch.float32)
    for part, target in zip(parts, out.split(MOST_COLUMNS // 4, -1), strict=True):
        if op == "softmax":
            torch.div((part - largest).exp_(), total, out=target)
        else:
            torch.sub(part - largest, total.log(), out=target)


def _along_a_dimension(op: str) -> dispatch.Kernel:
    widths = ShapeBudget(8)

    def kernel(x: Tensor, dim: int, half_to_float: bool, *, out: Tensor | None = None) -> Tensor:
        if x.dtype not in FLOATS:
            return dispatch.HAND_BACK
        dtype = torch.float32 if half_to_float else x.dtype
        columns = torch.atleast_1d(x).shape[dim]
        if x.numel() == 0:
            return returned(x.new_empty(x.shape, dtype=dtype), out)
        if x.dim() > 0 and dim in (-1, x.dim() - 1) and columns <= MOST_COLUMNS:
            return returned(
                softmax_rows(op, x, dtype, None, columns <= SHORT_ROW or widths.is_open(columns)), out
            )
        result, shape = x.new_empty(x.shape, dtype=dtype), (math.prod(x.shape[:dim]), columns, -1)
        rows, target = x.reshape(shape).mT, result.view(shape).mT
        if columns <= SHORT_ROW:
            call(op, input=rows, out=target, open_shape=True)
        elif columns <= MOST_COLUMNS:
            # The kernel needs contiguous rows. Their copy borrows the result's memory, if the dtypes agree.
            packed = (rows.shape, x.dtype, x.device) if half_to_float else result.view(rows.shape)
            (rows,) = call("copy", input=rows, out=packed)
            rows = softmax_rows(op, rows, dtype, None, widths.is_open(columns))
            call("copy", input=rows, out=target)
        else:
            _of_long_rows(op, rows, target)
        return returned(result, out)

    return kernel


OPS: dispatch.Ops = {
    op: dict.fromkeys((f"_{op}", f"_{op}.out"), Replayed(_along_a_dimension(op)))
    for op in ("softmax", "log_softmax")
}
