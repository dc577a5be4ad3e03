"""vLLM's mixtures of experts. kmint runs in place of its Triton experts, and vLLM still routes the tokens."""

from typing import Any

import torch
from torch import Tensor

from ..layers import ACTIVATIONS, BLOCK, HALF, Experts, is_four_bit
from ..startup import Survey, is_a
from .engine import LAYERS, VLLM

_MOE = f"{LAYERS}.fused_moe"
_TRITON = f"{_MOE}.experts.triton_moe:TritonExperts"


def _name_of(activation: Any) -> str:
    """kmint's name for it, which may be none of `ACTIVATIONS`."""
    return "gpt_oss" if activation.value == "swigluoai" else str(activation.value)


def _triton_first(backends: list[Any], config: Any) -> list[Any]:
    """Makes Triton's experts the default where kmint can take their place. `--moe-backend` overrides it."""
    if _name_of(config.activation) not in ACTIVATIONS or config.swiglu_limit is not None:
        return backends
    return sorted(backends, key=lambda backend: backend.name != "TRITON")


@VLLM.hook("moe", f"{_MOE}.oracle.unquantized:_get_priority_backends")
def _backends(moe_config: Any) -> list[Any]:
    return _triton_first(_backends.original(moe_config), moe_config)


@VLLM.hook("moe", f"{_MOE}.oracle.fp8:_get_priority_backends")
def _fp8_backends(moe_config: Any, weight_key: Any, activation_key: Any) -> list[Any]:
    backends: list[Any] = _fp8_backends.original(moe_config, weight_key, activation_key)
    if moe_config.moe_parallel_config.use_all2all_kernels:
        return backends
    return _triton_first(backends, moe_config)


@VLLM.hook("moe", f"{_MOE}.experts.fallback:FallbackExperts.__init__")
def _pair_of_kernels(self: Any, experts: Any, fallback_experts: Any) -> Any:
    """This class picks one of two kernels by the batch's size, and quantises the input for both. So both
    stay vLLM's."""
    experts.kmint_is_paired = fallback_experts.kmint_is_paired = True
    return NotImplemented


def _why_kernel_left(kernel: Any) -> str | None:
    if type(kernel).__name__ != "TritonExperts":
        return type(kernel).__name__
    if getattr(kernel, "kmint_is_paired", False):
        return "FallbackExperts"
    if kernel._lora_context is not None:
        return "LoRA"
    if kernel.defer_finalize or kernel.post_gemm2_hook is not None:
        return "a sum of the model's own"
    if kernel.activation_config.clamp_limit is not None:
        return "a clamped activation"
    if kernel.quant_dtype is not None and kernel.moe_config.moe_parallel_config.use_all2all_kernels:
        return "quantised all-to-all dispatch"
    return None


def local_experts(chosen: Tensor, expert_map: Tensor | None) -> Tensor:
    """The choices by this rank's numbers. Other ranks' experts, and those of padding tokens, are -1."""
    return chosen if expert_map is None else torch.where(chosen < 0, -1, expert_map[chosen])


def _layer_of(kernel: Any, gate_up: Tensor, down: Tensor, activation: Any) -> Experts:
    scales, static = (kernel.w1_scale, kernel.w2_scale), (kernel.a1_scale, kernel.a2_scale)
    return Experts(gate_up, down, *scales, _name_of(activation), *static)


@VLLM.hook("moe", f"{_TRITON}.expects_unquantized_inputs")
def _quantizes_itself(self: Any) -> Any:
    """True: kmint quantises the input itself. vLLM's `apply` honours this too, so a fallback still works."""
    fp8 = self.quant_config.use_fp8_w8a8 and self.block_shape in (None, [BLOCK, BLOCK])
    return True if fp8 and not _why_kernel_left(self) else NotImplemented


@VLLM.hook("moe", f"{_TRITON}.apply")
def _apply(
    self: Any,
    output: Tensor,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    activation: Any,
    global_num_experts: int,
    expert_map: Tensor | None,
    a1q_scale: Tensor | None,
    a2_scale: Tensor | None,
    workspace13: Tensor,
    workspace2: Tensor,
    expert_tokens_meta: Any,
    apply_router_weight_on_input: bool,
) -> Any:
    if hidden_states.dtype not in HALF or apply_router_weight_on_input or _why_kernel_left(self):
        return NotImplemented
    layer = _layer_of(self, w1, w2, activation)
    if layer.why_left():
        return NotImplemented
    layer.apply(
        hidden_states,
        topk_weights,
        local_experts(topk_ids, expert_map),
        gate_up_bias=self.w1_bias,
        down_bias=self.w2_bias,
        all_experts=max(global_num_experts, 0),
        out=output,
    )
    return None


def adopt(survey: Survey, module: Any) -> None:
    if not is_a(module, "RoutedExperts") or is_four_bit(module):
        return
    method = module.quant_method
    if reason := survey.choice.why_left("moe"):
        survey.leave("moe", reason)
        return
    if getattr(method, "moe_kernel", None) is None:
        survey.leave("moe", type(method).__name__)
        return
    kernel = method.moe_kernel.fused_experts
    if reason := "another weighting" if module.apply_router_weight_on_input else _why_kernel_left(kernel):
        survey.leave("moe", reason)
        return
    layer = _layer_of(kernel, module.w13_weight, module.w2_weight, module.activation)
    if reason := layer.why_left():
        survey.leave("moe", reason)
    else:
        survey.take("moe", layer.entry(survey.dtype))
