"""kmint's versions of aten's operators, for batch-invariant mode.

They replace the GPU kernels below autograd, so they also make the checks that those made. What kmint cannot
compute, such as FP64, is an error: PyTorch's own kernel would vary with the batch.
"""

import math
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from ._bridge import settled
from ._matmul import product
from ._rows import log_softmax_rows, mean_rows


class _Shapes:
    """Decides which shapes get kernels of their own: the first few, which are a model's layers.

    An operator cannot see whether a size follows the data, and the bound keeps one that does from compiling
    for ever. Both kinds of kernel give the same bits.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._closed: set[Hashable] = set()

    def is_open(self, shape: Hashable) -> bool:
        if shape not in self._closed:
            if len(self._closed) >= self._most:
                return True
            self._closed.add(shape)
        return False


_LAYERS = _Shapes(32)
_SOFTMAX_WIDTHS = _Shapes(8)
_MEAN_WIDTHS = _Shapes(8)


def _check_ranks(op: str, a: Tensor, b: Tensor, a_rank: int, b_rank: int) -> None:
    if a.dim() != a_rank or b.dim() != b_rank or (a_rank == 3 and a.shape[0] != b.shape[0]):
        rule = "3 dimensions and the same batch" if a_rank == 3 else f"{a_rank} and {b_rank} dimensions"
        raise RuntimeError(
            f"{op}: the operands are {list(a.shape)} and {list(b.shape)}; they must have {rule}"
        )


def _resized(op: str, out: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if out.dtype != dtype:
        raise RuntimeError(f"{op}: out is {out.dtype}; it must be {dtype}")
    return out if out.shape == shape else out.resize_(shape)


def _returned(op: str, result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    if out.device != result.device:
        raise RuntimeError(f"{op}: out is on {out.device}; it must be on {result.device}")
    return settled(_resized(op, out, result.shape, result.dtype), result)


def _multiply(
    op: str, a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    # Attention's N and K follow the sequence's length, and in a backward pass K follows the batch.
    follows_data = b.dim() == 3 or torch._C._current_graph_task_id() != -1
    open_shape = follows_data or _LAYERS.is_open(b.shape)
    if out is not None:
        _resized(op, out, (*a.shape[:-1], b.shape[-1]), dtype)
    return product(op, a, b, bias, dtype, out, open_shape)


def _products(op: str, rank: int) -> Callable[..., Tensor]:
    def kernel(
        a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None, *, out: Tensor | None = None
    ) -> Tensor:
        _check_ranks(op, a, b, rank, rank)
        return _multiply(op, a, b, None, out_dtype or a.dtype, out)

    return kernel


def _sums(op: str, rank: int) -> Callable[..., Tensor]:
    def kernel(
        term: Tensor,
        a: Tensor,
        b: Tensor,
        out_dtype: torch.dtype | None = None,
        *,
        beta: float = 1,
        alpha: float = 1,
        out: Tensor | None = None,
    ) -> Tensor:
        _check_ranks(op, a, b, rank, rank)
        dtype = out_dtype or a.dtype
        if term.dtype not in (a.dtype, dtype):
            raise RuntimeError(f"{op}: input is {term.dtype}; it must be {dtype}")
        if alpha == 1 and beta == 1 and term.shape == b.shape[-1:]:
            return _multiply(op, a, b, term, dtype, out)
        total = _multiply(op, a, b, None, torch.float32)
        term = term.expand_as(total)
        if alpha != 1:
            total.mul_(alpha)
        if beta != 0:  # a zero ignores the term, even where that is NaN
            total.add_(term, alpha=beta)
        return _returned(op, total.to(dtype), out)

    return kernel


def _in_place(op: str, kernel: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def in_place(term: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
        result = kernel(term, a, b, beta=beta, alpha=alpha)
        if result.shape != term.shape:
            raise RuntimeError(f"{op}: the tensor is {list(term.shape)}; it must be {list(result.shape)}")
        return term.copy_(result)

    return in_place


_mm, _bmm = _products("mm", 2), _products("bmm", 3)
_addmm, _baddbmm = _sums("addmm", 2), _sums("baddbmm", 3)


def _mv(a: Tensor, vector: Tensor, *, out: Tensor | None = None) -> Tensor:
    _check_ranks("mv", a, vector, 2, 1)
    return _returned("mv", _mm(a, vector.unsqueeze(1)).squeeze(1), out)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    _check_ranks("dot", a, b, 1, 1)
    return _mv(a.unsqueeze(0), b).squeeze(0)


def _addmv(
    term: Tensor, a: Tensor, vector: Tensor, *, beta: float = 1, alpha: float = 1, out: Tensor | None = None
) -> Tensor:
    _check_ranks("addmv", a, vector, 2, 1)
    column = _addmm(term.unsqueeze(-1), a, vector.unsqueeze(1), beta=beta, alpha=alpha)
    return _returned("addmv", column.squeeze(1), out)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Above autograd, like PyTorch's.

    PyTorch's rounds once or twice around the bias depending on whether `x` is contiguous, and a slice such as
    `hidden[:, -1:]` is contiguous in a batch of one alone.
    """
    if bias is None or bias.dim() > 1 or weight.dim() != 2 or x.dim() == 0:
        result = torch.matmul(x, weight.t())
        return result if bias is None else result.add_(bias)
    if x.dim() == 2:
        return torch.addmm(bias, x, weight.t())
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return torch.addmm(bias, rows, weight.t()).view(*x.shape[:-1], weight.shape[0])


