"""Selection and reductions along the last dimension of any view.

The order is that of a stable descending sort: NaN first, and equal values by lowest index.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._bridge import as_rows, call, copy_back, needs_grad, output, refuse_out, row_buffer
from ._no_gradient import call_without_gradient

# One value for all rows, or one for each. NumPy's numbers and arrays will do too.
Setting = Tensor | float | Sequence[float]


def as_kernel_rows(op: str, x: Tensor) -> Tensor:
    """`x` as the kernels read it: evenly spaced rows of adjacent columns."""
    if x.dim() == 0:
        raise ValueError(f"{op}: the input is []; it needs a dimension")
    if x.is_contiguous():
        return x
    return as_rows(x) if x.stride(-1) == 1 else x.contiguous()


def index_type(dtype: torch.dtype | None, out: Tensor | None) -> torch.dtype:
    """The dtype of an output of indices: the one asked for, or int32 if `out` has it, or int64."""
    return dtype or (torch.int32 if out is not None and out.dtype == torch.int32 else torch.int64)


def per_row(op: str, name: str, value: Setting | None, dtype: torch.dtype, logits: Tensor) -> Tensor | None:
    """A setting as the kernels read it: on the device, one for each row. A tensor keeps its own dtype."""
    if value is None:
        return None
    rows = logits.shape[:-1]
    if isinstance(value, (int, float)):
        return logits.new_full(rows, value, dtype=dtype)
    if not isinstance(value, Tensor):
        value = torch.tensor(value, dtype=dtype, device=logits.device)
    if value.shape in (rows, (*rows, 1)):
        return value.to(logits.device).contiguous() if len(rows) > 1 or value.is_cpu else value
    if value.numel() != 1:
        raise ValueError(
            f"{op}: {name} is {list(value.shape)} but logits is {list(logits.shape)}; "
            "there must be one per row, or one for all"
        )
    return value.to(logits.device).reshape(()).expand(rows).contiguous()


def argmax(logits: Tensor, *, index_dtype: torch.dtype | None = None, out: Tensor | None = None) -> Tensor:
    """The index of each row's best column, as `torch.argmax(logits, -1)` gives it.

    Indices are int64 unless `index_dtype` or `out` is int32.
    """
    x = as_kernel_rows("argmax", logits)
    result = output("argmax", out, tuple(logits.shape)[:-1], index_type(index_dtype, out), x)
    return copy_back(result, call("argmax", input=x, indices=row_buffer(result, 1))[0])


def _select(
    op: str,
    logits: Tensor,
    k: int,
    dtype: torch.dtype,
    index_dtype: torch.dtype | None,
    out: tuple[Tensor, Tensor] | None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    shape, x = tuple(logits.shape), as_kernel_rows(op, logits)
    if not 1 <= k <= shape[-1]:  # before it sizes the outputs
        raise ValueError(f"{op}: k is {k}; it must be from 1 to the number of columns, {shape[-1]}")
    shape = (*shape[:-1], k)
    given_values, given_indices = out or (None, None)
    values = output(op, given_values, shape, dtype, x)
    indices = output(op, given_indices, shape, index_type(index_dtype, given_indices), x)
    written = call_without_gradient(
        op, op, input=x, values=row_buffer(values), indices=row_buffer(indices), **options
    )
    return copy_back(values, written[0]), copy_back(indices, written[1])


def topk(
    values: Tensor,
    k: int,
    *,
    index_dtype: torch.dtype | None = None,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Each row's `k` best values and their indices, best first. `k` is at most 2048.

    Indices are int64 unless `index_dtype` or `out` is int32.
    """
    return _select("topk", values, k, values.dtype, index_dtype, out)


def softmax_topk(
    logits: Tensor,
    k: int,
    *,
    temperature: Setting | None = None,
    log: bool = False,
    index_dtype: torch.dtype | None = None,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Each row's `k` best FP32 probabilities, under a softmax of the whole row, and their indices.

    `temperature` is a number, or a list or FP32 tensor with one per row, `[...]` or `[..., 1]`. Zero or
    below is greedy: the best column has probability 1. With `log`, the logarithms of the probabilities are
    returned. Indices are int64 unless `index_dtype` or `out` is int32.
    """
    op = "softmax_topk"
    temperatures = per_row(op, "temperature", temperature, torch.float32, logits)
    return _select(
        op, logits, k, torch.float32, index_dtype, out, temperature=temperatures, log_probabilities=log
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
        return softmax_rows("log_softmax", logits, out_dtype, out, open_shape)
    refuse_out("log_softmax", out)
    result: Tensor = _LogSoftmax.apply(logits, out_dtype, open_shape)  # type: ignore[no-untyped-call]
    return result


def softmax_rows(
    op: str, logits: Tensor, dtype: torch.dtype | None, out: Tensor | None, open_shape: bool
) -> Tensor:
    """The op `softmax` or `log_softmax`, below autograd. Its values have the bits of `softmax_topk`'s."""
    x = as_kernel_rows(op, logits)
    result = output(op, out, logits.shape, dtype, x)
    return copy_back(result, call(op, input=x, out=row_buffer(result), open_shape=open_shape, fold=True)[0])


class _LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, dtype: torch.dtype | None, open_shape: bool) -> Tensor:
        result = softmax_rows("log_softmax", logits, dtype, None, open_shape)
        ctx.save_for_backward(result)
        ctx.dtype = logits.dtype
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (result,) = ctx.saved_tensors
        return torch._log_softmax_backward_data(grad, result, -1, result.dtype).to(ctx.dtype), None, None
