"""A stand-in for packing, which remembers each weight by its address for the products' stand-ins."""

import torch
from four_bit import Quantized
from standin import stands_in

_WEIGHTS = {}


@stands_in
def pack_weight(codes, scales, out, format, zeros=None, **_):
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    name = {3: "mxfp4", 4: "nvfp4"}.get(format, "int4")
    _WEIGHTS[out.data_ptr()] = Quantized(
        name, nibbles, scales.clone(), None if zeros is None else zeros.clone()
    )


def expanded(weight, dtype):
    """Any weight that is not packed stays as it is."""
    return _WEIGHTS[weight.data_ptr()].expanded(dtype) if weight.dtype == torch.uint8 else weight
