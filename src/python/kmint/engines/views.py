"""Joins tensors that already lie side by side, without a copy."""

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
