"""Stand-ins for the sums along rows."""

import numpy as np
from standin import stands_in, store, wide


@stands_in
def row_sum(input, out, squares=False, divisor=0, **_):
    store(out, (wide(input) ** (2 if squares else 1)).sum(-1) / (divisor or 1))


@stands_in
def cumsum(input, out, **_):
    store(out, wide(input).cumsum(-1))


@stands_in
def layer_norm(input, out, mean, rstd, weight=None, bias=None, eps=0.0, **_):
    rows = wide(input)
    centre, scale = rows.mean(-1, keepdims=True), 1 / np.sqrt(rows.var(-1, keepdims=True) + eps)
    normed = (rows - centre) * scale * (1 if weight is None else wide(weight))
    store(out, normed + (0 if bias is None else wide(bias)))
    store(mean, centre)
    store(rstd, scale)
