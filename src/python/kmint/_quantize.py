"""The FP8 quantiser, and what the gate and RMSNorm share with it: results that may be codes and scales."""

from typing import Any

import torch
from torch import Tensor

from ._bridge import copy_back, output, row_buffer
from ._no_gradient import call_without_gradient
from ._operators import OUTPUTS

GROUP = 128  # columns that share a block scale

Scale = Tensor | float

# A tensor, or FP8 codes and their scales.
Results = Tensor | tuple[Tensor, Tensor]


def as_scale(scale: Scale | None, like: Tensor) -> Tensor | None:
    """An FP32 tensor. A number is put on the device of `like`. That, or widening 16 bits, costs a launch."""
    if scale is None:
        return None
    if not isinstance(scale, Tensor):
        return like.new_full((), float(scale), dtype=torch.float32)
    return scale.float() if scale.dtype in (torch.bfloat16, torch.float16) else scale


def dequantized(weight: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """An FP8 `[N, K]` weight times its scales: one, one per row, or one per block."""
    n, k = weight.shape
    if scale.numel() == 1 or scale.shape in ((n,), (n, 1)):
        return weight.float().mul_(scale.reshape(-1, 1)).to(dtype)
    by_column = scale.repeat_interleave(GROUP, 1)[:, :k]
    return weight.float().mul_(by_column.repeat_interleave(GROUP, 0)[:n]).to(dtype)


def result_keywords(
    op: str,
    x: Tensor,
    shape: tuple[int, ...],
    out: Results | None,
    dtype: torch.dtype | None,
    group_size: int | None,
    scale: Scale | None,
    ue8m0: bool,
) -> dict[str, Any]:
    """The keywords for a result of this shape: `out`, or `codes` and what goes with them."""
    if not shape:
        raise ValueError(f"{op}: x is []; it needs a dimension")
    codes, scales = out if isinstance(out, (tuple, list)) else (out, None)
    wanted = dtype or (x if codes is None else codes).dtype
    if wanted == x.dtype and op != "quantize_fp8":
        if scales is not None or group_size is not None or scale is not None or ue8m0:
            raise ValueError(f"{op}: scales, group_size and ue8m0 need an FP8 out_dtype; it is {wanted}")
        return {"out": output(op, codes, shape, wanted, x)}
    keywords: dict[str, Any] = {"codes": output(op, codes, shape, wanted, x), "ue8m0": ue8m0}
    if scale is not None:
        if group_size is not None or scales is not None:
            raise ValueError(f"{op}: a static scale is given, so there are no groups, and no scales to write")
        keywords["static_scale"] = as_scale(scale, x)
        return keywords
    if group_size is not None and group_size != GROUP:
        raise ValueError(f"{op}: group_size is {group_size}; it must be {GROUP}, or None for whole rows")
    groups = 1 if group_size is None else (shape[-1] + GROUP - 1) // GROUP
    keywords["scales"] = output(op, scales, (*shape[:-1], groups), torch.float32, x)
    return keywords


def run_on_rows(op: str, x: Tensor, keywords: dict[str, Any], **options: Any) -> tuple[Results, list[Tensor]]:
    """Runs an op with `result_keywords`. Returns that result, and all the tensors that were written."""
    if x.dim() <= 3:
        written = call_without_gradient(op, op, input=x, **keywords, **options)
    else:
        # The kernels walk two leading dimensions, such as tokens and heads.
        outputs = {name: keywords[name] for name in OUTPUTS[op] if name in keywords}
        folded = {**keywords, **{name: row_buffer(out) for name, out in outputs.items()}}
        if "residual" in keywords:
            folded["residual"] = keywords["residual"].flatten(0, -3)
        written = call_without_gradient(op, op, input=x.flatten(0, -3), **folded, **options)
        written = [copy_back(out, tensor) for out, tensor in zip(outputs.values(), written, strict=True)]
    if "static_scale" in keywords:
        return (written[0], keywords["static_scale"]), written
    return (written[0], written[1]) if "scales" in keywords else written[0], written


def quantize_fp8(
    x: Tensor,
    *,
    group_size: int | None = None,
    dtype: torch.dtype | None = None,
    scale: Scale | None = None,
    ue8m0: bool = False,
    out: Results | None = None,
) -> tuple[Tensor, Tensor]:
    """`(codes, scales)` such that `x` is about `codes * scales`. Neither has a gradient.

    There is one FP32 scale per row, `[..., 1]`, or with `group_size=128` one per group of that many columns,
    `[..., ceil(K / 128)]`. `ue8m0` rounds them up to powers of two. A static `scale`, `[]` or `[1]`, is used
    and returned in their place, and values beyond its range saturate.

    `dtype` is that of the codes: `out`'s if it is given, else `float8_e4m3fn`. `out` is both results, or the
    codes alone.
    """
    if out is None:
        dtype = dtype or torch.float8_e4m3fn
    keywords = result_keywords("quantize_fp8", x, tuple(x.shape), out, dtype, group_size, scale, ue8m0)
    keywords["out"] = keywords.pop("codes")
    codes, scales = run_on_rows("quantize_fp8", x, keywords)[0]
    return codes, scales
