"""A matrix product for each expert."""

from typing import Any

import torch
from torch import Tensor

from ._bridge import needs_grad, output, refuse_out
from ._gate import gate_keywords
from ._matmul import matmul
from ._no_gradient import call_without_gradient
from ._quantize import Scale, as_scale

# PyTorch's grouped product takes fewer than 1024 groups.
_EXPERTS_PER_PRODUCT = 512


def _as_int32(counts: Tensor | None) -> Tensor | None:
    if counts is None or counts.dtype != torch.int64:
        return counts
    return counts.clamp(0, torch.iinfo(torch.int32).max).int()


def grouped_matmul(
    a: Tensor,
    b: Tensor,
    *,
    offsets: Tensor | None = None,
    counts: Tensor | None = None,
    bias: Tensor | None = None,
    a_scale: Scale | None = None,
    b_scale: Scale | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    act_and_mul: str | None = None,
    limit: float | None = None,
    expected_rows: int = 0,
) -> Tensor:
    """Each expert's rows of `a` times its matrix in `b`, `[E, K, N]`, with the bits of `matmul`.

    With `offsets`, `a` is `[M, K]`, sorted by expert, and expert `e`'s rows end at `offsets[e]`. With
    `counts`, `a` is `[E, M, K]`, and expert `e` has its first `counts[e]` rows. Both are int32 or int64, and
    only the device reads them. Rows of the result that belong to no expert are not written.

    `bias` is `[E, N]`. `act_and_mul` and `limit` apply that function to the product, as in `linear`.
    `expected_rows`, of all experts together, only helps to choose a tile where `a` is mostly padding.
    """
    if a.dim() < 2 or b.dim() != 3:
        raise ValueError(
            f"grouped_matmul: a is {list(a.shape)} and b is {list(b.shape)}; "
            "they must be [M, K] or [E, M, K], and [E, K, N]"
        )
    offsets, counts = _as_int32(offsets), _as_int32(counts)
    fp8 = a.element_size() == 1
    if not fp8 and needs_grad(a, b, bias):
        refuse_out("grouped_matmul", out)
        if act_and_mul or a_scale is not None or b_scale is not None:
            raise NotImplementedError(
                "grouped_matmul: an input requires a gradient; call kmint.act_and_mul on the result, "
                "and give no scales"
            )
        recorded: Tensor = _Grouped.apply(a, b, bias, offsets, counts, out_dtype, expected_rows)  # type: ignore[no-untyped-call]
        return recorded
    if fp8 and out is None:
        out_dtype = out_dtype or torch.bfloat16
    columns = b.shape[2] // 2 if act_and_mul else b.shape[2]
    (result,) = call_without_gradient(
        "grouped_matmul",
        "grouped_matmul",
        a=a,
        b=b,
        out=output("grouped_matmul", out, (*a.shape[:-1], columns), out_dtype, a),
        offsets=offsets,
        counts=counts,
        bias=bias,
        a_scale=as_scale(a_scale, a),
        b_scale=as_scale(b_scale, a),
        expected_rows=expected_rows,
        **gate_keywords("grouped_matmul", "act_and_mul", act_and_mul or None, limit),
    )
    return result


def aligned_copy(x: Tensor) -> Tensor:
    """A matrix with rows of whole, aligned 16 bytes. The columns that this adds hold anything."""
    columns = x.shape[1]
    copy = x.new_empty((len(x), columns + -columns % (16 // x.element_size())))
    copy[:, :columns] = x
    return copy


def weight_gradients(grad: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    """`grad.T @ rows` over each expert's rows, as `[E, N, K]`. `ends` is sorted and in range.

    Both matrices are laid out as `aligned_copy` gives them.
    """
    if 0 in (grad.numel(), rows.numel(), ends.numel()):
        return rows.new_zeros((len(ends), grad.shape[1], rows.shape[1]))
    parts = [torch._grouped_mm(grad.T, rows, ends[:_EXPERTS_PER_PRODUCT])]
    for first in range(_EXPERTS_PER_PRODUCT, len(ends), _EXPERTS_PER_PRODUCT):
        # Groups start at row 0, so one more group takes the earlier experts' rows.
        some = ends[first - 1 : first + _EXPERTS_PER_PRODUCT].clone()
        parts.append(torch._grouped_mm(grad.T, rows, some)[1:])
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def bias_gradients(grad: Tensor, ends: Tensor) -> Tensor:
    """The FP32 sum of each expert's rows of `grad`. Rows that belong to no expert must be finite."""
    owners = torch.searchsorted(ends, torch.arange(len(grad), device=grad.device), right=True)
    members = owners == torch.arange(len(ends), device=grad.device).unsqueeze(1)
    return matmul(members.to(grad.dtype), grad, out_dtype=torch.float32, open_shape=True)


class _Grouped(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        offsets: Tensor | None,
        counts: Tensor | None,
        dtype: torch.dtype | None,
        expected_rows: int,
    ) -> Tensor:
        ctx.save_for_backward(a, b, bias, offsets, counts)
        return grouped_matmul(
            a, b, offsets=offsets, counts=counts, bias=bias, out_dtype=dtype, expected_rows=expected_rows
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b, bias, offsets, counts = ctx.saved_tensors
        rows = torch.arange(a.shape[-2], device=a.device)
        ends = None if offsets is None else offsets.clamp(0, len(rows)).cummax(0).values
        # Rows that belong to no expert may hold anything, NaN too, and must add nothing.
        live = (rows < (counts.unsqueeze(1) if ends is None else ends[-1:])).unsqueeze(-1)
        grad = torch.where(live, grad, 0).to(a.dtype).contiguous()
        grad_a = grad_b = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_a = torch.where(live, grouped_matmul(grad, b.mT, offsets=offsets, counts=counts), 0)
        if ctx.needs_input_grad[1] and ends is None:
            grad_b = matmul(torch.where(live, a, 0).mT, grad, open_shape=True)
        if ctx.needs_input_grad[1] and ends is not None:
            whole = weight_gradients(aligned_copy(grad), aligned_copy(a), ends)
            grad_b = whole[:, : b.shape[2], : b.shape[1]].mT
        if ctx.needs_input_grad[2] and ends is None:
            grad_bias = grad.sum(1, dtype=torch.float32).to(bias.dtype)
        if ctx.needs_input_grad[2] and ends is not None:
            grad_bias = bias_gradients(grad, ends).to(bias.dtype)
        return grad_a, grad_b, grad_bias, None, None, None, None
