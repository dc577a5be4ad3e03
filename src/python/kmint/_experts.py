"""Mixtures of experts: a product per expert, and the whole layer."""

from typing import Any

import torch
from torch import Tensor

from ._bridge import as_rows, call, choice, needs_grad, output, refuse_out, settled, staged
from ._gate import ACTIVATIONS
from ._matmul import matmul
from ._quantize import widened


def _scale(scale: Tensor | None) -> Tensor | None:
    return None if scale is None else widened(scale)


def grouped_matmul(
    a: Tensor,
    b: Tensor,
    *,
    offsets: Tensor | None = None,
    counts: Tensor | None = None,
    bias: Tensor | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    act_and_mul: str | None = None,
    expected_rows: int = 0,
) -> Tensor:
    """Each expert's rows of `a` times its matrix in `b`, `[E, K, N]`, with the bits of `matmul`.

    With `offsets`, `a` is `[M, K]`, sorted by expert, and expert `e`'s rows end at `offsets[e]`. With
    `counts`, `a` is `[E, M, K]`, and expert `e` has its first `counts[e]` rows. Both are int32, and only the
    device reads them. Rows of the result that belong to no expert are not written.

    `bias` is `[E, N]`. `act_and_mul` gives `activation(gate) * up` of the product's two halves.
    `expected_rows`, of all experts together, only helps to choose a tile where `a` is mostly padding.
    """
    if a.dim() < 2 or b.dim() != 3:
        raise ValueError(
            f"grouped_matmul: a is {list(a.shape)} and b is {list(b.shape)}; "
            "they must be [M, K] or [E, M, K], and [E, K, N]"
        )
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
    (result,) = call(
        "grouped_matmul",
        a=a,
        b=b,
        out=output("grouped_matmul", out, (*a.shape[:-1], columns), out_dtype, a),
        offsets=offsets,
        counts=counts,
        bias=bias,
        a_scale=_scale(a_scale),
        b_scale=_scale(b_scale),
        expected_rows=expected_rows,
        activation=choice("grouped_matmul", "act_and_mul", act_and_mul, ACTIVATIONS) if act_and_mul else 0,
    )
    return result


def _padded(x: Tensor) -> Tensor:
    """`x` with rows of whole 16 bytes, as PyTorch's grouped product wants them."""
    spare = -x.shape[-1] % (16 // x.element_size())
    return torch.nn.functional.pad(x, (0, spare)) if spare else x.contiguous()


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
        elif ctx.needs_input_grad[1]:
            whole = torch._grouped_mm(_padded(grad).T, _padded(a), ends)
            grad_b = whole[:, : b.shape[2], : b.shape[1]].mT
        if ctx.needs_input_grad[2] and ends is None:
            grad_bias = grad.sum(1, dtype=torch.float32).to(bias.dtype)
        if ctx.needs_input_grad[2] and ends is not None:
            experts = torch.arange(len(b), device=a.device).unsqueeze(1)
            members = torch.searchsorted(ends, rows, right=True) == experts
            grad_bias = matmul(members.to(a.dtype), grad, out_dtype=torch.float32, open_shape=True).to(
                bias.dtype
            )
        return grad_a, grad_b, grad_bias, None, None, None, None


def moe(
    x: Tensor,
    gate_up: Tensor,
    down: Tensor,
    weights: Tensor,
    experts: Tensor,
    *,
    gate_up_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    gate_up_input_scale: Tensor | None = None,
    down_input_scale: Tensor | None = None,
    ue8m0: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    scale: float = 1.0,
    all_experts: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """A whole expert layer, for `x` of `[..., h]` and weights of `[E, 2I, h]` and `[E, h, I]`.

    `weights` and `experts`, each `[..., k]`, are the tokens' choices, as `route` gives them. An expert that
    is negative, or E or more, adds nothing. `scale` multiplies each sum before it is rounded. `out` may
    be `x`.

    FP8 weights need their scales: `[E]`, `[E, N]` or `[E, ceil(N / 128), ceil(K / 128)]` for a weight of
    `[E, N, K]`. Activations are quantised by the two static input scales if those are given, and otherwise
    by their own, which `ue8m0` rounds up to powers of two.

    `all_experts` counts those of all expert-parallel ranks, and only helps to choose a tile.
    """
    if needs_grad(x, gate_up, down, weights, gate_up_bias, down_bias):
        raise NotImplementedError(
            "moe: an input requires a gradient; call it under torch.no_grad(), or train with grouped_matmul"
        )
    if scale == 0:
        raise ValueError("moe: scale is 0; it must be any other number")
    result = output("moe", out, x.shape, x.dtype, x)
    (written,) = call(
        "moe",
        x=as_rows(x),
        gate_up=gate_up,
        down=down,
        weights=as_rows(weights if weights.dtype == torch.float32 else weights.float()),
        experts=as_rows(experts),
        out=staged(result),
        gate_up_scale=_scale(gate_up_scale),
        down_scale=_scale(down_scale),
        gate_up_input_scale=_scale(gate_up_input_scale),
        down_input_scale=_scale(down_input_scale),
        ue8m0=ue8m0,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        activation=choice("moe", "activation", activation, ACTIVATIONS),
        scale=float(scale),
        all_experts=all_experts,
    )
    return settled(result, written)
