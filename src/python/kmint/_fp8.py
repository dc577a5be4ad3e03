"""FP8 products, which are not differentiable."""

from typing import Literal

import torch
from torch import Tensor

from ._bridge import choice, output
from ._matmul import batched_shape
from ._no_gradient import call_without_gradient
from ._quantize import Scale, as_scale

SCALE_LAYOUTS = {None: 0, "nk": 1, "kn": 2}


def bmm_fp8(
    A: Tensor,  # noqa: N803
    B: Tensor,  # noqa: N803
    A_scale: Scale,  # noqa: N803
    B_scale: Scale,  # noqa: N803
    dtype: torch.dtype,
    out: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    open_shape: bool = False,
    b_scale_layout: Literal["nk", "kn"] | None = None,
) -> Tensor:
    """The scaled product of FP8 `[batch, M, K]` and `[batch, K, N]` in `dtype`. A batch may be left out.

    A scale is a number, or a tensor that the device reads at each launch. Its shape says what it applies to:

        per tensor         [] or [1]            [] or [1]
        per row, column    [M] or [M, 1]        [N], [1, N] or [N, 1]
        per block          [M, ceil(K / 128)]   [ceil(N / 128), ceil(K / 128)], or its transpose

    Those with two dimensions may have a batch in front. Where B's are square, and their strides leave a
    doubt, `b_scale_layout` must be `"nk"`, as in a checkpoint, or `"kn"`, as for `torch._scaled_mm`.
    """
    a_shape, b_shape = tuple(A.shape), tuple(B.shape)
    if not (2 <= len(a_shape) <= 3 and 2 <= len(b_shape) <= 3):
        raise ValueError(
            f"bmm_fp8: A is {list(a_shape)} and B is {list(b_shape)}; each needs 2 or 3 dimensions"
        )
    target = output("bmm_fp8", out, batched_shape(a_shape, b_shape), dtype, A)
    return call_without_gradient(
        "bmm_fp8",
        "gemm",
        a=A,
        b=B,
        out=target,
        bias=bias,
        a_scale=as_scale(A_scale, A),
        b_scale=as_scale(B_scale, A),
        b_scale_layout=choice("bmm_fp8", "b_scale_layout", b_scale_layout, SCALE_LAYOUTS),
        open_shape=open_shape,
    )[0]
