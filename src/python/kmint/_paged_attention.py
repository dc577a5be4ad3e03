"""Causal attention over a paged cache and over packed sequences, with one set of bits for a token."""

from typing import Any

import torch
from torch import Tensor

from ._attention_backward import Attention, attention_backward
from ._bridge import Output, apart_from, call, needs_grad, output, refuse_out
from ._no_gradient import call_without_gradient


def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    query_starts: Tensor,
    lengths: Tensor,
    *,
    max_queries: int,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    query_tail: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Causal attention for `[tokens, heads, width]` over caches of `[pages, page size, KV heads, width]`.

    Request `r` has the queries from `query_starts[r]` up to `query_starts[r + 1]`, which are the last of its
    `lengths[r]` tokens, and its pages are `page_table[r]`. All three are int32, and only the device reads
    them. `max_queries`, the most of one request, only affects speed. Rows in no request are not written.

    `window` counts the query's own key. `sinks` is one more logit for each head, which has no value.
    `query_tail` holds the query's last columns, such as MLA's rotary ones. `key_scale` and `value_scale` are
    the FP32 scalars of an FP8 cache.
    """
    op = "paged_attention"
    _check_options(op, scale, window)
    return call_without_gradient(
        op,
        op,
        query=query,
        key_cache=key_cache,
        value_cache=value_cache,
        page_table=page_table,
        query_starts=query_starts,
        lengths=lengths,
        out=output(op, out, _shape_of_result(query, value_cache), query.dtype, query),
        sinks=sinks,
        query_tail=query_tail,
        key_scale=key_scale,
        value_scale=value_scale,
        max_queries=max_queries,
        window=window,
        scale=scale,
        softcap=softcap,
    )[0]


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    *,
    max_length: int,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`paged_attention`'s bits for whole sequences, packed as `[tokens, heads, width]`. It is differentiable.

    Sequence `r` is the tokens from `starts[r]` up to `starts[r + 1]`, which is int32 and on the device. None
    may be longer than `max_length`. Rows in no sequence are zeros, or are left as they are in `out`.
    """
    op = "varlen_attention"
    _check_options(op, scale, window)
    if max_length < 1 and query.numel():
        raise ValueError(
            f"{op}: max_length is {max_length}; it must be at least the longest sequence's length"
        )
    options = max_length, scale, window, softcap
    if not needs_grad(query, key, value, sinks):
        return _attend(query, key, value, sinks, starts, *options, out)[0]
    refuse_out(op, out)
    key, value = apart_from(query, key), apart_from(query, apart_from(key, value))
    result: Tensor = _Varlen.apply(query, key, value, sinks, starts, *options)  # type: ignore[no-untyped-call]
    return result


def _check_options(op: str, scale: float | None, window: int | None) -> None:
    """Refuses the zeros that the library would read as defaults."""
    if scale is not None and scale < 1e-18:
        raise ValueError(f"{op}: scale is {scale}; it must be from 1e-18 to 1e18, or None")
    if window is not None and window < 1:
        raise ValueError(f"{op}: window is {window}; it counts the query's own key, so it must be at least 1")


def _shape_of_result(query: Tensor, value: Tensor) -> tuple[int, ...]:
    return *query.shape[:2], value.size(-1)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    starts: Tensor,
    max_length: int,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    out: Tensor | None = None,
    log_sums: Output | None = None,
) -> list[Tensor]:
    op, shape = "varlen_attention", _shape_of_result(query, value)
    # NaN in a padding token's row would reach the next layer's weight gradient.
    result: Output = query.new_zeros(shape) if out is None else output(op, out, shape, query.dtype, query)
    return call(
        op,
        query=query,
        key=key,
        value=value,
        starts=starts,
        out=result,
        sinks=sinks,
        max_length=max_length,
        window=window,
        scale=scale,
        softcap=softcap,
        log_sums=log_sums,
    )


class _Varlen(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        starts: Tensor,
        max_length: int,
        scale: float | None,
        window: int | None,
        softcap: float | None,
    ) -> Tensor:
        log_sums = query.shape[:2][::-1], torch.float32, query.device
        results = _attend(
            query, key, value, sinks, starts, max_length, scale, window, softcap, None, log_sums
        )
        ctx.save_for_backward(query, key, value, sinks, starts, *results)
        ctx.options = scale, max_length, window, softcap
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, starts, *results = ctx.saved_tensors
        inputs = Attention(query, key, value, None, sinks, starts, True, *ctx.options, *results)
        grad_query, grad_key, grad_value, _, grad_sinks = attention_backward(inputs, grad)
        return grad_query, grad_key, grad_value, grad_sinks, None, None, None, None, None
