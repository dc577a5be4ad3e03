"""`softmax` and `log_softmax` along any dimension."""

import math

import torch
from torch import Tensor

from .._bridge import call
from .._rows import softmax_rows
from . import dispatch
from .results import FLOATS, returned
from .shapes import ShapeBudget
from .sums import row_sums

# The longest row that the kernels take.
MOST_COLUMNS = 1 << 24

# Rows up to this long may have any strides, and gain nothing from a kernel for their own length.
SHORT_ROW = 512


def _of_long_rows(op: str, rows: Tensor) -> Tensor:
    shifted = rows - rows.amax(-1, keepdim=True).float()
    weights = shifted.exp()
    total = row_sums(weights, torch.float32)
    return weights.div_(total) if op == "softmax" else shifted.sub_(total.log_())


def _along_a_dimension(op: str) -> dispatch.Kernel:
    widths = ShapeBudget(8)

    def kernel(x: Tensor, dim: int, half_to_float: bool, *, out: Tensor | None = None) -> Tensor:
        if x.dtype not in FLOATS:
            return dispatch.HAND_BACK
        dtype = torch.float32 if half_to_float else x.dtype
        is_last = x.dim() > 0 and dim in (-1, x.dim() - 1)
        rows = x if is_last else torch.atleast_1d(x).transpose(dim, -1)
        columns = rows.shape[-1]
        if rows.numel() == 0:
            result = rows.new_empty(rows.shape, dtype=dtype)
        elif columns <= SHORT_ROW and not is_last:
            result, shape = x.new_empty(x.shape, dtype=dtype), (math.prod(x.shape[:dim]), columns, -1)
            call(op, input=x.reshape(shape).mT, out=result.view(shape).mT, open_shape=True)
            return returned(result, out)
        elif columns <= MOST_COLUMNS:
            result = softmax_rows(op, rows, dtype, None, columns <= SHORT_ROW or widths.is_open(columns))
        else:
            result = _of_long_rows(op, rows.contiguous().view(-1, columns)).to(dtype).view(rows.shape)
        return returned(result if is_last else result.transpose(dim, -1).contiguous().view(x.shape), out)

    return kernel


OPS: dispatch.Ops = {
    op: dict.fromkeys((f"_{op}", f"_{op}.out"), _along_a_dimension(op)) for op in ("softmax", "log_softmax")
}
