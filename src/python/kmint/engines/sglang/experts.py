"""SGLang's mixtures of experts: the choice of experts, and the layer of its Triton runner."""

from typing import Any

import torch
from torch import Tensor

from ..._route import route
from ..layers import ACTIVATIONS, HALF, Experts, can_route, is_four_bit
from ..startup import Survey, is_a
from .engine import SGLANG


def _groups_of(config: Any) -> int | None:
    return config.num_expert_group if config.use_grouped_topk and config.num_expert_group > 1 else None


def _scoring_of(config: Any) -> Any:
    """With groups and a bias, SGLang takes the sigmoid whatever the config says."""
    return (
        "sigmoid" if config.use_grouped_topk and config.correction_bias is not None else config.scoring_func
    )


def _why_routing_left(config: Any, experts: int) -> str | None:
    from sglang.srt.layers.moe.topk import has_per_rank_fused_shared_slots, routing_simulation_enabled

    scoring, shared = _scoring_of(config), config.num_shared_topk_slots
    if config.custom_routing_function or config.fused_gate_packed_ids or routing_simulation_enabled():
        return "a function of its own"
    if scoring != "sigmoid" and (scoring != "softmax" or config.correction_bias is not None):
        return f"scoring by {scoring}"
    if shared and (shared > 1 or not config.use_grouped_topk or has_per_rank_fused_shared_slots(shared)):
        return "its slots for shared experts"
    if not can_route(experts, config.top_k, _groups_of(config)):
        return "too many experts"
    return None


@SGLANG.hook("route", "srt.layers.moe.topk:select_experts", tested_source="88beb8821ea0")
def _select(
    hidden_states: Tensor,
    router_logits: Tensor,
    topk_config: Any,
    *,
    layer_id: int | None = None,
    num_token_non_padded: Tensor | None = None,
    expert_location_dispatch_info: Any = None,
    dynamic_expert_bias: Tensor | None = None,
    router_logits_partials: Tensor | None = None,
) -> Any:
    from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
    from sglang.srt.eplb.expert_location_dispatch import transform_select_experts_inputs
    from sglang.srt.layers.moe.topk import (
        StandardTopKOutput,
        _post_process_topk_ids,
        _resolve_dp_real_rows,
        capture_routed_experts_if_allowed,
        fused_shared_expert_weight,
    )

    config, placement = topk_config, expert_location_dispatch_info
    if dynamic_expert_bias is not None or router_logits_partials is not None:
        return NotImplemented
    if _why_routing_left(config, router_logits.shape[-1]):
        return NotImplemented
    logits, bias = transform_select_experts_inputs(router_logits, config.correction_bias, placement)
    shared, groups = config.num_shared_topk_slots, _groups_of(config)
    scale, scaled_here = config.routed_scaling_factor, bool(config.apply_routed_scaling_factor_on_output)
    weights, experts = route(
        logits,
        config.top_k - shared,
        scoring=_scoring_of(config),
        bias=bias,
        groups=groups,
        top_groups=config.topk_group if groups else None,
        renormalize=config.renormalize,
        scale=scale if scaled_here and scale else 1.0,
        shared_experts=shared,
        shared_weight=fused_shared_expert_weight(routed_scaling_factor=scale, fused_in_topk=scaled_here),
    )

    real_rows = _resolve_dp_real_rows()
    adjustments = placement, num_token_non_padded, real_rows, config.fused_shared_experts_scaling_factor
    if any(adjustment is not None for adjustment in adjustments):
        experts, weights, recorded = _post_process_topk_ids(
            experts,
            weights,
            config,
            logits,
            layer_id,
            num_token_non_padded,
            placement,
            dp_real_rows=real_rows,
        )
    else:  # that function would change nothing, but copy the choices
        capture_routed_experts_if_allowed(config, layer_id, experts)
        recorded = experts[:, :-shared] if shared else experts
    if recorded is not None:
        get_global_expert_distribution_recorder().on_select_experts(topk_ids=recorded)
    return StandardTopKOutput(weights, experts, logits)


def gate_of(config: Any) -> tuple[str, float | None]:
    """kmint's name for an expert layer's activation, and its limit. It may be none of `ACTIVATIONS`."""
    alpha, limit = config.gemm1_alpha, config.gemm1_clamp_limit
    if alpha is None and limit is None and config.swiglu_limit is None:
        return config.activation, None
    if config.activation == "silu" and alpha == 1.702 and config.gate_up_interleaved:
        return "gpt_oss", limit
    if config.activation == "silu" and alpha is None and limit is None:
        return "clamped_silu", config.swiglu_limit
    return "with another clamp", None


