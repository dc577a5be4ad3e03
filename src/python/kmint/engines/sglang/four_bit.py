"""SGLang's layers with 4-bit weights. kmint packs a weight in place of Marlin, and frees the original.

So these hooks go in before the model loads.
"""

from collections.abc import Callable
from typing import Any

from ... import checkpoints
from ..._experts import moe
from ..._packed import PackedWeight, pack_weight
from .. import four_bit
from ..four_bit import Converter, Packed, require
from ..layers import is_four_bit
from ..startup import Survey
from .engine import SGLANG
from .experts import gate_of, why_config_left

_KERNELS = "srt.hardware_backend.gpu.quantization"
_MODELOPT = "srt.layers.quantization.modelopt_quant"
_SCHEMES = "srt.layers.quantization.compressed_tensors.schemes"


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
    # With MXFP4, SGLang's models apply this factor themselves.
    scale = None if down.format == "mxfp4" else config.routed_scaling_factor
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
        scale=scale or 1.0,
        all_experts=config.num_experts or 0,
    )
    return StandardCombineInput(hidden_states=result)


def _check_experts(layer: Any) -> None:
    from sglang.srt.layers.moe import get_moe_a2a_backend, get_moe_runner_backend
    from sglang.srt.runtime_context import get_lora

    backend, config = get_moe_runner_backend(), layer.moe_runner_config
    require(backend.is_auto() or backend.is_marlin(), backend.value)
    require(get_moe_a2a_backend().is_none() and not get_lora().enable_lora, "LoRA or all-to-all dispatch")
    require(config.is_gated, "ungated weights")
    if reason := why_config_left(config):
        raise NotImplementedError(reason)


def _converts(op: str, kind: str, apply: str = "apply") -> Callable[[Converter], Converter]:
    """Hooks the class `kind`, whose method `apply` runs a layer."""

    def register(convert: Converter) -> Converter:
        def process(self: Any, layer: Any) -> Any:
            def checked() -> Packed:
                require(type(self).__name__ == kind.partition(":")[2], type(self).__name__)
                if op == "moe_4bit":
                    _check_experts(layer)
                return convert(self, layer)

            return None if four_bit.pack(layer, checked) else NotImplemented

        SGLANG.hook(op, f"{kind}.process_weights_after_loading")(process)
        SGLANG.hook(op, f"{kind}.{apply}")(four_bit.apply_dense if op == "linear_4bit" else _experts)
        return convert

    return register


@_converts("linear_4bit", f"{_KERNELS}.awq_kernels:AWQLinearKernel")
@_converts("linear_4bit", f"{_KERNELS}.awq_kernels:AWQMarlinLinearKernel")
@_converts("moe_4bit", f"{_KERNELS}.awq_kernels:AWQMoEKernel")
def _awq(kernel: Any, layer: Any) -> Packed:
    return four_bit.from_awq(layer, kernel.quant_config.weight_bits)


@_converts("linear_4bit", f"{_KERNELS}.gptq_kernels:GPTQMarlinLinearKernel")
@_converts("moe_4bit", f"{_KERNELS}.gptq_kernels:GPTQMarlinMoEKernel")
def _gptq(kernel: Any, layer: Any) -> Packed:
    return four_bit.from_gptq(layer, kernel.quant_config.weight_bits, kernel.quant_config)


@_converts("linear_4bit", f"{_SCHEMES}.compressed_tensors_wNa16:CompressedTensorsWNA16", "apply_weights")
def _compressed(scheme: Any, layer: Any) -> Packed:
    require(scheme.pack_factor == 8, "8-bit weights")
    require(not scheme.has_g_idx, "act-order")
    weights = four_bit.from_compressed_int4(layer, scheme.symmetric)
    layer.wna16_repacked = True
    return weights


@_converts("moe_4bit", f"{_SCHEMES}.compressed_tensors_wNa16_moe:CompressedTensorsWNA16MoE", "apply_weights")
def _compressed_experts(scheme: Any, layer: Any) -> Packed:
    """SGLang transposes these as it loads them, which gives GPTQ's layout."""
    require(scheme.num_bits == 4, "8-bit weights")
    require(scheme.sym and scheme.actorder in (None, "static"), "zero points or act-order")
    weights = four_bit.converted(layer, checkpoints.from_gptq, "weight_packed", "weight_scale")
    layer._original_shapes = {}  # or a weight update would succeed, and leave the packed weights as they are
    return weights


