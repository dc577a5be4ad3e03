"""Convolutions, as matrix products.

An output element is the product of a filter and a patch of the input, with K in one order for every layout:
by position in the filter, and then by channel. The kernel wants channels last, so other operands are copied
first. A pointwise convolution without a bias is an ordinary product where its layout allows.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._bridge import call
from . import dispatch
from .replay import Replayed
from .results import FLOATS

_AXES = "depth", "height", "width"
_PACKET_BYTES = 16
_BUFFER_BYTES = 1 << 28  # a transposed convolution takes a batch in slices whose terms fit in this
_LEAST_PLANE = 32  # an image with fewer pixels would leave most of a tile empty


class _Geometry(NamedTuple):
    """Each member has one number for each spatial dimension."""

    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    def is_pointwise(self) -> bool:
        return max(*self.kernel, *self.stride) == 1 and not any(self.padding)

    def spans(self) -> list[int]:
        return [(taps - 1) * step + 1 for taps, step in zip(self.kernel, self.dilation, strict=True)]

    def padded(self, sizes: Sequence[int]) -> list[int]:
        return [size + 2 * pad for size, pad in zip(sizes, self.padding, strict=True)]

    def interior(self, sizes: Sequence[int]) -> tuple[slice, ...]:
        """Indexes the pixels that are not padding, in `[batch, *padded sizes, ...]`."""
        return slice(None), *(slice(pad, pad + size) for pad, size in zip(self.padding, sizes, strict=True))


def _multiply(a: Tensor, b: Tensor, out: Tensor) -> None:
    call("gemm", a=a, b=b, out=out, open_shape=True)


def _is_aligned(x: Tensor) -> bool:
    """Whether every row is contiguous, and starts and ends at a multiple of 16 bytes."""
    *strides, last = x.stride()
    counts = [x.shape[-1], *(stride for size, stride in zip(x.shape, strides, strict=False) if size > 1)]
    return (
        last == 1 and math.gcd(x.data_ptr(), *(count * x.itemsize for count in counts)) % _PACKET_BYTES == 0
    )


def _by_pixel(x: Tensor, groups: int) -> Tensor:
    """`[batch, channels, *sizes]` as `[batch, pixels, groups, channels]`. It is a view if there is one."""
    return x.reshape(len(x), groups, x.shape[1] // groups, -1).permute(0, 3, 1, 2)


def _packed(x: Tensor) -> Tensor:
    """`x`, contiguous and aligned. Zeros fill its last dimension to a multiple of 16 bytes."""
    if x.is_contiguous() and _is_aligned(x):
        return x
    *leading, channels = x.shape
    shape = *leading, channels + -channels % (_PACKET_BYTES // x.itemsize)
    if x.is_contiguous():  # the kernel's tiles span only two dimensions
        rows = x.view(-1, channels)
        return call("copy", input=rows, out=((len(rows), shape[-1]), x.dtype, x.device))[0].view(shape)
    return call("copy", input=x, out=(shape, x.dtype, x.device))[0]


def _direct(
    x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, geometry: _Geometry, result: Tensor
) -> None:
    images, out = _by_pixel(x, groups), _by_pixel(result, groups)
    filters = _packed(_by_pixel(weight, 1)).view(groups, len(weight) // groups, -1)
    is_product = groups == 1 and bias is None and geometry.is_pointwise()
    planes = images[:, :, 0].mT
    has_planes = out.stride(1) == 1 and planes.shape[2] >= _LEAST_PLANE and _is_aligned(planes)
    if is_product and has_planes and planes.shape[1] == filters.shape[2]:
        _multiply(filters, planes, out[:, :, 0].mT)
        return
    images = images if _is_aligned(images) else _packed(images)
    if is_product and images.is_contiguous() and out.is_contiguous():
        _multiply(images.flatten(0, 2), filters[0].T, out.flatten(0, 2))
        return
    axes = zip(_AXES[-len(geometry.kernel) :], x.shape[2:], *geometry, strict=True)
    members = {
        f"{axis}_{member}": value
        for axis, *values in axes
        for member, value in zip(("size", "taps", "stride", "padding", "dilation"), values, strict=True)
    }
    bias = None if bias is None else bias.view(groups, -1)
    call("convolution", input=images, weight=filters, bias=bias, out=out, **members)


def _transposed(x: Tensor, weight: Tensor, groups: int, geometry: _Geometry, result: Tensor) -> None:
    """Each input pixel times each position of the filter, added into the output in FP32 in that order."""
    inputs, sizes = x.shape[2:], result.shape[2:]
    # For each group, a row of input channels for each position in the filter and each output channel.
    filters = _packed(weight.reshape(groups, len(weight) // groups, weight.shape[1], -1).permute(0, 3, 2, 1))
    filters = filters.flatten(1, 2)
    step = max(1, _BUFFER_BYTES // (math.prod(inputs) * groups * filters.shape[1] * 4))
    for images, out in zip(x.split(step), result.split(step), strict=True):
        rows = _packed(_by_pixel(images, groups)).flatten(0, 1)
        terms = rows.new_empty((len(rows), groups, filters.shape[1]), dtype=torch.float32)
        _multiply(rows.transpose(0, 1), filters.mT, terms.transpose(0, 1))
        terms = terms.view(len(images), *inputs, groups, -1, weight.shape[1])
        total = terms.new_zeros((len(images), *geometry.padded(sizes), groups, weight.shape[1]))
        for tap, position in enumerate(itertools.product(*map(range, geometry.kernel))):
            reached = (
                slice(at * spacing, at * spacing + (count - 1) * stride + 1, stride)
                for at, spacing, count, stride in zip(
                    position, geometry.dilation, inputs, geometry.stride, strict=True
                )
            )
            total[(slice(None), *reached)].add_(terms[..., tap, :])
        out.copy_(total[geometry.interior(sizes)].flatten(-2).movedim(-1, 1))


def _result_shape(
    x: Tensor, weight: Tensor, geometry: _Geometry, groups: int, output_padding: Sequence[int] | None
) -> list[int]:
    """`output_padding` is None unless the convolution is transposed."""
    dimensions = list(zip(x.shape[2:], geometry.spans(), geometry.stride, geometry.padding, strict=True))
    if output_padding is None:
        takes, gives = weight.shape[1] * groups, len(weight)
        sizes = [(size + 2 * pad - span) // stride + 1 for size, span, stride, pad in dimensions]
    else:
        takes, gives = len(weight), weight.shape[1] * groups
        sizes = [
            (size - 1) * stride + span - 2 * pad + extra
            for (size, span, stride, pad), extra in zip(dimensions, output_padding, strict=True)
        ]
    if x.shape[1] != takes or len(weight) % groups or min(sizes) < 1:
        raise ValueError(
            f"convolution: input is {list(x.shape)}; weight, {list(weight.shape)}, does not fit it"
        )
    return [len(x), gives, *sizes]


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    rank = x.dim() - 2
    # The tracer does not record this operator, but those that it calls, and it cannot record kmint's.
    if x.dtype in FLOATS and torch._C._get_tracing_state():
        return dispatch.left_to_pytorch("convolution under torch.jit.trace")
    if x.dtype not in FLOATS or x.numel() == 0 or weight.numel() == 0:
        return dispatch.HAND_BACK
    stride, padding, dilation, extra = (
        list(given) * rank if len(given) == 1 else given
        for given in (stride, padding, dilation, output_padding)
    )
    if (
        weight.dim() != x.dim()
        or weight.dtype != x.dtype
        or rank not in (1, 2, 3)
        or min(groups, *stride, *dilation) < 1
        or min(*padding, *extra) < 0
        or (transposed and any(e >= max(s, d) for e, s, d in zip(extra, stride, dilation, strict=True)))
    ):
        raise ValueError("convolution: the weight's rank or dtype, or a stride or padding, is not allowed")
    geometry = _Geometry(weight.shape[2:], stride, padding, dilation)
    shape = _result_shape(x, weight, geometry, groups, extra if transposed else None)
    if bias is not None and (bias.shape != (shape[1],) or bias.dtype != x.dtype):
        raise ValueError(f"convolution: bias is {list(bias.shape)}; it must be [{shape[1]}] in {x.dtype}")

    # As from cuDNN, the result has its channels last if either operand has.
    layout = torch.contiguous_format
    if rank > 1 and (x.stride(1) < x.stride(-1) or weight.stride(1) < weight.stride(-1)):
        layout = torch.channels_last if rank == 2 else torch.channels_last_3d
    if groups == x.shape[1] > 1 and not transposed:
        # Without cuDNN, one thread of PyTorch's depthwise kernel computes a whole output element.
        options = stride, padding, dilation, False, extra, groups, False, True, False, False
        return torch._convolution(x.contiguous(), weight, bias, *options).contiguous(memory_format=layout)
    result = torch.empty(size=shape, dtype=x.dtype, device=x.device, memory_format=layout)
    if not transposed:
        _direct(x, weight, bias, groups, geometry, result)
        return result
    _transposed(x, weight, groups, geometry, result)
    return result if bias is None else result.add_(bias.view(-1, *[1] * rank))


OPS: dispatch.Ops = {"convolution": {"convolution": Replayed(_convolution)}}