def why_config_left(config: Any) -> str | None:
    if config.no_combine or config.apply_router_weight_on_input:
        return "another weighting"
    activation, _ = gate_of(config)
    return None if activation in ACTIVATIONS else f"activation {activation}"


def _why_layer_left(layer: Experts, config: Any, interleaved: bool) -> str | None:
    return why_config_left(config) or ("interleaved weights" if interleaved else layer.why_left())


@SGLANG.hook("moe", "srt.layers.moe.moe_runner.triton_utils.fused_moe:fused_experts")
def _layer(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_output: Any,
    moe_runner_config: Any,
    b1: Tensor | None = None,
    b2: Tensor | None = None,
    use_fp8_w8a8: bool = False,
    use_int8_w8a8: bool = False,
    use_int8_w8a16: bool = False,
    use_int4_w4a16: bool = False,
    per_channel_quant: bool = False,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    w1_zp: Tensor | None = None,
    w2_zp: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    block_shape: list[int] | None = None,
    a1_q: Tensor | None = None,
    fuse_swiglu_interleaved: bool = False,
    w2_block_shape: list[int] | None = None,
) -> Any:
    """The weights' dtype and the shapes of their scales say all that the flags do."""
    config = moe_runner_config
    activation, limit = gate_of(config)
    layer = Experts(w1, w2, w1_scale, w2_scale, activation, a1_scale, a2_scale)
    if hidden_states.dtype not in HALF or _why_layer_left(layer, config, fuse_swiglu_interleaved):
        return NotImplemented
    weights, experts, _ = topk_output
    return layer.apply(
        hidden_states,
        weights,
        experts,
        gate_up_bias=b1,
        down_bias=b2,
        limit=limit,
        scale=config.routed_scaling_factor or 1.0,
        all_experts=config.num_experts or 0,
        out=hidden_states if config.inplace else None,
    )


def _adopt_layer(survey: Survey, module: Any) -> None:
    method = getattr(module, "scheme", None) or module.quant_method
    runner = getattr(method, "runner", None)
    if runner is None or not runner.runner_backend.is_triton() or not hasattr(module, "w13_weight"):
        survey.leave("moe", runner.runner_backend.value if runner else type(method).__name__)
        return
    if runner.fused_func is None:
        survey.leave("moe", "LoRA or all-to-all dispatch")
        return
    gate_up_scale, down_scale = (
        getattr(module, f"{name}_scale_inv", getattr(module, f"{name}_scale", None))
        for name in ("w13_weight", "w2_weight")
    )
    config = module.moe_runner_config
    static = (getattr(module, name, None) for name in ("w13_input_scale", "w2_input_scale"))
    layer = Experts(
        module.w13_weight, module.w2_weight, gate_up_scale, down_scale, gate_of(config)[0], *static
    )
    if reason := _why_layer_left(layer, config, getattr(method, "w13_swiglu_interleaved", False)):
        survey.leave("moe", reason)
    else:
        survey.take("moe", layer.entry(survey.dtype))


def _adopt_routing(survey: Survey, config: Any, experts: int) -> None:
    if config.output_format is not None and config.output_format.name != "STANDARD":
        survey.leave("route", "inside another runner")
    elif reason := _why_routing_left(config, experts):
        survey.leave("route", reason)
    else:
        entry = {"op": "route", "experts": experts, "groups": _groups_of(config)}
        entries = ({**entry, "dtype": dtype} for dtype in (survey.dtype, torch.float32))
        survey.take("route", *entries, through=_select)


def adopt(survey: Survey, module: Any) -> None:
    if is_a(module, "FusedMoE") and not is_four_bit(module):
        _adopt_layer(survey, module)
    topk, experts = (module._modules.get(name) for name in ("topk", "experts"))
    if is_a(topk, "TopK") and is_a(experts, "FusedMoE"):
        # The layer also counts shared and redundant experts, which the router does not score.
        router = getattr(module._modules.get("gate") or module._modules.get("router"), "weight", None)
        _adopt_routing(survey, topk.topk_config, experts.num_experts if router is None else len(router))
