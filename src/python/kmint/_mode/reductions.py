"""Reductions along any dimensions: `sum`, `mean`, `var`, `norm` and `cumsum`.

PyTorch's `logsumexp` is a maximum, which is exact, and a call of `sum`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import dispatch
from .replay import Replayed
from .results import FLOATS, in_place_form, out_form, returned
from .sums import row_sums, running_sums

_Dims = Sequence[int] | None


class _Reduction(NamedTuple):
    result: tuple[int, ...]  # its shape
    moved: list[int]  # the reduced dimensions, if they must be moved to the end to be adjacent
    sizes: tuple[int, int, int]  # of all the dimensions before the reduced ones, of those, and of the rest


@functools.lru_cache(maxsize=1024)  # working this out takes longer than a launch
def _reduction(shape: tuple[int, ...], dims: tuple[int, ...], keepdim: bool) -> _Reduction:
    rank = len(shape)
    reduced = sorted(range(rank or 1)[dim] for dim in dims) if dims else list(range(rank))
    if len(set(reduced)) < len(reduced):
        raise ValueError(f"dim is {list(dims)}; it must not name a dimension twice")
    if rank == 0:
        return _Reduction((), [], (1, 1, 1))
    result = tuple(
        1 if dim in reduced else size for dim, size in enumerate(shape) if keepdim or dim not in reduced
    )
    first, end, columns = reduced[0], reduced[-1] + 1, math.prod(shape[dim] for dim in reduced)
    if end - first > len(reduced):
        return _Reduction(result, reduced, (math.prod(result), columns, 1))
    return _Reduction(result, [], (math.prod(shape[:first]), columns, math.prod(shape[end:])))


def _as_rows(x: Tensor, dims: _Dims, keepdim: bool = False) -> tuple[Tensor, tuple[int, ...]]:
    """`x` with `dims` merged into a last dimension, as a view where there is one; and a reduction's shape."""
    shape = x.shape
    result, moved, (outer, columns, inner) = _reduction(shape, tuple(dims or ()), keepdim)
    if len(shape) in (2, 3) and dims in ([-1], [len(shape) - 1]):
        return x, result
    if moved:
        x = x.movedim(moved, list(range(-len(moved), 0)))
    if inner == 1:
        return x.reshape(outer, columns), result
    if x.is_contiguous():  # one view in place of two
        return x.as_strided((outer, inner, columns), (columns * inner, 1, inner)), result
    return x.reshape(outer, columns, inner).mT, result


def _converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The kernels widen 16-bit floats by themselves. Any other conversion comes first, as in PyTorch."""
    return x if x.dtype == dtype or (dtype == torch.float32 and x.dtype in FLOATS) else x.to(dtype)


def _sum(
    x: Tensor,
    dims: _Dims,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    dtype = dtype or (x if out is None else out).dtype
    if dtype not in FLOATS or x.numel() == 0:
        return dispatch.HAND_BACK
    rows, shape = _as_rows(_converted(x, dtype), dims, keepdim)
    return returned(row_sums(rows, dtype).view(size=shape), out)


def _mean(
    x: Tensor,
    dims: _Dims,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    if dtype is None and x.dtype not in FLOATS:
        return dispatch.HAND_BACK
    dtype = dtype or (x if out is None else out).dtype
    if dtype not in FLOATS:
        return dispatch.HAND_BACK
    rows, shape = _as_rows(_converted(x, dtype), dims, keepdim)
    if rows.shape[-1] == 0:
        return returned(x.new_full(shape, math.nan, dtype=dtype), out)
    return returned(row_sums(rows, dtype, divisor=rows.shape[-1]).view(size=shape), out)


def _spread(root: bool) -> Callable[..., Tensor]:
    def kernel(
        x: Tensor,
        dims: _Dims = None,
        *,
        correction: float | None = None,
        keepdim: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        dtype = (x if out is None else out).dtype
        if x.dtype not in FLOATS or dtype not in FLOATS or x.numel() == 0:
            return dispatch.HAND_BACK
        rows, shape = _as_rows(_converted(x, dtype), dims, keepdim)
        freedom = rows.shape[-1] - (1 if correction is None else correction)
        if freedom <= 0:  # NaN or infinity, and a warning
            return dispatch.HAND_BACK
        # Measured from its first element, a row of equal values has a variance of exactly zero.
        origin = rows[..., :1]
        spread = row_sums(
            rows, dtype, origin=origin, about_mean=True, squares=True, divisor=freedom, root=root
        )
        return returned(spread.view(size=shape), out)

    return kernel


def _with_mean(spread: Callable[..., Tensor]) -> dispatch.Kernel:
    def kernel(
        x: Tensor, dims: _Dims = None, *, correction: float | None = None, keepdim: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        result = spread(x, dims, correction=correction, keepdim=keepdim)
        return result if result is dispatch.HAND_BACK else (result, _mean(x, dims, keepdim))

    return kernel


_var, _std = _spread(root=False), _spread(root=True)


def _vector_norm(
    x: Tensor,
    order: float = 2,
    dims: _Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if x.dtype not in FLOATS or dtype not in (None, x.dtype, torch.float32) or x.numel() == 0:
        return dispatch.HAND_BACK
    if isinstance(order, complex) or math.isinf(order):  # an error; a maximum or a minimum, which is exact
        return dispatch.HAND_BACK
    rows, shape = _as_rows(x, dims, keepdim)
    dtype = dtype or x.dtype
    if order in (1, 2):
        return row_sums(rows, dtype, magnitudes=order == 1, squares=order == 2, root=order == 2).view(
            size=shape
        )
    if order == 0:
        return row_sums(rows.ne(0).to(x.dtype), dtype).view(size=shape)
    return row_sums(rows.abs().float().pow_(order), torch.float32).pow_(1 / order).to(dtype).view(size=shape)


def _norm(
    x: Tensor,
    order: float | None,
    dims: _Dims,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    dtype = dtype or (x if out is None else out).dtype
    if x.dtype not in FLOATS or dtype not in FLOATS:
        return dispatch.HAND_BACK
    order = 2 if order is None else order
    return returned(_vector_norm(_converted(x, dtype), order, dims, keepdim, dtype=dtype), out)


def _cumsum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None) -> Tensor:
    dtype = dtype or (x if out is None else out).dtype
    if dtype not in FLOATS or x.numel() == 0:
        return dispatch.HAND_BACK
    result = x.new_empty(x.shape, dtype=dtype)
    running_sums(_as_rows(_converted(x, dtype), [dim])[0], _as_rows(result, [dim])[0])
    return returned(result, out)


OPS: dispatch.Ops = {
    "mean": {"mean.dim": Replayed(_mean), "mean.out": _mean},
    "sum": {"sum.dim_IntList": Replayed(_sum), "sum.IntList_out": _sum},
    "var": {
        "var.correction": Replayed(_var),
        "var.correction_out": _var,
        "std.correction": Replayed(_std),
        "std.correction_out": _std,
        "var_mean.correction": Replayed(_with_mean(_var)),
        "std_mean.correction": Replayed(_with_mean(_std)),
    },
    "norm": {
        "linalg_vector_norm": Replayed(_vector_norm),
        "linalg_vector_norm.out": out_form(_vector_norm),
        **dict.fromkeys(("norm.ScalarOpt_dim", "norm.ScalarOpt_dim_dtype"), Replayed(_norm)),
        **dict.fromkeys(("norm.out", "norm.dtype_out"), _norm),
    },
    "cumsum": {"cumsum": Replayed(_cumsum), "cumsum.out": _cumsum, "cumsum_": in_place_form(_cumsum)},
}
