"""The rotary embedding of queries and keys."""

from typing import Any, overload

import torch
from torch import Tensor

from ._bridge import Output, apart_from, call, copy_back, needs_grad, output, refuse_out


@overload
def rotary(
    query: Tensor,
    key: Tensor,
    positions: Tensor,
    table: Tensor,
    *,
    interleaved: bool = ...,
    out: tuple[Tensor, Tensor] | None = ...,
) -> tuple[Tensor, Tensor]: ...
@overload
def rotary(
    query: Tensor,
    key: None,
    positions: Tensor,
    table: Tensor,
    *,
    interleaved: bool = ...,
    out: tuple[Tensor, None] | None = ...,
) -> tuple[Tensor, None]: ...
def rotary(
    query: Tensor,
    key: Tensor | None,
    positions: Tensor,
    table: Tensor,
    *,
    interleaved: bool = False,
    out: tuple[Tensor, Tensor | None] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`(query, key)`, both `[..., heads, width]`, turned by the angles of each token's position.

    `positions` is int64 or int32, and broadcasts to the leading dimensions. `table` is `rotary_table`'s: FP32
    `[length, rotary_width]`, cosines and then sines. Columns past `rotary_width` are left as they are. A
    position outside the table gives NaN.

    Column i pairs with column i + rotary_width / 2, as in Llama, or with its neighbour if `interleaved`, as
    in GPT-J. The result is computed in FP32 and rounded once. To work in place, pass `out=(query, key)`.
    """
    if query.dim() < 3:
        raise ValueError(f"rotary: query is {list(query.shape)}; it must be [..., tokens, heads, width]")
    leading = query.shape[:-2]
    if key is not None and key.shape[:-2] != leading:
        raise ValueError(
            f"rotary: query is {list(query.shape)} but key is {list(key.shape)}; only their heads may differ"
        )
    if positions.shape != leading:
        sizes = zip(positions.shape[::-1], leading[::-1], strict=False)
        if positions.dim() > len(leading) or any(size != 1 and size != wanted for size, wanted in sizes):
            raise ValueError(
                f"rotary: positions is {list(positions.shape)}; it must broadcast to {list(leading)}"
            )
        positions = positions.expand(leading)
    if positions.dim() > 1:
        positions = positions.flatten()
    if not needs_grad(query, key, table):
        return _turned(query, key, positions, table, interleaved, False, out)
    refuse_out("rotary", out)
    if table.requires_grad:
        raise ValueError("rotary: table requires a gradient; only query and key can be differentiated")
    key = None if key is None else apart_from(query, key)
    turned: tuple[Tensor, Tensor | None] = _Rotary.apply(query, key, positions, table, interleaved, False)  # type: ignore[no-untyped-call]
    return turned


def _as_tokens(x: Tensor) -> Tensor:
    """`x` with leading dimensions that one stride walks. It is copied only if no view does that."""
    return x if x.dim() == 3 else x.flatten(0, -3)


def _token_buffer(out: Output) -> Output:
    """`out` if the kernel can write it, or else a packed stand-in for `copy_back`."""
    if isinstance(out, tuple) or out.dim() == 3 or out.is_contiguous():
        return out
    return out.shape, out.dtype, out.device


def _turned(
    query: Tensor,
    key: Tensor | None,
    positions: Tensor,
    table: Tensor,
    interleaved: bool,
    inverse: bool,
    out: tuple[Tensor, Tensor | None] | None = None,
) -> tuple[Tensor, Tensor | None]:
    given_query, given_key = out or (None, None)
    if key is None and given_key is not None:
        raise ValueError("rotary: out has a tensor for the key, but there is no key")
    query_out = output("rotary", given_query, query.shape, query.dtype, query)
    key_out = None if key is None else output("rotary", given_key, key.shape, key.dtype, key)
    written = call(
        "rotary",
        query=_as_tokens(query),
        key=None if key is None else _as_tokens(key),
        positions=positions,
        table=table,
        query_out=_token_buffer(query_out),
        key_out=None if key_out is None else _token_buffer(key_out),
        interleaved=interleaved,
        inverse=inverse,
    )
    return copy_back(query_out, written[0]), None if key_out is None else copy_back(key_out, written[1])


class _Rotary(torch.autograd.Function):
    """The gradient of a rotation is the rotation by the opposite angle."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor | None,
        positions: Tensor,
        table: Tensor,
        interleaved: bool,
        inverse: bool,
    ) -> tuple[Tensor, Tensor | None]:
        ctx.save_for_backward(positions, table)
        ctx.interleaved, ctx.inverse = interleaved, inverse
        return _turned(query, key, positions, table, interleaved, inverse)

    @staticmethod
    def backward(ctx: Any, grad_query: Tensor, grad_key: Tensor | None) -> tuple[Tensor | None, ...]:
        positions, table = ctx.saved_tensors
        turn_back = _Rotary.apply if needs_grad(grad_query, grad_key) else _turned
        grads = turn_back(grad_query, grad_key, positions, table, ctx.interleaved, not ctx.inverse)
        return *grads, None, None, None, None
