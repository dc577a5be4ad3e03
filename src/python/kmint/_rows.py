"""Selection and reductions along the last dimension of any view.

The order is that of a stable descending sort: NaN first, and equal values by lowest index.
"""

from typing import Any

import torch
from torch import Tensor

from ._bridge import as_rows, call, needs_grad, output, refuse_out, settled, staged


def _rows(op: str, x: Tensor) -> Tensor:
    """`x` as the kernels read it: evenly spaced rows of adjacent columns."""
    if x.dim() == 0:
        raise ValueError(f"{op}: the input is []; it needs a dimension")
    if x.is_contiguous():
        return x
    return as_rows(x) if x.stride(-1) == 1 else x.contiguous()


def argmax(logits: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The int64 index of each row's best column, as `torch.argmax(logits, -1)` gives it."""
    x = _rows("argmax", logits)
    shape = tuple(logits.shape)[:-1]
    result = output("argmax", out, shape, torch.int64, x)
    direct = out is None or out.dim() <= 1 or out.is_contiguous()
    target = result if direct else output("argmax", None, shape, torch.int64, x)
    return settled(result, call("argmax", input=x, indices=target)[0])


def _select(
    op: str, logits: Tensor, k: int, dtype: torch.dtype, out: tuple[Tensor, Tensor] | None, **options: Any
) -> tuple[Tensor, Tensor]:
    shape, x = tuple(logits.shape), _rows(op, logits)
    if not 1 <= k <= shape[-1]:  # before it sizes the outputs
        raise ValueError(f"{op}: k is {k}; it must be from 1 to the number of columns, {shape[-1]}")
    shape = (*shape[:-1], k)
    given_values, given_indices = out or (None, None)
    values = output(op, given_values, shape, dtype, x)
    indices = output(op, given_indices, shape, torch.int64, x)
    written = call(op, input=x, values=staged(values), indices=staged(indices), **options)
    return settled(values, written[0]), settled(indices, written[1])


def topk(values: Tensor, k: int, *, out: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
    """Each row's `k` best values and their int64 indices, best first. `k` is at most 256."""
    return _select("topk", values, k, values.dtype, out)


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
    if isinstance(temperature, (int, float)):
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
        "softmax_topk", logits, k, torch.float32, out, temperature=temperature, log_probabilities=log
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
    if not needs_grad(logits):
        return log_softmax_rows(logits, out_dtype, out, open_shape)
    refuse_out("log_softmax", out)
    result: Tensor = _LogSoftmax.apply(logits, out_dtype, open_shape)  # type: ignore[no-untyped-call]
    return result


def log_softmax_rows(
    logits: Tensor, dtype: torch.dtype | None, out: Tensor | None, open_shape: bool
) -> Tensor:
    """`log_softmax` below autograd."""
    x = _rows("log_softmax", logits)
    result = output("log_softmax", out, logits.shape, dtype, x)
    return settled(result, call("log_softmax", input=x, out=staged(result), open_shape=open_shape)[0])


def mean_rows(x: Tensor, dtype: torch.dtype, open_shape: bool) -> Tensor:
    """The mean of each row, below autograd."""
    out = output("row_mean", None, x.shape[:-1], dtype, x)
    return call("row_mean", input=_rows("row_mean", x), out=out, open_shape=open_shape)[0]


class _LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, dtype: torch.dtype | None, open_shape: bool) -> Tensor:
        result = log_softmax_rows(logits, dtype, None, open_shape)
        ctx.save_for_backward(result)
        ctx.dtype = logits.dtype
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (result,) = ctx.saved_tensors
        return torch._log_softmax_backward_data(grad, result, -1, result.dtype).to(ctx.dtype), None, None
