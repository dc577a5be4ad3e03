"""A linear layer: with a weight in the input's dtype, in FP8 or in 4 bits, and perhaps gated."""

import math
from typing import Any

import torch
from torch import Tensor

from . import _gate
from ._bridge import as_rows, copy_back, needs_grad, output, refuse_out, row_buffer
from ._fp8 import SCALE_LAYOUTS
from ._matmul import bias_gradient, differentiable, matmul
from ._no_gradient import call_without_gradient
from ._packed import PackedWeight, format_keywords
from ._quantize import Scale, as_scale, dequantized


def linear(
    x: Tensor,
    weight: Tensor | PackedWeight,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    open_shape: bool = False,
    act_and_mul: str | None = None,
    limit: float | None = None,
    weight_scale: Scale | None = None,
    input_scale: Scale | None = None,
    ue8m0: bool = False,
) -> Tensor:
    """`x @ weight.T + bias` for `x` of `[..., K]` and `weight` of `[N, K]`, with `matmul`'s keywords.

    `act_and_mul` names an activation, and gives the bits of that function on the result, in one launch.
    `limit` is that function's.

    A weight from `pack_weight` gives the bits of its expansion, and has no gradient.

    An FP8 weight needs its `weight_scale`: a number, `[]` or `[1]`; `[N]` or `[N, 1]`; or one per
    block of 128 by 128.
    `x` is then quantised: by a static `input_scale` if there is one, per 128 columns for block scales, and
    otherwise per row. `ue8m0` makes its scales powers of two. Or `x` is FP8 already, with its scales as
    `input_scale`. A 16-bit `x` and `bias` have gradients as long as the weight and the scales are frozen.
    """
    scaled = weight_scale is not None or input_scale is not None or ue8m0
    if isinstance(weight, PackedWeight):
        if scaled:
            raise ValueError("linear: a scale or ue8m0 is given; a packed weight holds its own scales")
        if act_and_mul and weight.shape[0] % 2:
            raise ValueError(
                f"linear: N is {weight.shape[0]}; with an activation, it must be a multiple of 16"
            )
        gate = _gate.gate_keywords("linear", "act_and_mul", act_and_mul, limit)
        return _run("linear", _packed_operands(x, weight) | gate, x, weight.shape[0], bias, out_dtype, out)
    fp8 = scaled or weight.dtype.itemsize == 1
    plain = not fp8 and act_and_mul is None and limit is None
    if weight.ndim != 2 or x.ndim == 0:
        if plain and weight.ndim <= 2:
            return matmul(x, weight, bias, out_dtype, out, open_shape=open_shape)
        raise ValueError(
            f"linear: weight is {list(weight.shape)} and x is {list(x.shape)}; they must be [N, K], [..., K]"
        )
    if plain:
        return differentiable("linear", x, weight, bias, out_dtype, out, open_shape, transpose=True)

    gate = _gate.gate_keywords("linear", "act_and_mul", act_and_mul, limit)
    weight_scale, input_scale = as_scale(weight_scale, x), as_scale(input_scale, x)
    if needs_grad(x, weight, bias) and not (
        fp8 and (x.element_size() == 1 or needs_grad(weight, weight_scale, input_scale))
    ):
        refuse_out("linear", out)
        if fp8:
            options = {"out_dtype": out_dtype, "open_shape": open_shape, "ue8m0": ue8m0}
            product: Tensor = _QuantizedLinear.apply(x, weight, bias, weight_scale, input_scale, options)  # type: ignore[no-untyped-call]
        else:
            product = differentiable("linear", x, weight, bias, out_dtype, None, open_shape, transpose=True)
        # The backward pass needs the gate and up that the fused kernel never stores.
        return product if act_and_mul is None else _gate.act_and_mul(product, act_and_mul, limit=limit)

    op, operands = "gemm", {"a": as_rows(x), "b": weight, "transpose": True}
    if fp8:
        op, operands = _fp8_operands(x, weight, weight_scale, input_scale, ue8m0)
        if x.element_size() == 1 and out is None:
            out_dtype = out_dtype or torch.bfloat16
    return _run(op, {**operands, **gate, "open_shape": open_shape}, x, weight.shape[0], bias, out_dtype, out)


