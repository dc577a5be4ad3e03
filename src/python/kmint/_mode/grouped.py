"""`_grouped_mm`: a product for each expert."""

import torch
from torch import Tensor

from .._bridge import call
from . import dispatch
from .products import bmm
from .results import FLOATS


def _by_rows(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """`kmint.grouped_matmul`, below autograd."""
    result = (a.shape[0], b.shape[-1]), a.dtype, a.device
    return call("grouped_matmul", a=a, b=b, offsets=offsets, out=result)[0]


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
        return _by_rows(b.mT, a.mT, offsets).mT.contiguous()
    return _by_rows(a, b, offsets)


OPS: dispatch.Ops = {"grouped_mm": {"_grouped_mm": _grouped_mm}}
