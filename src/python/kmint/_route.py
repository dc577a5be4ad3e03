"""The router of a mixture of experts."""

from typing import Any, Literal

import torch
from torch import Tensor

from ._bridge import as_rows, call, choice, copy_back, needs_grad, output, refuse_out, row_buffer

_SCORINGS = {"softmax": 0, "sigmoid": 1}
_MOST_COLUMNS = 32


def route(
    logits: Tensor,
    k: int,
    *,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    bias: Tensor | None = None,
    groups: int | None = None,
    top_groups: int | None = None,
    renormalize: bool = False,
    scale: float = 1.0,
    shared_experts: int = 0,
    shared_weight: float = 1.0,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Each token's FP32 weights and its `k` int32 experts, best first and equals by lowest index.

    An expert's score is the softmax or the sigmoid of its logit. `bias`, one for each expert, is added to
    the scores for the choice alone. With `groups`, the experts form that many equal groups, and the choice
    is within the `top_groups` best: by their best expert or, with a bias, by the sum of their two best.
    The weights are the chosen scores, divided by their sum if `renormalize`, times `scale`. They are
    differentiable in `logits`.

    `shared_experts` adds that many columns, for experts that every token takes at `shared_weight`. They are
    numbered on from the routed ones.
    """
    if logits.dim() == 0:
        raise ValueError("route: logits is []; it needs a dimension")
    if not 1 <= k <= logits.shape[-1]:  # before it sizes the outputs
        raise ValueError(f"route: k is {k}; it must be from 1 to the number of experts, {logits.shape[-1]}")
    if not 0 <= shared_experts < _MOST_COLUMNS:
        raise ValueError(
            f"route: shared_experts is {shared_experts}; it must be from 0 to {_MOST_COLUMNS - 1}"
        )
    if scale == 0 or shared_weight == 0:  # the library would take it for the default
        raise ValueError(f"route: scale is {scale} and shared_weight is {shared_weight}; neither may be zero")
    options = {
        "scoring": choice("route", "scoring", scoring, _SCORINGS),
        "groups": groups or 0,
        "top_groups": top_groups or 0,
        "renormalize": bool(renormalize),
        "scale": float(scale),
        "shared_experts": shared_experts,
        "shared_weight": float(shared_weight),
    }
    if not needs_grad(logits):
        return _route(logits, k, bias, options, out)
    refuse_out("route", out)
    result: tuple[Tensor, Tensor] = _Route.apply(logits, k, bias, options)  # type: ignore[no-untyped-call]
    return result


def _route(
    logits: Tensor, k: int, bias: Tensor | None, options: dict[str, Any], out: tuple[Tensor, Tensor] | None
) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:-1], k + options["shared_experts"])
    given_weights, given_experts = out or (None, None)
    weights = output("route", given_weights, shape, torch.float32, logits)
    experts = output("route", given_experts, shape, torch.int32, logits)
    written = call(
        "route",
        logits=as_rows(logits),
        bias=bias,
        weights=row_buffer(weights),
        experts=row_buffer(experts),
        **options,
    )
    return copy_back(weights, written[0]), copy_back(experts, written[1])


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, k: int, bias: Tensor | None, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        weights, experts = _route(logits, k, bias, options, None)
        ctx.save_for_backward(logits, experts)
        ctx.mark_non_differentiable(experts)
        ctx.k, ctx.options = k, options
        return weights, experts

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
        logits, experts = ctx.saved_tensors
        sigmoid = ctx.options["scoring"] == _SCORINGS["sigmoid"]
        scores = logits.float().sigmoid() if sigmoid else logits.float().softmax(-1)
        experts = experts[..., : ctx.k].long()
        grad = grad[..., : ctx.k] * ctx.options["scale"]
        if ctx.options["renormalize"]:
            chosen = scores.gather(-1, experts)
            total = chosen.sum(-1, keepdim=True) + 1e-20
            grad = (grad - (grad * chosen).sum(-1, keepdim=True) / total) / total
        grad = torch.zeros_like(scores).scatter(-1, experts, grad) * scores
        grad = grad * (1 - scores) if sigmoid else grad - scores * grad.sum(-1, keepdim=True)
        return grad.to(logits.dtype), None, None, None
