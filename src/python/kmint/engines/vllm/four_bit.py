"""vLLM's layers with 4-bit weights. kmint packs a weight in place of Marlin or Humming, and runs the layer.

Activations stay in 16 bits, also for a checkpoint that has scales for FP4 ones.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._experts import moe
from .. import four_bit
from ..four_bit import Converter, Packed, require
from ..layers import ACTIVATIONS, is_four_bit
from ..startup import Survey, is_a
from .engine import LAYERS, VLLM
from .experts import local_experts

_METHODS = f"{LAYERS}.quantization"
_SCHEMES = f"{_METHODS}.compressed_tensors.schemes.compressed_tensors"
_COMPRESSED_MOE = f"{_METHODS}.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe"
_MXFP4_GROUP = 32
# These differ only in their activations and their tensors' names, and share the hooked methods.
_MXFP4_SCHEMES = ("CompressedTensorsW4A4Mxfp4", "CompressedTensorsW4A8Mxfp4")
_MXFP4_METHODS = (
    "GptOssMxfp4MoEMethod",
    "Mxfp4MoEMethod",
    "PackedMxfp4MoEMethod",
    "CompressedTensorsW4A4Mxfp4MoEMethod",
    "CompressedTensorsW4A8Mxfp4MoEMethod",
)


def _gate_of(method: Any) -> tuple[str, float | None]:
    """kmint's name for an expert layer's activation, and its limit. It may be none of `ACTIVATIONS`."""
    config = method.moe
    name, limit = config.activation.value, config.swiglu_limit
    if name == "swigluoai" and type(method).__name__ == "GptOssMxfp4MoEMethod":
        return "gpt_oss", None  # this method has the model's constants built in
    if config.swiglu_alpha is not None or config.swiglu_beta is not None:
        return "with another clamp", None
    if limit is None:
        return name, None
    return "clamped_silu" if name == "silu" else "with another clamp", limit


def _why_experts_left(method: Any) -> str | None:
    config, (activation, _) = method.moe, _gate_of(method)
    parallel = config.moe_parallel_config
    if config.moe_backend != "auto":
        return f"--moe-backend {config.moe_backend}"
    if config.is_lora_enabled or parallel.use_all2all_kernels or parallel.enable_eplb:
        return "LoRA, all-to-all dispatch or load balancing"
    if config.use_deferred_moe_finalize or method.has_unpadded_output:
        return "a sum of the model's own"
    return None if activation in ACTIVATIONS else f"activation {activation}"


def _apply_experts(
    self: Any,
    layer: Any,
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    shared_experts: Any,
    shared_experts_input: Tensor | None,
) -> Any:
    """vLLM runs the shared experts itself, since this method has no kernel that could overlap them."""
    if not hasattr(layer, "kmint_packed"):
        return NotImplemented
    (gate_up, down), (activation, limit) = layer.kmint_packed, _gate_of(self)
    return moe(
        x,
        gate_up,
        down,
        topk_weights,
        local_experts(topk_ids, layer.expert_map),
        gate_up_bias=getattr(layer, "w13_bias", None),
        down_bias=getattr(layer, "w2_bias", None),
        activation=activation,
        limit=limit,
        all_experts=layer.global_num_experts,
    )


def _pack(method: Any, layer: Any, convert: Converter) -> bool:
    from vllm.model_executor.layers.fused_moe.config import FUSED_MOE_UNQUANTIZED_CONFIG
    from vllm.model_executor.utils import is_weights_pre_processed

    has_experts = is_a(layer, "RoutedExperts")

    def checked() -> Packed:
        require(not is_weights_pre_processed(), "weights that are packed already")
        if has_experts:
            reason = "another weighting" if layer.apply_router_weight_on_input else _why_experts_left(method)
            require(not reason, reason or "")
        return convert(method, layer)

    if not four_bit.pack(layer, checked):
        return False
    if has_experts:
        # Without these, vLLM would describe the freed weights, and might leave the routing to its kernel.
        method.moe_quant_config = FUSED_MOE_UNQUANTIZED_CONFIG
        vars(method).pop("experts_cls", None)
    else:
        layer.requires_unquantized_input = True
    return True


def _converts(
    op: str,
    kind: str,
    apply: str = "apply",
    loaded_by: str | None = None,
    only: Callable[[Any, Any], bool] | None = None,
) -> Callable[[Converter], Converter]:
    """Hooks the class `kind`, whose method `apply` runs a layer. `loaded_by` is the base class from which it
    inherits `process_weights_after_loading`, if it does. `only` says which methods and layers are meant:
    by default those of that very class."""

    def register(convert: Converter) -> Converter:
        def process(self: Any, layer: Any) -> Any:
            is_known = only(self, layer) if only else type(self).__name__ == kind.partition(":")[2]
            return None if is_known and _pack(self, layer, convert) else NotImplemented

        VLLM.hook(op, f"{loaded_by or kind}.process_weights_after_loading")(process)
        VLLM.hook(op, f"{kind}.{apply}")(four_bit.apply_dense if op == "linear_4bit" else _apply_experts)
        return convert

    return register


@_converts(
    "linear_4bit",
    f"{_METHODS}.auto_awq:AutoAWQLinearMethod",
    loaded_by=f"{_METHODS}.base_config:QuantizeMethodBase",
)
@_converts("linear_4bit", f"{_METHODS}.auto_awq:AutoAWQMarlinLinearMethod")
@_converts("moe_4bit", f"{_METHODS}.auto_awq:AutoAWQMoEMethod")
def _awq(method: Any, layer: Any) -> Packed:
    require(method.quant_config.zero_point, "AWQ without zero points")
    return four_bit.from_awq(layer, method.quant_config.weight_bits)


@_converts("linear_4bit", f"{_METHODS}.auto_gptq:AutoGPTQLinearMethod")
def _gptq(method: Any, layer: Any) -> Packed:
    return four_bit.from_gptq(layer, method.quant_config.weight_bits, method.quant_config)


@_converts("moe_4bit", f"{_METHODS}.auto_gptq:AutoGPTQMoEMethod")
def _gptq_experts(method: Any, layer: Any) -> Packed:
    """This method makes room for biases, whether or not the checkpoint has any."""
    weights = _gptq(method, layer)
    for name in {"w13_bias", "w2_bias"} - layer._loaded_expert_biases:
        layer.register_parameter(name, None)
    return weights


@_converts("linear_4bit", f"{_SCHEMES}_wNa16:CompressedTensorsWNA16", "apply_weights")
@_converts("moe_4bit", f"{_COMPRESSED_MOE}_wna16:CompressedTensorsWNA16MoEMethod")
def _compressed_int4(scheme: Any, layer: Any) -> Packed:
    require(scheme.num_bits == 4, f"{scheme.num_bits}-bit weights")
    return four_bit.from_compressed_int4(layer, scheme.symmetric)


@_converts(
    "linear_4bit",
    f"{_SCHEMES}_w4a4_mxfp4:CompressedTensorsW4A4Mxfp4",
    "apply_weights",
    only=lambda scheme, _: type(scheme).__name__ in _MXFP4_SCHEMES,
)
def _compressed_mxfp4(scheme: Any, layer: Any) -> Packed:
    return four_bit.from_mxfp4(layer, "weight_packed")


@_converts("moe_4bit", f"{_METHODS}.mxfp4:GptOssMxfp4MoEMethod")
@_converts(
    "moe_4bit",
    f"{_METHODS}.mxfp4:Mxfp4MoEMethod",
    only=lambda method, _: type(method).__name__ in _MXFP4_METHODS,
)
def _mxfp4_experts(method: Any, layer: Any) -> Packed:
    return four_bit.from_mxfp4(layer, "weight")


@_converts("linear_4bit", f"{_SCHEMES}_w4a4_nvfp4:CompressedTensorsW4A4Fp4", "apply_weights")
@_converts("moe_4bit", f"{_COMPRESSED_MOE}_w4a4_nvfp4:CompressedTensorsW4A4Nvfp4MoEMethod")
def _compressed_nvfp4(scheme: Any, layer: Any) -> Packed:
    return four_bit.from_nvfp4(layer, is_modelopt=False)


@_converts("moe_4bit", f"{_METHODS}.modelopt:ModelOptNvFp4FusedMoE")
def _modelopt_experts(method: Any, layer: Any) -> Packed:
    return four_bit.from_nvfp4(layer, is_modelopt=True)


@_converts(
    "linear_4bit",
    f"{_METHODS}.modelopt:ModelOptLinearMethod",
    only=lambda _, layer: hasattr(layer, "weight_scale_2"),
)
def _modelopt(method: Any, layer: Any) -> Packed:
    """This method serves all of ModelOpt's formats, of which only NVFP4 has a second scale."""
    require(not getattr(layer, "_retain_weight_for_gather", False), "a weight that the model reads")
    require(not layer.weight_scale.float().isnan().any(), "scales that were not loaded")
    return four_bit.from_nvfp4(layer, is_modelopt=True)


