"""The FP8 quantiser, and what the gate and RMSNorm share with it: results that may be codes and scales."""

from typing import Any

import torch
from torch import Tensor

from ._bridge import call, output, settled, staged
from ._operators import OUTPUTS

GROUP = 128

# A tensor, or FP8 codes and their scales.
Results = Tensor | tuple[Tensor, Tensor]


def widened(scale: Tensor) -> Tensor:
    """A scale in FP32, which holds every 16-bit one exactly. Widening costs a launch."""
    return scale.float() if scale.dtype in (torch.bfloat16, torch.float16) else scale


def result_keywords(
    op: str,
    x: Tensor,
    shape: tuple[int, ...],
    out: Results | None,
    dtype: torch.dtype | None,
    group_size: int | None,
    scale: Tensor | None,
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
        keywords["static_scale"] = widened(scale)
        return keywords
    if group_size is not None and group_size != GROUP:
        raise ValueError(f"{op}: group_size is {group_size}; it must be {GROUP}, or None for whole rows")
    groups = 1 if group_size is None else (shape[-1] + GROUP - 1) // GROUP
    keywords["scales"] = output(op, scales, (*shape[:-1], groups), torch.float32, x)
    return keywords


def run_on_rows(op: str, x: Tensor, keywords: dict[str, Any], **options: Any) -> tuple[Results, list[Tensor]]:
    """Runs an op with `result_keywords`. Returns that result, and all the tensors that were written."""
    if x.dim() <= 3:
        written = call(op, input=x, **keywords, **options)
    else:
        # The kernels walk two leading dimensions, such as tokens and heads.
        outputs = {name: keywords[name] for name in OUTPUTS[op] if name in keywords}
        folded = {**keywords, **{name: staged(out) for name, out in outputs.items()}}
        if "residual" in keywords:
            folded["residual"] = keywords["residual"].flatten(0, -3)
        written = call(op, input=x.flatten(0, -3), **folded, **options)
        written = [settled(out, tensor) for out, tensor in zip(outputs.values(), written, strict=True)]
    if "static_scale" in keywords:
        return (written[0], keywords["static_scale"]), written
    return (written[0], written[1]) if "scales" in keywords else written[0], written


def quantize_fp8(
    x: Tensor,
    *,
    group_size: int | None = None,
    dtype: torch.dtype | None = None,
    scale: Tensor | None = None,
    ue8m0: bool = False,
    out: Results | None = None,
) -> tuple[Tensor, Tensor]:
    """`(codes, scales)` such that `x`, in BF16 or FP16, is about `codes * scales`. It is not differentiable.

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
