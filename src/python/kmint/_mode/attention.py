"""`scaled_dot_product_attention`, and the two paths in PyTorch that go around it."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .._attention import attention
from .._bridge import needs_grad
from . import dispatch
from .replay import Replayed
from .results import FLOATS

_LARGEST_HEAD = 256


_replayed_attention = Replayed(attention).call


def _attention(
    plain: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if query.dtype not in FLOATS or 0 in (query.numel(), key.numel(), value.numel()):
        return dispatch.HAND_BACK
    if dropout:
        return dispatch.left_to_pytorch("attention with dropout")
    if max(query.shape[-1], value.shape[-1]) > _LARGEST_HEAD:
        return dispatch.left_to_pytorch(f"attention with a head size above {_LARGEST_HEAD}")
    if forward_ad._current_level >= 0 or (not plain and torch._C._are_functorch_transforms_active()):
        return dispatch.left_to_pytorch("attention under torch.func or forward-mode differentiation")
    if not plain and is_traceable_wrapper_subclass(query):
        return dispatch.left_to_pytorch(f"attention of a {type(query).__name__}")
    if not enable_gqa and min(query.dim(), key.dim()) > 2:
        heads = query.shape[-3], key.shape[-3]
        if heads[0] != heads[1] and 1 not in heads:
            raise ValueError(f"query and key have {heads} heads; without enable_gqa they must be equal")
    attend = _replayed_attention if plain and not needs_grad(query, key, value, mask) else attention
    return attend(query, key, value, mask, causal=causal, scale=scale)


def without_shortcuts() -> ExitStack:
    """Makes `nn.MultiheadAttention`, `nn.TransformerEncoder` and `causal_lower_right` use routed ops."""
    from torch.nn.attention.bias import CausalBias, CausalVariant  # it imports the compiler, which is slow

    original = vars(CausalBias)["_dispatch"]

    def with_mask(
        query: Tensor, key: Tensor, value: Tensor, attn_mask: Any, *args: Any, **keywords: Any
    ) -> Any:
        is_causal = args[1] if len(args) > 1 else keywords.get("is_causal")
        if (
            attn_mask.variant == CausalVariant.UPPER_LEFT
            or attn_mask.seq_len_q == attn_mask.seq_len_kv
            or is_causal
        ):
            return original.__func__(query, key, value, attn_mask, *args, **keywords)
        mask = attn_mask._materialize(query.device)
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, *args, **keywords)

    undo = ExitStack()
    undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    undo.callback(setattr, CausalBias, "_dispatch", original)
    torch.backends.mha.set_fastpath_enabled(False)
    CausalBias._dispatch = staticmethod(with_mask)  # type: ignore[method-assign]
    return undo


OPS: dispatch.Ops = {"attention": {"scaled_dot_product_attention": dispatch.Composite(_attention)}}