def _run(
    op: str,
    keywords: dict[str, Any],
    x: Tensor,
    n: int,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    out: Tensor | None,
) -> Tensor:
    """Calls the op for a weight of `n` rows."""
    if bias is not None and bias.numel() == 1:
        bias = bias.reshape(1).expand(n)
    result = output("linear", out, (*x.shape[:-1], n // 2 if keywords["activation"] else n), out_dtype, x)
    (written,) = call_without_gradient("linear", op, **keywords, out=row_buffer(result), bias=bias, fold=True)
    return copy_back(result, written)


def _packed_operands(x: Tensor, weight: PackedWeight) -> dict[str, Any]:
    if weight.ndim != 2 or x.ndim == 0 or x.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"linear: weight is {list(weight.shape)} and x is {list(x.shape)}; they must be [N, K], [..., K]"
        )
    packing = format_keywords("linear", weight)
    return {"input": as_rows(x), "weight": weight.data, "weight_scale": weight.global_scale, **packing}


def _fp8_operands(
    x: Tensor, weight: Tensor, weight_scale: Tensor | None, input_scale: Tensor | None, ue8m0: bool
) -> tuple[str, dict[str, Any]]:
    """The op for an FP8 weight, and its inputs."""
    if weight_scale is None or weight.element_size() != 1:
        raise ValueError(
            f"linear: weight is {weight.dtype}; an FP8 weight needs weight_scale, and no other takes scales"
        )
    if x.element_size() > 1:
        scales = {"weight_scale": weight_scale, "input_scale": input_scale, "ue8m0": ue8m0}
        return "linear", {"input": as_rows(x), "weight": weight, **scales}
    if input_scale is None:
        raise ValueError(f"linear: x is {x.dtype}; it needs its scales as input_scale")
    rows = math.prod(x.shape[:-1])
    if input_scale.numel() == 1 and weight_scale.dim() == 2:  # a static scale serves each row and block
        input_scale = input_scale.reshape(1, 1).expand(rows, weight_scale.shape[1])
    elif input_scale.dim() == x.dim():
        input_scale = input_scale.reshape(rows, input_scale.shape[-1])
    scales = {"a_scale": input_scale, "b_scale": weight_scale}
    return "gemm", {
        "a": as_rows(x),
        "b": weight,
        "transpose": True,
        "b_scale_layout": SCALE_LAYOUTS["nk"],
        **scales,
    }


class _QuantizedLinear(torch.autograd.Function):
    """A frozen FP8 weight. The gradient passes straight through the rounding of `x`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        weight_scale: Tensor | None,
        input_scale: Tensor | None,
        options: dict[str, Any],
    ) -> Tensor:
        ctx.save_for_backward(None if input_scale is None else x, weight, bias, weight_scale, input_scale)
        ctx.dtype, ctx.open_shape = x.dtype, options["open_shape"]
        return linear(x, weight, bias, weight_scale=weight_scale, input_scale=input_scale, **options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, weight_scale, input_scale = ctx.saved_tensors
        grad_x = None
        if ctx.needs_input_grad[0]:
            values = dequantized(weight, weight_scale, ctx.dtype)
            grad_x = matmul(grad.to(ctx.dtype).contiguous(), values, open_shape=ctx.open_shape)
            if input_scale is not None:  # a value that saturates does not move the result
                grad_x = grad_x.where(x.abs() / input_scale.reshape(1) <= torch.finfo(weight.dtype).max, 0)
        return grad_x, None, bias_gradient(grad, bias) if ctx.needs_input_grad[2] else None, None, None, None
