"""Stand-ins for the matrix product and the quantised linear layer."""

import numpy as np
import torch
from standin import stands_in, store, wide
from standins.layers import gated, quantize_fp8
from standins.packed import expanded


def _scaled(operand, scale, block):
    """`operand` is [..., rows, K], and so is `scale` unless it has one value per block."""
    rows, k = operand.shape[-2:]
    if block:
        scale = scale.repeat(block, -2).repeat(128, -1)[..., :rows, :k]
    return operand * scale


@stands_in
def gemm(
    a,
    b,
    out,
    bias=None,
    a_scale=None,
    b_scale=None,
    transpose=False,
    b_scale_layout=0,
    activation=0,
    limit=0,
    **_,
):
    x, w = np.atleast_2d(wide(a)), wide(b if transpose else b.mT)
    if a_scale is not None:
        x_scale, w_scale = wide(a_scale), np.atleast_2d(wide(b_scale))
        x_scale = x_scale.reshape(-1, 1) if x_scale.ndim < 2 else x_scale
        if x.ndim == 3 and x_scale.ndim == 2 and x_scale.shape[0] == x.shape[0] * x.shape[1]:
            x = x.reshape(-1, x.shape[-1])
        blocks = x_scale.shape[-1] > 1
        rows = -(-w.shape[-2] // 128) if blocks else w.shape[-2]
        if b_scale.dim() < 2 or b_scale_layout == 2 or w_scale.shape[-2] != rows:
            w_scale = w_scale.swapaxes(-1, -2)
        x, w = _scaled(x, x_scale, 1 if blocks else 0), _scaled(w, w_scale, 128 if blocks else 0)
    result = x @ w.swapaxes(-1, -2) + (0 if bias is None else wide(bias))
    store(
        out, gated(wide(torch.as_tensor(result).to(out.dtype)), activation, limit) if activation else result
    )


@stands_in
def linear(input, weight, weight_scale, out, input_scale=None, ue8m0=False, **options):
    if options.get("weight_format"):
        weight = expanded(weight, input.dtype).double()
        factors = 1 if weight_scale is None else weight_scale.reshape(-1, 1)
        gemm(input, weight * factors, out, **options | {"transpose": True})
        return
    shape = *input.shape[:-1], weight_scale.shape[1] if weight_scale.dim() == 2 else 1
    codes, scales = torch.empty(input.shape, dtype=torch.float8_e4m3fn), torch.empty(shape)
    if input_scale is None:
        quantize_fp8(input, codes, scales, ue8m0=ue8m0)
    else:
        quantize_fp8(input, codes, static_scale=scales.copy_(input_scale)[..., :1])
    scales, options["transpose"] = torch.atleast_2d(scales), True
    gemm(torch.atleast_2d(codes), weight, out, a_scale=scales, b_scale=weight_scale, **options)
