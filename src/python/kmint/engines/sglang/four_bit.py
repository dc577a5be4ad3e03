"""SGLang's layers with 4-bit weights. kmint packs a weight in place of Marlin, and frees the original.

So these hooks go in before the model loads.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import checkpoints
from ..._experts import moe
from ..._linear import linear
from ..._packed import PackedWeight, pack_weight
from ..layers import HALF
from ..startup import Entry, Survey
from .engine import SGLANG
from .experts import gate_of, why_config_left

_KERNELS = "srt.hardware_backend.gpu.quantization"
_SCHEMES = "srt.layers.quantization.compressed_tensors.schemes"

# From one of SGLang's kernels or schemes and its layer, the packed weights. It raises `NotImplementedError`
# with the reason for leaving the layer.
_Converter = Callable[[Any, Any], tuple[PackedWeight, ...]]


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise NotImplementedError(reason)


def _dense(self: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
    return linear(x, layer.kmint_packed[0], bias) if hasattr(layer, "kmint_packed") else NotImplemented


def _experts(self: Any, layer: Any, dispatch_output: Any) -> Any:
    from sglang.srt.layers.moe.moe_runner.marlin import _fused_unpack_packed_topk
    from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput

    if not hasattr(layer, "kmint_packed"):
        return NotImplemented
    config, chosen = layer.moe_runner_config, dispatch_output.topk_output
    if hasattr(chosen, "packed_topk_ids") and not hasattr(chosen, "topk_weights"):
        experts, weights = _fused_unpack_packed_topk(chosen.packed_topk_ids)
    else:
        experts, weights = chosen.topk_ids, chosen.topk_weights
    (gate_up, down), (activation, limit) = layer.kmint_packed, gate_of(config)
    biases = getattr(layer, "w13_weight_bias", None), getattr(layer, "w2_weight_bias", None)
    result = moe(
        dispatch_output.hidden_states,
        gate_up,
        down,
        weights,
        experts,
        # SGLang pads gpt-oss's layers for Marlin.
        gate_up_bias=None if biases[0] is None else biases[0].data[:, : gate_up.shape[1]],
        down_bias=None if biases[1] is None else biases[1].data[:, : down.shape[1]],
        activation=activation,
        limit=limit,
        scale=config.routed_scaling_factor or 1.0,
        all_experts=config.num_experts or 0,
    )
    return StandardCombineInput(hidden_states=result)


def _check_experts(layer: Any) -> None:
    from sglang.srt.layers.moe import get_moe_a2a_backend, get_moe_runner_backend
    from sglang.srt.runtime_context import get_lora

    backend, config = get_moe_runner_backend(), layer.moe_runner_config
    _require(backend.is_auto() or backend.is_marlin(), backend.value)
    _require(get_moe_a2a_backend().is_none() and not get_lora().enable_lora, "LoRA or all-to-all dispatch")
    _require(config.is_gated, "ungated weights")
    if reason := why_config_left(config):
        raise NotImplementedError(reason)


def _converts(op: str, kind: str, apply: str = "apply") -> Callable[[_Converter], _Converter]:
    """Hooks the class `kind`, whose method `apply` runs a layer."""

    def register(convert: _Converter) -> _Converter:
        def process(self: Any, layer: Any) -> Any:
            if hasattr(layer, "kmint_packed"):
                return None
            try:
                _require(type(self).__name__ == kind.partition(":")[2], type(self).__name__)
                _require(layer.params_dtype in HALF, "FP32 activations")
                if op == "moe_4bit":
                    _check_experts(layer)
                layer.kmint_packed = convert(self, layer)
            except (NotImplementedError, ValueError) as error:
                layer.kmint_why_unpacked = str(error)
                return NotImplemented
            # The parameters stay, so that a weight update fails and does not skip them.
            for name, parameter in layer.named_parameters(recurse=False):
                if not name.endswith("bias"):
                    parameter.data = parameter.new_empty(0)
            return None

        SGLANG.hook(op, f"{kind}.process_weights_after_loading")(process)
        SGLANG.hook(op, f"{kind}.{apply}")(_dense if op == "linear_4bit" else _experts)
        return convert

    return register


def _both(layer: Any, convert: Callable[..., PackedWeight], *names: str) -> tuple[PackedWeight, ...]:
    """An expert layer's two weights, from the tensors that have these names after `w13_` and `w2_`."""
    return tuple(convert(*(getattr(layer, f"{w}_{name}").data for name in names)) for w in ("w13", "w2"))


@_converts("linear_4bit", f"{_KERNELS}.awq_kernels:AWQLinearKernel")
@_converts("linear_4bit", f"{_KERNELS}.awq_kernels:AWQMarlinLinearKernel")
def _awq(kernel: Any, layer: Any) -> tuple[PackedWeight, ...]:
    _require(kernel.quant_config.weight_bits == 4, "8-bit weights")
    return (checkpoints.from_awq(layer.qweight.data, layer.scales.data, layer.qzeros.data),)


