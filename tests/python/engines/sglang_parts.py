"""Plain objects that play SGLang's layers."""

import torch
from checks import randn
from experts import dequantized

from kmint.engines.sglang import linear

HEADS, TOKENS, E4M3 = 16, 33, torch.float8_e4m3fn


def instance(*names, **attributes):
    """A module whose class and its bases have these names."""
    kind = torch.nn.Module
    for name in reversed(names):
        kind = type(name, (kind,), {})
    result = kind()
    for name, value in attributes.items():
        setattr(result, name, value)
    return result


def linear_layer(device, n, k, kind):
    """A layer as SGLang leaves it after loading, and the weight that it stands for."""
    weight, block = randn(device, n, k, dtype=torch.bfloat16 if kind == "bf16" else E4M3), None
    if kind == "bf16":
        attributes, exact = {"weight": weight}, weight
    elif kind == "block":
        scale, block = torch.rand(n // 128, k // 128, device=device), [128, 128]
        attributes, exact = {"weight": weight, "weight_scale_inv": scale}, dequantized(weight, scale)
    else:
        scale = torch.rand(n if kind == "channel" else 1, device=device)
        static = torch.tensor(0.02, device=device) if kind == "static" else None
        attributes = {"weight": weight.t(), "weight_scale": scale[None], "input_scale": static}
        exact = weight.double() * scale[:, None]
    name = "UnquantizedLinearMethod" if kind == "bf16" else "Fp8LinearMethod"
    method = instance(name, weight_block_size=block, w8a8_block_fp8_linear=print)
    bases = "MergedColumnParallelLinear", "LinearBase"
    return instance(*bases, quant_method=method, bias=None, gather_output=False, **attributes), exact


def run_linear(layer, x, bias=None):
    """What the layer's method calls."""
    if layer.weight.dtype != E4M3:
        return linear._apply.replacement(layer.quant_method, layer, x, bias)
    if hasattr(layer, "weight_scale_inv"):
        return linear._block_fp8.replacement(x, layer.weight, [128, 128], layer.weight_scale_inv, bias=bias)
    return linear._fp8.replacement(x, layer.weight, layer.weight_scale, layer.input_scale, bias=bias)
