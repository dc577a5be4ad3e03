"""Layers with 4-bit weights, whatever the engine. Both hold a loaded layer's tensors under the same names.

kmint packs them in place of the engine's own repacking, keeps the result as `kmint_packed`, and frees the
originals.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .. import checkpoints
from .._linear import linear
from .._packed import PackedWeight, pack_weight
from .layers import HALF
from .startup import Entry, Survey

# A linear layer's weight, or an expert layer's two.
Packed = tuple[PackedWeight, ...]

# From one of an engine's kernels, schemes or methods and its layer, the packed weights. It raises
# `NotImplementedError` with the reason for leaving the layer.
Converter = Callable[[Any, Any], Packed]


def require(condition: object, reason: str) -> None:
    if not condition:
        raise NotImplementedError(reason)


def pack(layer: Any, convert: Callable[[], Packed]) -> bool:
    """Packs a layer's weights and frees them, or notes why the layer stays the engine's.

    The emptied parameters stay, so that an update which writes into them fails and does not skip them. An
    update which loads the layer afresh is packed into the first memory, because graphs hold its address.
    """
    earlier = vars(layer).get("kmint_packed")
    loaded = [tensor for name, tensor in layer.named_parameters(recurse=False) if not name.endswith("bias")]
    if earlier is None:
        try:
            require(layer.params_dtype in HALF, "FP32 activations")
            layer.kmint_packed = convert()
        except (NotImplementedError, ValueError) as error:
            layer.kmint_why_unpacked = str(error)
            return False
    elif any(tensor.numel() for tensor in loaded):
        for old, new in zip(earlier, convert(), strict=True):
            old.data.copy_(new.data)
            if old.global_scale is not None:
                old.global_scale.copy_(new.global_scale)
    for tensor in loaded:
        tensor.data = tensor.new_empty(0)
    return True


def apply_dense(self: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
    """The hook for the method that runs a linear layer."""
    return linear(x, layer.kmint_packed[0], bias) if hasattr(layer, "kmint_packed") else NotImplemented


def converted(layer: Any, convert: Callable[..., PackedWeight], *names: str) -> Packed:
    """From the tensors with these names. An expert layer has each twice, after `w13_` and after `w2_`."""
    prefixes = ("w13_", "w2_") if hasattr(layer, f"w13_{names[0]}") else ("",)
    return tuple(convert(*(getattr(layer, prefix + name).data for name in names)) for prefix in prefixes)


def from_awq(layer: Any, bits: int) -> Packed:
    require(bits == 4, f"{bits}-bit weights")
    return converted(layer, checkpoints.from_awq, "qweight", "scales", "qzeros")


def from_gptq(layer: Any, bits: int, config: Any) -> Packed:
    require(bits == 4, f"{bits}-bit weights")
    require(config.is_sym and not config.desc_act, "zero points or act-order")

    def convert(codes: Tensor, scales: Tensor) -> PackedWeight:
        return checkpoints.from_gptq(codes, scales, dtype=layer.params_dtype)

    return converted(layer, convert, "qweight", "scales")


def from_compressed_int4(layer: Any, is_symmetric: bool) -> Packed:
    zeros = () if is_symmetric else ("weight_zero_point",)
    return converted(layer, checkpoints.from_compressed_tensors, "weight_packed", "weight_scale", *zeros)


def from_mxfp4(layer: Any, codes: str, scales: str = "weight_scale") -> Packed:
    """`codes` and `scales` are the tensors' names."""
    return converted(layer, functools.partial(pack_weight, format="mxfp4"), codes, scales)


def from_nvfp4(layer: Any, is_modelopt: bool) -> Packed:
    """ModelOpt's or compressed-tensors'. Each part of a fused layer keeps its own global scale."""

    def convert(codes: Tensor, scales: Tensor, factors: Tensor) -> PackedWeight:
        if factors.dim() == codes.dim() - 1:
            parts = factors.shape[-1]
            widths = layer.logical_widths if codes.dim() == 2 else [codes.shape[1] // parts] * parts
            factors = factors[..., [part for part, width in enumerate(widths) for _ in range(width)]]
        if is_modelopt:
            return pack_weight(codes, scales, format="nvfp4", global_scale=factors)
        return checkpoints.from_compressed_tensors(codes, scales, weight_global_scale=factors)

    if is_modelopt:
        return converted(layer, convert, "weight", "weight_scale", "weight_scale_2")
    return converted(layer, convert, "weight_packed", "weight_scale", "weight_global_scale")


def _format_of(weights: Packed) -> Entry:
    first = weights[0]
    is_grouped = first.format == "int4" and any(weight.group_size < weight.shape[-1] for weight in weights)
    name = "int4_zeros" if first.has_zeros else first.format
    return {"weight_format": name, "group": first.group_size if is_grouped else None}


def adopt(survey: Survey, module: Any, activation: str | None) -> None:
    """`activation` is an expert layer's, and None for any other module."""
    weights, op = vars(module).get("kmint_packed"), "moe_4bit" if activation else "linear_4bit"
    if "kmint_why_unpacked" in vars(module):
        survey.leave(op, module.kmint_why_unpacked)
    elif weights and activation:
        sizes = dict(zip(("experts", "hidden", "intermediate"), weights[1].shape, strict=True))
        entry = {"op": "moe", **sizes, "dtype": survey.dtype, "activation": activation}
        survey.take(op, entry | _format_of(weights))
    elif weights:
        n, k = weights[0].shape
        gate = vars(module).get("kmint_activation")  # of an MLP whose gate is this layer's epilogue
        entry = {"op": "linear", "n": n, "k": k, "dtype": survey.dtype, "activation": gate}
        survey.take(op, entry | _format_of(weights))
