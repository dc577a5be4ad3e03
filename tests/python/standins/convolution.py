"""Stand-ins for the convolution and the copy."""

import itertools

import numpy as np
from standin import stands_in, store, wide


@stands_in
def copy(input, out, **_):
    padding = [(0, large - small) for small, large in zip(input.shape, out.shape, strict=True)]
    store(out, np.pad(wide(input), padding))


@stands_in
def convolution(input, weight, out, bias=None, **members):
    sizes, taps, strides, paddings, dilations = (
        [members.get(f"{axis}_{member}") or int(member != "padding") for axis in ("depth", "height", "width")]
        for member in ("size", "taps", "stride", "padding", "dilation")
    )
    x = wide(input).reshape(len(input), *sizes, *input.shape[2:])
    x = np.pad(x, [(0, 0), *((pad, pad) for pad in paddings), (0, 0), (0, 0)])
    by_axis = [
        [slice(tap * step, size - (count - 1 - tap) * step, stride) for tap in range(count)]
        for size, count, stride, step in zip(x.shape[1:4], taps, strides, dilations, strict=True)
    ]
    patches = np.concatenate([x[(slice(None), *tap)] for tap in itertools.product(*by_axis)], -1)
    store(out, np.einsum("...gk,gnk->...gn", patches, wide(weight)) + (0 if bias is None else wide(bias)))