def _unpadded_sizes(
    self: Any,
    hidden_size: int,
    intermediate_size_per_partition: int,
    act_dtype: Any,
    moe_parallel_config: Any,
) -> Any:
    """vLLM would pad the layer for its own kernel. kmint needs only whole groups."""
    if type(self).__name__ not in _MXFP4_METHODS or _why_experts_left(self):
        return NotImplemented
    return hidden_size, intermediate_size_per_partition + -intermediate_size_per_partition % _MXFP4_GROUP


for _name in "GptOssMxfp4MoEMethod", "Mxfp4MoEMethod":
    VLLM.hook("moe_4bit", f"{_METHODS}.mxfp4:{_name}.maybe_roundup_sizes")(_unpadded_sizes)


def _reload_layerwise(config: Any) -> Any:
    """A direct update writes into the freed weights, and fails. A layerwise one loads each layer afresh."""
    return NotImplemented if config.quant_config is None else "kmint's 4-bit weights"


for _op in "linear_4bit", "moe_4bit":
    VLLM.hook(_op, "model_executor.model_loader.reload.direct:direct_reload_refusal")(_reload_layerwise)


def adopt(survey: Survey, module: Any) -> None:
    has_experts = is_a(module, "RoutedExperts") and is_four_bit(module)
    four_bit.adopt(survey, module, _gate_of(module.quant_method)[0] if has_experts else None)
