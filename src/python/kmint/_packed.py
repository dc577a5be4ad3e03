"""4-bit weights, packed once for `linear` and `moe`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._bridge import call, choice, dtype_number
from ._quantize import Scale, as_scale

# The values of kmint_weight_format.
_FORMATS = {"int4": 1, "mxfp4": 3, "nvfp4": 4}
_INT4_ZEROS = 2
# The dtype that the library wants a format's scales in. Checkpoints also hold these bytes under other types.
_FP4_SCALES = {"mxfp4": torch.uint8, "nvfp4": torch.float8_e4m3fn}
_BYTES = {"uint8", "int8", "float4_e2m1fn_x2"}
_SCALE_BYTES = {"mxfp4": {"uint8", "float8_e8m0fnu"}, "nvfp4": {"uint8", "float8_e4m3fn"}}


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """What `pack_weight` returns. `shape` is that of the expanded weight, `[N, K]` or `[E, N, K]`."""

    data: Tensor
    shape: tuple[int, ...]
    format: str
    group_size: int
    has_zeros: bool
    scale_dtype: torch.dtype
    global_scale: Tensor | None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + (0 if self.global_scale is None else self.global_scale.nbytes)

    @property
    def device(self) -> torch.device:
        return self.data.device


def _format_number(name: str, has_zeros: bool) -> int:
    return _INT4_ZEROS if has_zeros else _FORMATS[name]


def format_keywords(op: str, *weights: PackedWeight) -> dict[str, Any]:
    """The members of an op's struct that say how its weights, which must agree, were packed."""
    first = weights[0]
    # One group for all of K may also be one of the other weight's size.
    group = max(weight.group_size if weight.group_size < weight.shape[-1] else 0 for weight in weights)
    for weight in weights:
        kind = weight.format, weight.has_zeros, weight.scale_dtype, weight.group_size
        if kind != (first.format, first.has_zeros, first.scale_dtype, group or weight.shape[-1]):
            raise ValueError(
                f"{op}: the weights differ in format, group size, zero points or the dtype of their scales"
            )
    return {
        "weight_format": _format_number(first.format, first.has_zeros),
        "weight_group": group,
        "weight_scale_dtype": dtype_number(op, "scales", first.scale_dtype),
    }


def _viewed(name: str, tensor: Tensor, accepted: set[str], dtype: torch.dtype) -> Tensor:
    if str(tensor.dtype).removeprefix("torch.") not in accepted:
        raise TypeError(f"pack_weight: {name} is {tensor.dtype}; it must be {' or '.join(sorted(accepted))}")
    return tensor.view(dtype)


def _global_scale(scale: Scale, codes: Tensor) -> Tensor:
    """A copy in FP32, with a shape that the products take."""
    given = as_scale(scale, codes)
    assert given is not None
    experts, rows = codes.shape[:-2], codes.shape[:-1]
    if given.numel() != 1 and given.shape not in (experts, (*experts, 1), rows, (*rows, 1)):
        raise ValueError(
            f"pack_weight: codes is {list(codes.shape)} but global_scale is {list(given.shape)}; "
            f"it must be {list(experts)} or {list(rows)}"
        )
    return given.detach().to(codes.device, torch.float32, copy=True).reshape(given.shape[: len(rows)])


def pack_weight(
    codes: Tensor,
    scales: Tensor,
    *,
    format: str,
    zeros: Tensor | None = None,
    global_scale: Scale | None = None,
) -> PackedWeight:
    """A 4-bit weight for `linear`, or with experts in front, for `moe`. It keeps none of these tensors.

    `codes` is uint8 `[..., N, K / 2]`, with even k in the low nibble, and `scales` is `[..., N, K / group]`.

    `"int4"` is `(code - zero) * scale`, in groups of 32, 64, 128 or all of K. Its scales have the dtype of
    the activations. `zeros` holds 0 to 15 in their shape, and is 8 by default. `"mxfp4"` has E8M0 scales for
    groups of 32. `"nvfp4"` has E4M3 scales for groups of 16, and its `global_scale`, one for each weight or
    for each row, multiplies the FP32 sum.
    """
    choice("pack_weight", "format", format, _FORMATS)
    if zeros is not None and format != "int4":
        raise ValueError(f"pack_weight: zeros is given; {format} has no zero points")
    if global_scale is not None and format != "nvfp4":
        raise ValueError(f"pack_weight: global_scale is given; {format} has none")
    if codes.ndim not in (2, 3) or scales.shape[:-1] != codes.shape[:-1] or not scales.shape[-1]:
        raise ValueError(
            f"pack_weight: codes is {list(codes.shape)} and scales is {list(scales.shape)}; "
            "they must be [N, K / 2] and [N, K / group], perhaps with experts in front"
        )
    *experts, n, k = (*codes.shape[:-1], 2 * codes.shape[-1])
    group_size, cut = divmod(k, scales.shape[-1])
    if cut:
        raise ValueError(
            f"pack_weight: K is {k}, with {scales.shape[-1]} scales in a row; "
            "a weight, or a shard of one, must hold whole groups"
        )
    codes, scales = _viewed("codes", codes, _BYTES, torch.uint8), scales.detach()
    if format in _FP4_SCALES:
        scales = _viewed("scales", scales, _SCALE_BYTES[format], _FP4_SCALES[format])
    if zeros is not None:
        if zeros.numel() and not torch.equal(zeros, zeros.to(torch.uint8).bitwise_and(15).to(zeros.dtype)):
            raise ValueError("pack_weight: zeros must hold whole numbers from 0 to 15")
        zeros = zeros.to(torch.uint8)
    factor = None if global_scale is None else _global_scale(global_scale, codes)

    number = _format_number(format, zeros is not None)
    shape = (*experts, n + -n % 8, _native.packed_row_bytes(number, group_size, k))
    out = shape, torch.uint8, codes.device
    (data,) = call("pack_weight", codes=codes, scales=scales, zeros=zeros, out=out, format=number)
    return PackedWeight(data, (*experts, n, k), format, group_size, zeros is not None, scales.dtype, factor)
