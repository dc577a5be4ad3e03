"""A linear layer: with a weight in the input's dtype or in FP8, and perhaps gated."""

import math
from typing import Any

import torch
from torch import Tensor

from . import _gate
from ._bridge import as_rows, call, choice, needs_grad, output, refuse_out, settled, staged
from ._fp8 import SCALE_LAYOUTS
from ._matmul import differentiable, matmul
from ._quantize import widened


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    open_shape: bool = False,
    act_and_mul: str | None = None,
    weight_scale: Tensor | None = None,
    input_scale: Tensor | None = None,
    ue8m0: bool = False,
) -> Tensor:
    """`x @ weight.T + bias` for `x` of `[..., K]` and `weight` of `[N, K]`, with `matmul`'s keywords.

    `act_and_mul` names an activation, and gives the bits of that function on the result, in one launch.

    An FP8 weight needs its `weight_scale`: `[]` or `[1]`, `[N]` or `[N, 1]`, or one per block of 128 by 128.
    `x` is then quantised: by a static `input_scale` if there is one, per 128 columns for block scales, and
    otherwise per row. `ue8m0` makes its scales powers of two. Or `x` is FP8 already, with its scales as
    `input_scale`. Such a layer is not differentiable.
    """
    fp8 = weight_scale is not None or input_scale is not None or ue8m0 or weight.dtype.itemsize == 1
    plain = not fp8 and act_and_mul is None
    if weight.ndim != 2 or x.ndim == 0:
        if plain and weight.ndim <= 2:
            return matmul(x, weight, bias, out_dtype, out, open_shape=open_shape)
        raise ValueError(
            f"linear: weight is {list(weight.shape)} and x is {list(x.shape)}; they must be [N, K], [..., K]"
        )
    if plain:
        return differentiable("linear", x, weight, bias, out_dtype, out, open_shape, transpose=True)

    kind = 0 if act_and_mul is None else choice("linear", "act_and_mul", act_and_mul, _gate.ACTIVATIONS)
    op, operands = "gemm", {"a": as_rows(x), "b": weight, "transpose": True}
    if fp8:
        op, operands = _fp8_operands(x, weight, weight_scale, input_scale, ue8m0)
        if x.element_size() == 1 and out is None:
            out_dtype = out_dtype or torch.bfloat16
    elif act_and_mul is not None and needs_grad(x, weight, bias):
        # The backward pass needs the gate and up that the fused kernel never stores.
        refuse_out("linear", out)
        halves = differentiable("linear", x, weight, bias, out_dtype, None, open_shape, transpose=True)
        return _gate.act_and_mul(halves, act_and_mul)

    n = weight.shape[0]
    if bias is not None and bias.numel() == 1:
        bias = bias.reshape(1).expand(n)
    result = output("linear", out, (*x.shape[:-1], n // 2 if kind else n), out_dtype, x)
    (written,) = call(
        op, **operands, out=staged(result), bias=bias, activation=kind, open_shape=open_shape, fold=True
    )
    return settled(result, written)


def _fp8_operands(
    x: Tensor, weight: Tensor, weight_scale: Tensor | None, input_scale: Tensor | None, ue8m0: bool
) -> tuple[str, dict[str, Any]]:
    """The op for an FP8 weight, and its inputs."""
    if weight_scale is None or weight.element_size() != 1:
        raise ValueError(
            f"linear: weight is {weight.dtype}; an FP8 weight needs weight_scale, and no other takes scales"
        )
    weight_scale = widened(weight_scale)
    input_scale = None if input_scale is None else widened(input_scale)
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