@_converts("moe_4bit", f"{_KERNELS}.awq_kernels:AWQMoEKernel")
def _awq_experts(kernel: Any, layer: Any) -> tuple[PackedWeight, ...]:
    _require(kernel.quant_config.weight_bits == 4, "8-bit weights")
    return _both(layer, checkpoints.from_awq, "qweight", "scales", "qzeros")


def _check_gptq(config: Any) -> None:
    _require(config.weight_bits == 4, "8-bit weights")
    _require(config.is_sym and not config.desc_act, "zero points or act-order")


@_converts("linear_4bit", f"{_KERNELS}.gptq_kernels:GPTQMarlinLinearKernel")
def _gptq(kernel: Any, layer: Any) -> tuple[PackedWeight, ...]:
    _check_gptq(kernel.quant_config)
    return (checkpoints.from_gptq(layer.qweight.data, layer.scales.data),)


@_converts("moe_4bit", f"{_KERNELS}.gptq_kernels:GPTQMarlinMoEKernel")
def _gptq_experts(kernel: Any, layer: Any) -> tuple[PackedWeight, ...]:
    _check_gptq(kernel.quant_config)

    def convert(codes: Tensor, scales: Tensor) -> PackedWeight:
        return checkpoints.from_gptq(codes, scales, dtype=layer.params_dtype)

    return _both(layer, convert, "qweight", "scales")


@_converts("linear_4bit", f"{_SCHEMES}.compressed_tensors_wNa16:CompressedTensorsWNA16", "apply_weights")
def _compressed(scheme: Any, layer: Any) -> tuple[PackedWeight, ...]:
    _require(scheme.pack_factor == 8, "8-bit weights")
    _require(not scheme.has_g_idx, "act-order")
    zeros = None if scheme.symmetric else layer.weight_zero_point.data
    weight = checkpoints.from_compressed_tensors(layer.weight_packed.data, layer.weight_scale.data, zeros)
    layer.wna16_repacked = True
    return (weight,)


@_converts("moe_4bit", f"{_SCHEMES}.compressed_tensors_wNa16_moe:CompressedTensorsWNA16MoE", "apply_weights")
def _compressed_experts(scheme: Any, layer: Any) -> tuple[PackedWeight, ...]:
    """SGLang transposes these as it loads them, which gives GPTQ's layout."""
    _require(scheme.num_bits == 4, "8-bit weights")
    _require(scheme.sym and scheme.actorder in (None, "static"), "zero points or act-order")
    weights = _both(layer, checkpoints.from_gptq, "weight_packed", "weight_scale")
    layer._original_shapes = {}  # or a weight update would succeed, and leave the packed weights as they are
    return weights


@_converts("moe_4bit", "srt.layers.quantization.mxfp4:Mxfp4MoEMethod")
def _gpt_oss(method: Any, layer: Any) -> tuple[PackedWeight, ...]:
    """Marlin's padding is cut off. Gate and up rows alternate, so all of it is at the ends."""
    _require(gate_of(layer.moe_runner_config)[0] == "gpt_oss", "another model than gpt-oss")
    hidden, width = layer.hidden_size, -(-layer.intermediate_size_per_partition // 32) * 32

    def pack(name: str, n: int, k: int) -> PackedWeight:
        codes, scales = getattr(layer, name).data, getattr(layer, f"{name}_scale").data
        return pack_weight(codes[:, :n, : k // 2], scales[:, :n, : k // 32], format="mxfp4")

    return pack("w13_weight", 2 * width, hidden), pack("w2_weight", hidden, width)


def _format_of(weights: tuple[PackedWeight, ...], dtype: torch.dtype) -> Entry:
    first = weights[0]
    is_grouped = first.format == "int4" and any(weight.group_size < weight.shape[-1] for weight in weights)
    name = "int4_zeros" if first.has_zeros else first.format
    return {"dtype": dtype, "weight_format": name, "group": first.group_size if is_grouped else None}


def adopt(survey: Survey, module: Any) -> None:
    weights, is_dense = vars(module).get("kmint_packed"), not hasattr(module, "moe_runner_config")
    op = "linear_4bit" if is_dense else "moe_4bit"
    if "kmint_why_unpacked" in vars(module):
        survey.leave(op, module.kmint_why_unpacked)
    elif weights and is_dense:
        n, k = weights[0].shape
        survey.take(op, {"op": "linear", "n": n, "k": k, **_format_of(weights, survey.dtype)})
    elif weights:
        sizes = dict(zip(("experts", "hidden", "intermediate"), weights[1].shape, strict=True))
        activation, _ = gate_of(module.moe_runner_config)
        survey.take(op, {"op": "moe", **sizes, **_format_of(weights, survey.dtype), "activation": activation})
