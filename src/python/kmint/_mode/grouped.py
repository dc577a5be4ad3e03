"""`_grouped_mm` and `_scaled_grouped_mm`: a product for each expert."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._bridge import call
from . import dispatch
from .products import bmm
from .replay import Replayed
from .results import FLOATS, out_form

_PER_ROW = 1  # in torch.nn.functional.ScalingType
_OTHER_SCALING = "_scaled_grouped_mm with a bias, or with scales that are not per row"


def _by_rows(a: Tensor, b: Tensor, offsets: Tensor, dtype: torch.dtype, **scales: Tensor) -> Tensor:
    """`kmint.grouped_matmul`, below autograd."""
    result = (a.shape[0], b.shape[-1]), dtype, a.device
    return call("grouped_matmul", a=a, b=b, offsets=offsets, out=result, **scales)[0]


def _grouped_mm(
    a: Tensor,
    b: Tensor,
    offsets: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    ranks = a.dim(), b.dim()
    # Two matrices are ragged along K. That is a weight's gradient, which sums over the batch in any case.
    if a.dtype not in FLOATS or ranks == (2, 2):
        return dispatch.HAND_BACK
    if bias is not None or out_dtype not in (None, a.dtype):
        return dispatch.left_to_pytorch("_grouped_mm with a bias or another output dtype")
    if offsets is None:
        return bmm(a, b)
    if ranks == (3, 2):  # ragged along N
        return _by_rows(b.mT, a.mT, offsets, a.dtype).mT.contiguous()
    return _by_rows(a, b, offsets, a.dtype)


def _scaled_grouped_mm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    offsets: Tensor | None = None,
    bias: Tensor | None = None,
    result_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    ranks, dtype = (a.dim(), b.dim()), out_dtype or torch.bfloat16
    if ranks == (2, 2):
        return dispatch.HAND_BACK
    per_row = a_scale.shape == a.shape[:-1] and b_scale.shape == b.mT.shape[:-1]
    if not per_row or a_scale.dtype != torch.float32 or bias is not None or result_scale is not None:
        return dispatch.left_to_pytorch(_OTHER_SCALING)
    a_scale, b_scale = a_scale.unsqueeze(-1), b_scale.unsqueeze(-1)
    if offsets is None:
        result = (*a.shape[:-1], b.shape[-1]), dtype, a.device
        return call("gemm", a=a, b=b, a_scale=a_scale, b_scale=b_scale.mT, out=result, open_shape=True)[0]
    if ranks == (3, 2):
        return _by_rows(b.mT, a.mT, offsets, dtype, a_scale=b_scale, b_scale=a_scale).mT.contiguous()
    return _by_rows(a, b, offsets, dtype, a_scale=a_scale, b_scale=b_scale)


def _scaled_grouped_mm_v2(
    a: Tensor,
    b: Tensor,
    a_scales: Sequence[Tensor],
    a_recipes: Sequence[int],
    a_swizzles: Sequence[int],
    b_scales: Sequence[Tensor],
    b_recipes: Sequence[int],
    b_swizzles: Sequence[int],
    offsets: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    contraction_dims: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    if [*a_recipes, *b_recipes] != [_PER_ROW] * 2 or any([*a_swizzles, *b_swizzles]) or contraction_dims:
        return dispatch.left_to_pytorch(_OTHER_SCALING)
    return _scaled_grouped_mm(a, b, a_scales[0], b_scales[0], offsets, bias, None, out_dtype)


OPS: dispatch.Ops = {
    "grouped_mm": {
        "_grouped_mm": Replayed(_grouped_mm),
        "_grouped_mm.out": out_form(_grouped_mm),
        "_scaled_grouped_mm": Replayed(_scaled_grouped_mm),
        "_scaled_grouped_mm_v2": Replayed(_scaled_grouped_mm_v2),
        "_scaled_grouped_mm_v2.out": out_form(_scaled_grouped_mm_v2),
    }
}
