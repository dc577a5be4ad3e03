"""Attention in which a query's bits depend only on the keys that it sees. Its gradients are PyTorch's."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ._bridge import Output, call, needs_grad

# The library reads a scale of zero as the default. This one makes all weights equal too.
_LEAST_SCALE = torch.finfo(torch.float32).smallest_normal


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """`scaled_dot_product_attention` with `enable_gqa=True`, whose bits padding and chunking do not change.

    `query` is `[..., heads, queries, head_size]`, and `key` and `value` are `[..., key_heads, keys, size]`. A
    boolean `mask` is True for a visible key, and any other is added to the scores. `causal` hides from query
    `i` the keys after key `i`, with or without a mask. A query that sees no key gives zeros.
    """
    if not (
        query.dim() == key.dim() == value.dim() == 4 and query.shape[0] == key.shape[0] == value.shape[0]
    ):
        return _broadcast(query, key, value, mask, causal, scale)
    if query.shape[1] == 1:
        query = query.expand(-1, max(key.shape[1], value.shape[1]), -1, -1)
    if mask is not None and mask.dim() < 4:
        mask = _with_rank(mask, 4)
    if not needs_grad(query, key, value, mask):
        return _attend(query, key, value, mask, causal, scale)
    differentiable: Any = torch.ops.kmint.differentiable_attention if is_compiling() else _Attention.apply
    result: Tensor = differentiable(query, key, value, mask, causal, scale)
    return result


def _with_rank(x: Tensor, rank: int) -> Tensor:
    return x[(None,) * (rank - x.dim())]


def _broadcast(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    """Gives the operands one batch dimension, ahead of the heads, and the result the original ones."""
    ranks = query.dim(), key.dim(), value.dim()
    if min(ranks) < 2 or (mask is not None and mask.dim() > max(ranks)):
        raise ValueError(
            f"attention: query, key and value have {ranks} dimensions and mask has "
            f"{0 if mask is None else mask.dim()}; they need at least 2, and mask must not have more"
        )
    rank = max(*ranks, 4)
    query, key, value = (_with_rank(x, rank) for x in (query, key, value))
    batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])

    def folded(x: Tensor) -> Tensor:
        return x.expand(*batch, -1, -1, -1).flatten(0, -4)

    mask = None if mask is None else folded(_with_rank(mask, rank))
    result = attention(folded(query), folded(key), folded(value), mask, causal=causal, scale=scale)
    return result.view((*batch, *result.shape[1:])[-max(ranks) :])


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    batch, heads, queries, _ = query.shape
    size = value.shape[3]
    shape = batch, heads, queries, size
    out: Output = shape, query.dtype, query.device
    if queries > 1 and query.stride(1) < query.stride(2):
        # As from PyTorch's fused kernels, heads that were split from one projection rejoin without a copy.
        out = query.new_empty_strided(shape, (queries * heads * size, size, heads * size, 1))
    if scale is not None and abs(scale) < _LEAST_SCALE:
        scale = _LEAST_SCALE
    return call(
        "attention", query=query, key=key, value=value, mask=mask, out=out, causal=causal, scale=scale
    )[0]


def _pytorch_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    """PyTorch's own, also in batch-invariant mode, with operands that one of its fused kernels takes."""
    if causal and mask is not None:
        later = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool, device=query.device).triu(1)
        mask, causal = mask.masked_fill(later, False if mask.dtype == torch.bool else -torch.inf), False
    if mask is not None and mask.dtype == torch.float32:  # they take a bias only in the operands' dtype
        query, key, value = query.float(), key.float(), value.float()
    # Only its flash kernel is sure to take grouped heads.
    heads = query.shape[1]
    if mask is not None or query.dtype == torch.float32 or key.shape[1::2] != value.shape[1::2]:
        key, value = (
            x.unsqueeze(2).expand(-1, -1, heads // x.shape[1], -1, -1).flatten(1, 2) for x in (key, value)
        )
    result: Tensor = torch.ops.aten.scaled_dot_product_attention.default.decompose(
        query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=bool(key.shape[1] != heads)
    )
    if mask is None:
        return result
    # cuDNN does not give zeros for a query that sees no key, and so would pass on that query's gradient.
    visible = mask if mask.dtype == torch.bool else mask != -torch.inf
    return result.where(visible.any(-1, keepdim=True), 0)


class _Attention(torch.autograd.Function):
    """The backward pass runs PyTorch's attention and differentiates that. So PyTorch picks the kernel, and
    only the inputs are kept for it."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        causal: bool,
        scale: float | None,
    ) -> Tensor:
        ctx.save_for_backward(query, key, value, mask)
        ctx.options = [causal, scale]
        return _attend(query, key, value, mask, causal, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        twice = torch.is_grad_enabled()
        with torch.enable_grad():
            # Views keep the inputs' gradients apart, even where one tensor was passed for several.
            inputs: list[Any] = [None if x is None else x.view_as(x) for x in ctx.saved_tensors] + ctx.options
            result = _pytorch_attention(*inputs).to(grad.dtype)
        wanted = [x for x, needed in zip(inputs, ctx.needs_input_grad, strict=True) if needed]
        grads = iter(torch.autograd.grad(result, wanted, grad, create_graph=twice))
        return tuple(next(grads) if needed else None for needed in ctx.needs_input_grad)


# Dynamo cannot trace a backward pass that calls autograd. It leaves this operator to AOTAutograd, which can.
_LIBRARY = torch.library.Library("kmint", "FRAGMENT")
_LIBRARY.define(
    "differentiable_attention(Tensor query, Tensor key, Tensor value, Tensor? mask, bool causal, "
    "float? scale) -> Tensor"
)
_LIBRARY.impl("differentiable_attention", _Attention.apply, "CompositeImplicitAutograd")
