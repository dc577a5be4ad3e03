"""Stand-ins for the sums along rows."""

import numpy as np
from standin import stands_in, store, wide


@stands_in
def row_sum(input, out, origin=None, center=None, factor=None, slice_columns=0, divisor=0, **flags):
    terms = wide(input) - sum(wide(x) for x in (origin, center) if x is not None)
    if flags.get("about_mean"):
        terms = terms - terms.mean(-1, keepdims=True)
    terms = terms * (1 if factor is None else wide(factor))
    terms = terms**2 if flags.get("squares") else abs(terms) if flags.get("magnitudes") else terms
    columns = input.shape[-1]
    sums = np.add.reduceat(terms, np.arange(0, columns, slice_columns or columns), -1) / (divisor or 1)
    store(out, np.sqrt(sums) if flags.get("root") else sums)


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
