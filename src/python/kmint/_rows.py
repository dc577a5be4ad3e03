"""Selection and reductions along the last dimension of any view.

The order is that of a stable descending sort: NaN first, and equal values by lowest index.
"""

from typing import Any

import torch
from torch import Tensor

from ._bridge import as_rows, needs_grad, ops_for, output, refuse_out, settled, staged
from ._native import LOG_PROBABILITIES, OPEN_SHAPE


def _rows(op: str, x: Tensor) -> Tensor:
    """`x` as the kernels read it: evenly spaced rows of adjacent columns."""
    if x.dim() == 0:
        raise ValueError(f"{op}: the input is []; it needs a dimension")
    if x.is_contiguous():
        return x
    return as_rows(x) if x.stride(-1) == 1 else x.contiguous()


def argmax(logits: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The int64 index of each row's best column, as `torch.argmax(logits, -1)` gives it."""
    launch, x = ops_for(logits, out).argmax, _rows("argmax", logits)
    out = output("argmax", out, tuple(logits.shape)[:-1], torch.int64, x)
    target = out if out.dim() <= 1 or out.is_contiguous() else out.new_empty(out.shape)
    launch(x, None, None, target, 0)
    return settled(out, target)


def _select(
    op: str,
    logits: Tensor,
    k: int,
    temperature: Tensor | None,
    dtype: torch.dtype,
    out: tuple[Tensor, Tensor] | None,
    flags: int,
) -> tuple[Tensor, Tensor]:
    shape = tuple(logits.shape)
    values, indices = out or (None, None)
    launch, x = getattr(ops_for(logits, temperature, values, indices), op), _rows(op, logits)
    if not 1 <= k <= shape[-1]:  # before it sizes the outputs
        raise ValueError(f"{op}: k is {k}; it must be from 1 to the number of columns, {shape[-1]}")
    shape = (*shape[:-1], k)
    values = output(op, values, shape, dtype, x)
    indices = output(op, indices, shape, torch.int64, x)
    if out is None:
        launch(x, temperature, values, indices, flags)
        return values, indices
    values_target, indices_target = staged(values), staged(indices)
    launch(x, temperature, values_target, indices_target, flags)
    return settled(values, values_target), settled(indices, indices_target)


def topk(values: Tensor, k: int, *, out: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
    """Each row's `k` best values and their int64 indices, best first. `k` is at most 256."""
    return _select("topk", values, k, None, values.dtype, out, 0)


def softmax_topk(
    logits: Tensor,
    k: int,
    *,
    temperature: Tensor | float | None = None,
    log: bool = False,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Each row's `k` best FP32 probabilities, under a softmax of the whole row, and their int64 indices.

    `temperature` is a number, or an FP32 tensor with one per row, `[...]` or `[..., 1]`. A row whose value is
    not positive gets NaN. With `log`, the logarithms of the probabilities are returned.
    """
    if isinstance(temperature, int | float):
        temperature = logits.new_full(logits.shape[:-1], temperature, dtype=torch.float32)
    elif temperature is not None:
        rows = logits.shape[:-1]
        if temperature.shape not in (rows, (*rows, 1)):
            raise ValueError(
                f"softmax_topk: temperature is {list(temperature.shape)} but logits is {list(logits.shape)}; "
                "there must be one per row"
            )
        if len(rows) > 1:
            temperature = temperature.contiguous()
    return _select(
        "softmax_topk", logits, k, temperature, torch.float32, out, LOG_PROBABILITIES if log else 0
    )


def log_softmax(
    logits: Tensor,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    open_shape: bool = False,
) -> Tensor:
    """`torch.log_softmax(logits, -1)`, computed in FP32 and rounded once.

    The result has the input's dtype unless `out_dtype` or `out` is FP32. Set `open_shape` where the number of
    columns follows the data.
    """
    flags = OPEN_SHAPE if open_shape else 0
    if not needs_grad(logits):
        return log_softmax_rows(logits, out_dtype, out, flags)
    refuse_out("log_softmax", out)
    result: Tensor = _LogSoftmax.apply(logits, out_dtype, flags)  # type: ignore[no-untyped-call]
    return result


def log_softmax_rows(logits: Tensor, dtype: torch.dtype | None, out: Tensor | None, flags: int) -> Tensor:
    """`log_softmax` below autograd."""
    launch, x = ops_for(logits, out).log_softmax, _rows("log_softmax", logits)
    out = output("log_softmax", out, logits.shape, dtype, x)
    target = staged(out)
    launch(x, target, flags)
    return settled(out, target)


def mean_rows(x: Tensor, dtype: torch.dtype, flags: int) -> Tensor:
    """The mean of each row, below autograd."""
    out = output("row_mean", None, x.shape[:-1], dtype, x)
    ops_for(x).row_mean(_rows("row_mean", x), out, flags)
    return out


class _LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, dtype: torch.dtype | None, flags: int) -> Tensor:
        result = log_softmax_rows(logits, dtype, None, flags)
        ctx.save_for_backward(result)
        ctx.dtype = logits.dtype
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (result,) = ctx.saved_tensors
        return torch._log_softmax_backward_data(grad, result, -1, result.dtype).to(ctx.dtype), None, None
