"""`_scaled_mm`: FP8 products. kmint has one way to accumulate, so `use_fast_accum` changes nothing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._bridge import call
from .._fp8 import SCALE_LAYOUTS
from . import dispatch
from .products import is_open_layer, scaled_sum
from .replay import Replayed
from .results import FLOATS, in_place_form, out_form, returned

_BLOCK = 128

# Values of torch.nn.functional.ScalingType, for both operands: per tensor, per row, and 1x128 with 128x128.
_RECIPES = ([0, 0], [1, 1], [4, 5])

_OTHER_SCALING = "_scaled_mm with scales that are not per tensor, per row, or 1x128 with 128x128"


def _b_scale_for_kmint(a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> Tensor | None:
    """None for a kind of scaling that kmint lacks."""
    if a_scale.dtype != torch.float32 or b_scale.dtype != torch.float32:
        return None
    (m, k), (_, n) = a.shape, b.shape
    if (a_scale.numel() == 1 or a_scale.shape == (m, 1)) and (
        b_scale.numel() == 1 or b_scale.shape == (1, n)
    ):
        return b_scale
    k_blocks, n_blocks = -(-k // _BLOCK), -(-n // _BLOCK)
    # cuBLAS pads the K blocks of b's scales to a multiple of 4, and PyTorch takes them with or without that.
    shapes = (k_blocks, n_blocks), (-(-k_blocks // 4) * 4, n_blocks)
    return b_scale[:k_blocks] if a_scale.shape == (m, k_blocks) and b_scale.shape in shapes else None


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    bias: Tensor | None = None,
    result_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    weight_scale = _b_scale_for_kmint(a, b, a_scale, b_scale)
    if weight_scale is None:
        return dispatch.left_to_pytorch(_OTHER_SCALING)
    dtype = out_dtype or (a if out is None else out).dtype
    if result_scale is not None and dtype not in FLOATS:  # PyTorch's versions differ in whether they apply it
        return dispatch.left_to_pytorch("_scaled_mm with a scale for an FP8 result")
    if bias is not None:
        bias = bias.reshape(-1)
    wide = dtype if dtype in FLOATS else torch.float32
    (result,) = call(
        "gemm",
        a=a,
        b=b,
        out=((len(a), b.shape[1]), wide, a.device),
        bias=bias,
        a_scale=a_scale,
        b_scale=weight_scale,
        b_scale_layout=SCALE_LAYOUTS["kn"],
        open_shape=is_open_layer(*b.shape),
    )
    if wide != dtype:  # an FP8 result saturates
        largest = torch.finfo(dtype).max
        result = result.clamp_(-largest, largest).to(dtype)
    return returned(result, out)


def _scaled_mm_v2(
    a: Tensor,
    b: Tensor,
    a_scales: Sequence[Tensor],
    a_recipes: Sequence[int],
    a_swizzles: Sequence[int],
    b_scales: Sequence[Tensor],
    b_recipes: Sequence[int],
    b_swizzles: Sequence[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dims: Sequence[int] = (),
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    if (
        [*a_recipes, *b_recipes] not in _RECIPES
        or any([*a_swizzles, *b_swizzles])
        or list(contraction_dims) not in ([], [1, 0])
    ):
        return dispatch.left_to_pytorch(_OTHER_SCALING)
    return _scaled_mm(a, b, a_scales[0], b_scales[0], bias, None, out_dtype, out=out)


def _scaled_addmm(
    term: Tensor,
    a: Tensor,
    b: Tensor,
    *scaling: Any,
    beta: float = 1,
    alpha: float = 1,
    use_fast_accum: bool = False,
) -> Tensor:
    """`scaling` is each operand's scales, recipes and swizzles, and perhaps the dimensions to contract."""
    if term.dtype not in FLOATS or alpha == 0:  # that leaves no product to compute
        return dispatch.HAND_BACK
    arguments: list[Any] = [*scaling[:6], None, torch.float32, *scaling[6:]]
    total = _scaled_mm_v2(a, b, *arguments)
    return total if total is dispatch.HAND_BACK else scaled_sum(total, alpha, term, beta).to(term.dtype)


OPS: dispatch.Ops = {
    "scaled_mm": {
        "_scaled_mm": Replayed(_scaled_mm),
        "_scaled_mm.out": _scaled_mm,
        "_scaled_mm_v2": Replayed(_scaled_mm_v2),
        "_scaled_mm_v2.out": _scaled_mm_v2,
        "_scaled_addmm": _scaled_addmm,
        "_scaled_addmm.out": out_form(_scaled_addmm),
        "_scaled_addmm_": in_place_form(_scaled_addmm),
    }
}
