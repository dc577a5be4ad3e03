"""vLLM's choice of experts, where it is a plain top-k of a softmax or a sigmoid."""

from typing import Any

import torch
from torch import Tensor

from ..._route import route
from ..layers import can_route
from ..startup import Survey, is_a
from .engine import LAYERS, VLLM


def _why_left(router: Any, experts: int) -> str | None:
    if router.scoring_func not in ("softmax", "sigmoid"):
        return f"scoring by {router.scoring_func}"
    return None if can_route(experts, router.top_k) else "too many experts"


@VLLM.hook("route", f"{LAYERS}.fused_moe.router.fused_topk_router:FusedTopKRouter._compute_routing")
def _select(
    self: Any,
    hidden_states: Tensor,
    router_logits: Tensor,
    indices_type: torch.dtype | None,
    *,
    input_ids: Tensor | None = None,
) -> Any:
    """As with vLLM's kernel, the tokens that pad a graph's batch choose no expert."""
    from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask

    if _why_left(self, router_logits.shape[-1]):
        return NotImplemented
    weights, experts = route(
        router_logits, self.top_k, scoring=self.scoring_func, renormalize=self.renormalize
    )
    if (is_padding := get_moe_padding_mask(len(experts))) is not None:
        experts.masked_fill_(is_padding.unsqueeze(1), -1)
    return weights, experts


def adopt(survey: Survey, module: Any) -> None:
    if not is_a(module, "MoERunner"):
        return
    router, experts = module.router, module.moe_config.num_logical_experts
    if module.routed_experts.quant_method.is_monolithic:
        survey.leave("route", "inside another backend")
    elif not _select.serves(router):
        survey.leave("route", survey.choice.why_left("route") or type(router).__name__)
    elif reason := _why_left(router, experts):
        survey.leave("route", reason)
    else:
        dtypes = survey.dtype, torch.float32
        survey.take("route", *({"op": "route", "experts": experts, "dtype": dtype} for dtype in dtypes))
