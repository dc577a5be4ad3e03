"""FP8 products and the quantiser. Neither is differentiable."""

from typing import Literal

import torch
from torch import Tensor

from ._bridge import as_rows, call, choice, output, settled, staged
from ._matmul import batched_shape

_GROUP = 128
_SCALE_LAYOUTS = {None: 0, "nk": 1, "kn": 2}


def widened(scale: Tensor) -> Tensor:
    """A scale in FP32, which holds every 16-bit one exactly. Widening costs a launch."""
    return scale.float() if scale.dtype in (torch.bfloat16, torch.float16) else scale


def bmm_fp8(
    A: Tensor,  # noqa: N803
    B: Tensor,  # noqa: N803
    A_scale: Tensor,  # noqa: N803
    B_scale: Tensor,  # noqa: N803
    dtype: torch.dtype,
    out: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    open_shape: bool = False,
    b_scale_layout: Literal["nk", "kn"] | None = None,
) -> Tensor:
    """The scaled product of FP8 `[batch, M, K]` and `[batch, K, N]` in `dtype`. A batch may be left out.

    The scales are tensors, read on the device at each launch. Their shapes say what they apply to:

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
    return call(
        "gemm",
        a=A,
        b=B,
        out=target,
        bias=bias,
        a_scale=widened(A_scale),
        b_scale=widened(B_scale),
        b_scale_layout=choice("bmm_fp8", "b_scale_layout", b_scale_layout, _SCALE_LAYOUTS),
        open_shape=open_shape,
    )[0]


def quantize_fp8(
    x: Tensor,
    *,
    group_size: int | None = None,
    dtype: torch.dtype | None = None,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """`(codes, scales)` such that `x`, in BF16 or FP16, is about `codes * scales`.

    There is one FP32 scale per row, `[..., 1]`, or with `group_size=128` one per group of that many columns,
    `[..., ceil(K / 128)]`. `dtype` is that of the codes: `out`'s if it is given, else `float8_e4m3fn`.
    """
    shape = tuple(x.shape)
    if not shape:
        raise ValueError("quantize_fp8: x is []; it needs a dimension")
    if group_size is not None and group_size != _GROUP:
        raise ValueError(
            f"quantize_fp8: group_size is {group_size}; it must be {_GROUP}, or None for whole rows"
        )
    groups = 1 if group_size is None else (shape[-1] + _GROUP - 1) // _GROUP
    given_codes, given_scales = out or (None, None)
    codes = output("quantize_fp8", given_codes, shape, dtype if out else dtype or torch.float8_e4m3fn, x)
    scales = output("quantize_fp8", given_scales, (*shape[:-1], groups), torch.float32, x)
    if len(shape) <= 3:
        written = call("quantize_fp8", input=x, out=codes, scales=scales)
    else:
        written = call("quantize_fp8", input=as_rows(x), out=staged(codes), scales=staged(scales), fold=True)
    return settled(codes, written[0]), settled(scales, written[1])