def _log_softmax(x: Tensor, dim: int, half_to_float: bool, *, out: Tensor | None = None) -> Tensor:
    dtype = torch.float32 if half_to_float else x.dtype
    rows = torch.atleast_1d(x).transpose(dim, -1)
    if rows.numel() == 0:
        return _returned("log_softmax", x.new_empty(x.shape, dtype=dtype), out)
    result = log_softmax_rows(rows, dtype, None, _SOFTMAX_WIDTHS.is_open(rows.shape[-1]))
    return _returned("log_softmax", result.transpose(dim, -1).contiguous().view(x.shape), out)


def _mean(
    x: Tensor,
    dim: Sequence[int] | None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    dtype = dtype or (x if out is None else out).dtype
    rank = x.dim()
    if any(not -max(rank, 1) <= d < max(rank, 1) for d in dim or ()):
        raise IndexError(f"mean: dim is {dim}; it must name dimensions of {list(x.shape)}")
    reduced = sorted(d % rank for d in dim) if dim and rank else list(range(rank))
    kept = [d for d in range(rank) if d not in reduced]
    shape = [1 if d in reduced else size for d, size in enumerate(x.shape) if keepdim or d in kept]
    columns = math.prod(x.shape[d] for d in reduced)
    if columns == 0:
        return _returned("mean", x.new_full(shape, math.nan, dtype=dtype), out)

    # The kernel widens 16-bit floats by itself. Any other conversion comes first, as in PyTorch.
    if dtype != x.dtype and (dtype != torch.float32 or x.dtype not in (torch.float16, torch.bfloat16)):
        x = x.to(dtype)
    rows = x if reduced == [rank - 1] else x.permute(kept + reduced).reshape(-1, columns)
    return _returned("mean", mean_rows(rows, dtype, _MEAN_WIDTHS.is_open(columns)).view(shape), out)


def _forms(name: str, kernel: Callable[..., Tensor]) -> dict[str, Callable[..., Tensor]]:
    return dict.fromkeys((name, f"{name}.out", f"{name}.dtype", f"{name}.dtype_out"), kernel)


# For each op that a caller can pick, the overloads that it replaces.
KERNELS: dict[str, dict[str, Callable[..., Tensor]]] = {
    "mm": {**_forms("mm", _mm), "mv": _mv, "mv.out": _mv, "dot": _dot},
    "addmm": {
        **_forms("addmm", _addmm),
        "addmm_": _in_place("addmm_", _addmm),
        "addmv": _addmv,
        "addmv.out": _addmv,
        "addmv_": _in_place("addmv_", _addmv),
    },
    "bmm": {
        **_forms("bmm", _bmm),
        **_forms("baddbmm", _baddbmm),
        "baddbmm_": _in_place("baddbmm_", _baddbmm),
    },
    "log_softmax": {"_log_softmax": _log_softmax, "_log_softmax.out": _log_softmax},
    "mean": {"mean.dim": _mean, "mean.out": _mean},
}
