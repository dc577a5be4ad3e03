"""Attention in which a query's bits depend only on the keys that it sees."""

from typing import Any

import torch
from torch import Tensor

from ._attention_backward import Attention, attention_backward
from ._bridge import Output, apart_from, call, needs_grad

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
        return _attend(query, key, value, mask, causal, scale)[0]
    key, value = apart_from(query, key), apart_from(query, apart_from(key, value))
    result: Tensor = _Attention.apply(query, key, value, mask, causal, scale)  # type: ignore[no-untyped-call]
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
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    log_sums: Output | None = None,
) -> list[Tensor]:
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
        "attention",
        query=query,
        key=key,
        value=value,
        mask=mask,
        out=out,
        causal=causal,
        scale=scale,
        log_sums=log_sums,
    )


class _Attention(torch.autograd.Function):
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
        for_flash = mask is None and query.dtype != torch.float32
        log_sums = (query.shape[:3], torch.float32, query.device) if for_flash else None
        results = _attend(query, key, value, mask, causal, scale, log_sums)
        ctx.save_for_backward(query, key, value, mask, *(results if for_flash else (None, None)))
        ctx.causal, ctx.scale = causal, scale
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask, out, log_sums = ctx.saved_tensors
        inputs = Attention(
            query, key, value, mask, causal=ctx.causal, scale=ctx.scale, out=out, log_sums=log_sums
        )
        return *attention_backward(inputs, grad, ctx.needs_input_grad[3])[:4], None, None
