"""A stand-in for the rotary embedding."""

import numpy as np
from standin import stands_in, store, wide


@stands_in
def rotary(
    query, positions, table, query_out, key=None, key_out=None, interleaved=False, inverse=False, **cache
):
    pairs = table.shape[1] // 2
    cos, sin = np.split(wide(table)[positions.numpy(), None], 2, -1)
    first = np.arange(pairs) * (2 if interleaved else 1)
    second = first + (1 if interleaved else pairs)
    for x, out in ((query, query_out), (key, key_out)):
        if x is not None:
            values = wide(x).copy()
            turned = (values[..., first] + 1j * values[..., second]) * (cos + (-1j if inverse else 1j) * sin)
            values[..., first], values[..., second] = turned.real, turned.imag
            store(out, values)
    if cache.get("slots") is not None:
        cache["key_cache"][cache["slots"]], cache["value_cache"][cache["slots"]] = key_out, cache["value"]
