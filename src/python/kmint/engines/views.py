"""Joins tensors that already lie side by side, without a copy."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def joined_view(first: Tensor, second: Tensor) -> Tensor | None:
    """`torch.cat([first, second], -1)` as a view, if each row of `second` follows `first`'s in memory."""
    *rows, width = first.shape
    if (
        first.dtype != second.dtype
        or first.shape[:-1] != second.shape[:-1]
        or first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr()
        or second.storage_offset() != first.storage_offset() + width
        or (first.stride(-1), second.stride(-1)) != (1, 1)
        or any(size > 1 and first.stride(dim) != second.stride(dim) for dim, size in enumerate(rows))
    ):
        return None
    return first.as_strided((*rows, width + second.shape[-1]), first.stride())


class JoinsInPlace(Tensor):
    """A tensor for which `torch.cat([self, other], dim=-1)` gives `joined_view`, where there is one.

    It reaches a `cat` in the middle of an engine's long method. Every result is a plain tensor.
    """

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if func is torch.cat and kwargs == {"dim": -1} and len(args) == 1 and len(args[0]) == 2:
                view = joined_view(*args[0])
                if view is not None:
                    return view
            return func(*args, **(kwargs or {}))
