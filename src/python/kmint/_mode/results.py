"""What the versions of aten's operators share: the dtypes that they serve, and PyTorch's rules for `out=`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import dispatch

FLOATS = frozenset({torch.float32, torch.bfloat16, torch.float16})


def resized(out: Tensor, shape: Sequence[int], dtype: torch.dtype, like: Tensor) -> Tensor:
    """`out`, ready for a result on the device of `like`."""
    if out.dtype != dtype or out.device != like.device:
        raise ValueError(f"out is {out.dtype} on {out.device}; it must be {dtype} on {like.device}")
    return out if out.shape == shape else out.resize_(shape)


def returned(result: Tensor, out: Tensor | None) -> Tensor:
    """`result`, in `out` if there is one."""
    if out is None or result is dispatch.HAND_BACK:
        return result
    return resized(out, result.shape, result.dtype, result).copy_(result)


def out_form(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The overload of `kernel` that takes `out=`."""

    def with_out(*args: Any, out: Tensor, **keywords: Any) -> Tensor:
        return returned(kernel(*args, **keywords), out)

    return with_out


def in_place_form(kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The overload of `kernel` that overwrites its first argument."""

    def in_place(tensor: Tensor, *args: Any, **keywords: Any) -> Tensor:
        result = kernel(tensor, *args, **keywords)
        if result is not dispatch.HAND_BACK and result.shape != tensor.shape:
            raise ValueError(f"the tensor is {list(tensor.shape)}; it must be {list(result.shape)}")
        return returned(result, tensor)

    return in_place
