"""`scaled_dot_product_attention`."""

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from .._attention import attention
from . import dispatch
from .results import FLOATS

_LARGEST_HEAD = 256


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
    return attention(query, key, value, mask, causal=causal, scale=scale)


OPS: dispatch.Ops = {"attention": {"scaled_dot_product_attention": dispatch.Composite(_attention)}}