@_converts(
    "linear_4bit", f"{_SCHEMES}.compressed_tensors_w4a16_nvfp4:CompressedTensorsW4A16Fp4", "apply_weights"
)
@_converts(
    "moe_4bit",
    f"{_SCHEMES}.compressed_tensors_w4a16_nvfp4_moe:CompressedTensorsW4A16Nvfp4MoE",
    "apply_weights",
)
def _compressed_nvfp4(scheme: Any, layer: Any) -> Packed:
    return four_bit.from_nvfp4(layer, is_modelopt=False)


@_converts(
    "linear_4bit", f"{_SCHEMES}.compressed_tensors_w4a16_mxfp4:CompressedTensorsW4A16Mxfp4", "apply_weights"
)
@_converts(
    "moe_4bit",
    f"{_SCHEMES}.compressed_tensors_w4a16_mxfp4_moe:CompressedTensorsW4A16Mxfp4MoE",
    "apply_weights",
)
def _compressed_mxfp4(scheme: Any, layer: Any) -> Packed:
    return four_bit.from_mxfp4(layer, "weight_packed")


@_converts("linear_4bit", f"{_MODELOPT}:ModelOptNvFp4A16LinearMethod")
def _modelopt_weight_only(method: Any, layer: Any) -> Packed:
    return four_bit.from_nvfp4(layer, is_modelopt=True)


@_converts("linear_4bit", f"{_MODELOPT}:ModelOptFp4LinearMethod")
def _modelopt(method: Any, layer: Any) -> Packed:
    """Marlin is the default before Blackwell. The other backends quantise the activations too."""
    from sglang.srt.layers.quantization.fp4_utils import get_fp4_gemm_runner_backend

    require(get_fp4_gemm_runner_backend().is_marlin(), "FP4 activations")
    require(not method.quant_config.is_awq, "AWQ's input scales")
    return four_bit.from_nvfp4(layer, is_modelopt=True)


@_converts("moe_4bit", f"{_MODELOPT}:ModelOptNvFp4FusedMoEMethod")
def _modelopt_experts(method: Any, layer: Any) -> Packed:
    require(method._moe_runner_backend.is_marlin(), "FP4 activations")
    require(not getattr(layer, "inference_moe_w13_interleaved", False), "interleaved weights")
    return four_bit.from_nvfp4(layer, is_modelopt=True)


def _unpadded_mxfp4(layer: Any, scales: str) -> Packed:
    """Cuts off the padding that SGLang adds for Marlin, which must follow all rows and columns."""
    hidden, width = layer.hidden_size, -(-layer.intermediate_size_per_partition // 32) * 32

    def pack(prefix: str, n: int, k: int) -> PackedWeight:
        codes, exponents = (getattr(layer, f"{prefix}_{name}").data for name in ("weight", scales))
        return pack_weight(codes[:, :n, : k // 2], exponents[:, :n, : k // 32], format="mxfp4")

    return pack("w13", 2 * width, hidden), pack("w2", hidden, width)


@_converts("moe_4bit", "srt.layers.quantization.mxfp4_marlin_moe:Mxfp4MarlinMoEMethod")
def _deepseek_v4(method: Any, layer: Any) -> Packed:
    """Off Hopper, SGLang may pad the gate's rows, which the up rows follow."""
    require(layer.w13_weight.shape[1] == 2 * layer.intermediate_size_per_partition, "padded weights")
    return _unpadded_mxfp4(layer, "weight_scale_inv")


@_converts("moe_4bit", "srt.layers.quantization.mxfp4:Mxfp4MoEMethod")
def _gpt_oss(method: Any, layer: Any) -> Packed:
    """Its gate and up rows alternate, so all padding follows both."""
    require(gate_of(layer.moe_runner_config)[0] == "gpt_oss", "another model than gpt-oss")
    return _unpadded_mxfp4(layer, "weight_scale")


def adopt(survey: Survey, module: Any) -> None:
    config = getattr(module, "moe_runner_config", None)
    four_bit.adopt(survey, module, gate_of(config)[0] if config and is_four_bit(module) else None)
