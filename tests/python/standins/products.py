"""A stand-in for the matrix product."""

import numpy as np
from standin import stands_in, store, wide


def _scaled(operand, scale, block):
    """`operand` is [..., rows, K], and so is `scale` unless it has one value per block."""
    rows, k = operand.shape[-2:]
    if block:
        scale = scale.repeat(block, -2).repeat(128, -1)[..., :rows, :k]
    return operand * scale


@stands_in
def gemm(a, b, out, bias=None, a_scale=None, b_scale=None, transpose=False, b_scale_layout=0, **_):
    x, w = wide(a), wide(b if transpose else b.mT)
    if a_scale is not None:
        x_scale, w_scale = wide(a_scale), np.atleast_2d(wide(b_scale))
        x_scale = x_scale.reshape(-1, 1) if x_scale.ndim < 2 else x_scale
        blocks = x_scale.shape[-1] > 1
        rows = -(-w.shape[-2] // 128) if blocks else w.shape[-2]
        if b_scale.dim() < 2 or b_scale_layout == 2 or w_scale.shape[-2] != rows:
            w_scale = w_scale.swapaxes(-1, -2)
        x, w = _scaled(x, x_scale, 1 if blocks else 0), _scaled(w, w_scale, 128 if blocks else 0)
    store(out, x @ w.swapaxes(-1, -2) + (0 if bias is None else wide(bias)))
