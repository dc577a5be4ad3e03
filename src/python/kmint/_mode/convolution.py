"""Convolutions, as matrix products.

An output element is the product of a filter and a patch of the input, with K in one order for every layout:
by position in the filter, and then by channel. The bias is added to the rounded product, as with cuDNN.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._bridge import call
from . import dispatch
from .replay import Replayed
from .results import FLOATS

_VECTOR = torch.complex128  # PyTorch copies an element at a time, and this is its widest
_BUFFER_BYTES = 1 << 28  # a batch is taken in slices whose patches fit in this
_LEAST_PLANE = 32  # an image with fewer pixels would leave most of a tile empty


class _Geometry(NamedTuple):
    """Each member has one number for each spatial dimension."""

    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]

    def spans(self) -> list[int]:
        return [(taps - 1) * step + 1 for taps, step in zip(self.kernel, self.dilation, strict=True)]

    def padded(self, sizes: Sequence[int]) -> list[int]:
        return [size + 2 * pad for size, pad in zip(sizes, self.padding, strict=True)]

    def interior(self, sizes: Sequence[int]) -> tuple[slice, ...]:
        """Indexes the pixels that are not padding, in `[batch, *padded sizes, ...]`."""
        return slice(None), *(slice(pad, pad + size) for pad, size in zip(self.padding, sizes, strict=True))


def _multiply(a: Tensor, b: Tensor, out: Tensor) -> None:
    call("gemm", a=a, b=b, out=out, open_shape=True)


def _channels_last(x: Tensor, groups: int, geometry: _Geometry | None = None) -> Tensor:
    """`[batch, *sizes, groups, channels]`, contiguous, and padded as `geometry` says.

    Zeros fill each group's channels to whole 16 bytes.
    """
    batch, channels, *sizes = x.shape
    channels //= groups
    width = channels + -channels % (_VECTOR.itemsize // x.element_size())
    per_image, per_channel, *per_pixel = x.stride()
    shape = batch, *sizes, groups, channels
    # Each view costs the host as much as a launch, so `as_strided` makes in one step what would take several.
    moved = x.as_strided(shape, (per_image, *per_pixel, channels * per_channel, per_channel))
    if geometry is None and width == channels:
        is_ready = moved.is_contiguous() and moved.data_ptr() % _VECTOR.itemsize == 0
        return moved if is_ready else moved.clone(memory_format=torch.contiguous_format)
    result = x.new_zeros((batch, *(geometry.padded(sizes) if geometry else sizes), groups, width))
    strides = result.stride()
    first = sum(map(operator.mul, geometry.padding, strides[1:])) if geometry else 0
    result.as_strided(shape, strides, first).copy_(moved)
    return result


def _patches(x: Tensor, groups: int, geometry: _Geometry, sizes: Sequence[int]) -> Tensor:
    """`[batch, pixels, groups * K]`: what each output pixel's filters cover."""
    if all(taps == 1 for taps in geometry.kernel) and not any(geometry.padding):
        steps = tuple(slice(None, None, step) for step in geometry.stride)
        sampled = x if max(geometry.stride) == 1 else x[(slice(None),) * 2 + steps]
        pixels = math.prod(sizes)
        if groups == 1 and sampled.is_contiguous() and pixels % 8 == 0 and x.shape[1] % 8 == 0:
            return sampled.flatten(2).mT  # aligned, so the product reads it where it is
        return _channels_last(sampled, groups).reshape(len(x), pixels, -1)
    padded = _channels_last(x, groups, geometry if any(geometry.padding) else None)
    vectors = padded.view(-1).view(_VECTOR).view(*padded.shape[:-1], -1)
    per_image, *per_pixel, per_group, _ = vectors.stride()
    windows = vectors.as_strided(
        (len(x), *sizes, groups, *geometry.kernel, vectors.shape[-1]),
        (
            per_image,
            *(stride * step for stride, step in zip(per_pixel, geometry.stride, strict=True)),
            per_group,
            *(stride * step for stride, step in zip(per_pixel, geometry.dilation, strict=True)),
            1,
        ),
    )
    return windows.contiguous().view(-1).view(x.dtype).view(len(x), math.prod(sizes), -1)


def _direct(x: Tensor, weight: Tensor, groups: int, geometry: _Geometry, result: Tensor) -> None:
    is_matrix = weight.shape[1] % 8 == 0 and max(geometry.kernel) == 1
    filters = weight.flatten(1) if is_matrix else _channels_last(weight, 1).reshape(len(weight), -1)
    sizes, (channels, k) = result.shape[2:], filters.shape
    pixels = math.prod(sizes)
    step = max(1, _BUFFER_BYTES // (pixels * groups * k * x.element_size()))
    for images, out in (
        zip(x.split(step), result.split(step), strict=True) if step < len(x) else [(x, result)]
    ):
        patches = _patches(images, groups, geometry, sizes)
        if groups == 1 and out.is_contiguous() and pixels >= _LEAST_PLANE:
            _multiply(filters, patches.mT, out.flatten(2))
            continue
        moved = out.movedim(1, -1)
        rows = moved if moved.is_contiguous() else moved.new_empty(moved.shape)
        by_group = patches.reshape(-1, groups, k), rows.view(-1, groups, channels // groups)
        _multiply(by_group[0].transpose(0, 1), filters.view(groups, -1, k).mT, by_group[1].transpose(0, 1))
        if rows is not moved:
            moved.copy_(rows)


def _transposed(x: Tensor, weight: Tensor, groups: int, geometry: _Geometry, result: Tensor) -> None:
    """Each input pixel times each position of the filter, added into the output in FP32 in that order."""
    inputs, sizes = x.shape[2:], result.shape[2:]
    by_group = weight.unflatten(0, (groups, -1))
    # For each group, a row of input channels for each position in the filter and each output channel.
    filters = _channels_last(by_group.movedim(2, -1), 1)
    filters = filters.reshape(groups, -1, filters.shape[-1])
    step = max(1, _BUFFER_BYTES // (math.prod(inputs) * groups * filters.shape[1] * 4))
    for images, out in zip(x.split(step), result.split(step), strict=True):
        rows = _channels_last(images, groups).reshape(-1, groups, filters.shape[2])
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
    (_transposed if transposed else _direct)(x, weight, groups, geometry, result)
    return result if bias is None else result.add_(bias.view(-1, *[1] * rank))


OPS: dispatch.Ops = {"convolution": {"convolution": Replayed(_convolution)}}
