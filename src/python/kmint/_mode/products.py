"""Dense matrix products: `mm`, `addmm`, `bmm` and their relatives."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._bridge import needs_grad
from .._matmul import product
from . import dispatch
from .ahead import expect_other_layers
from .replay import Replayed
from .results import FLOATS, in_place_form, out_form, resized
from .shapes import ShapeBudget
from .sums import row_sums

_LAYERS = ShapeBudget(32)

# A matrix product never splits K, so from this length on, `dot` is a sum that the whole GPU shares.
_LONG_DOT = 1 << 16


def _check_ranks(op: str, a: Tensor, b: Tensor, a_rank: int, b_rank: int) -> None:
    if a.dim() != a_rank or b.dim() != b_rank or (a_rank == 3 and a.shape[0] != b.shape[0]):
        rule = "3 dimensions and the same batch" if a_rank == 3 else f"{a_rank} and {b_rank} dimensions"
        raise ValueError(f"{op}: the operands are {list(a.shape)} and {list(b.shape)}; they must have {rule}")


def is_open_layer(k: int, n: int) -> bool:
    """Whether a product with a `[k, n]` matrix takes an open-shape kernel."""
    # In a backward pass K follows the batch.
    return torch._C._current_graph_task_id() != -1 or _LAYERS.is_open((k, n))


def _note_tf32(a: Tensor) -> None:
    if a.dtype == torch.float32 and getattr(torch.backends.cuda.matmul, "fp32_precision", None) == "tf32":
        dispatch.warn_once(
            "TF32 is ignored, so FP32 products take several times as long; autocast avoids that"
        )


def _meet_layer(x: Tensor, k: int, n: int) -> bool:
    """`is_open_layer`, for a product that is about to run on `x`."""
    is_new = (k, n) not in _LAYERS.compiled
    is_open = is_open_layer(k, n)
    if is_new and not is_open:
        expect_other_layers(x, k, n)
    return is_open


def _is_open(a: Tensor, b: Tensor) -> bool:
    # In eager attention's batched products, N and K follow the sequence's length.
    return b.dim() == 3 or _meet_layer(a, *b.shape)


@Replayed
def _new_product(op: str, a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    open_shape = _is_open(a, b)
    if open_shape and b.shape[-1] == 1 and bias is None:
        # transformers decodes with a product of weights and one column for each chosen expert. Only the slow
        # kernel takes an open N of 1, and the transposed product has the same bits.
        return product(op, b.mT, a.mT, None, dtype, None, open_shape=True).view(*a.shape[:-1], 1)
    return product(op, a, b, bias, dtype, None, open_shape=open_shape)


def _multiply(
    op: str, a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    _note_tf32(a)
    if out is None:
        return _new_product.call(op, a, b, bias, dtype)
    resized(out, (*a.shape[:-1], b.shape[-1]), dtype, a)
    try:
        return product(op, a, b, bias, dtype, out, open_shape=_is_open(a, b))
    except ValueError:  # PyTorch lets `out` overlap an input. Any other fault is raised again.
        return out.copy_(_new_product.call(op, a, b, bias, dtype))


def _products(op: str, rank: int) -> Callable[..., Tensor]:
    def kernel(
        a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None, *, out: Tensor | None = None
    ) -> Tensor:
        dtype = a.dtype
        if dtype not in FLOATS:
            return dispatch.HAND_BACK
        _check_ranks(op, a, b, rank, rank)
        return _multiply(op, a, b, None, out_dtype or dtype, out)

    return kernel


def scaled_sum(total: Tensor, alpha: float, term: Tensor, beta: float) -> Tensor:
    """`alpha * total + beta * term`, in `total`. A beta of zero ignores the term, even if it is NaN."""
    term = term.expand_as(total)
    if alpha != 1:
        total.mul_(alpha)
    return total if beta == 0 else total.add_(term, alpha=beta)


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
        # An alpha of zero leaves no product to compute, even where that would be NaN.
        if a.dtype not in FLOATS or (alpha == 0 and dispatch.CAN_HAND_BACK):
            return dispatch.HAND_BACK
        _check_ranks(op, a, b, rank, rank)
        dtype = out_dtype or a.dtype
        if term.dtype not in (a.dtype, dtype) or dtype not in (a.dtype, torch.float32):
            raise ValueError(f"{op}: input is {term.dtype} and the result {dtype}; both must be {a.dtype}")
        if alpha == 1 and beta == 1 and term.shape == b.shape[-1:]:
            return _multiply(op, a, b, term, dtype, out)
        total = scaled_sum(_multiply(op, a, b, None, torch.float32), alpha, term, beta)
        return total.to(dtype) if out is None else resized(out, total.shape, dtype, a).copy_(total)

    return kernel


_mm = _products("mm", 2)
bmm = _products("bmm", 3)
_addmm, _baddbmm = _sums("addmm", 2), _sums("baddbmm", 3)


def _mv(a: Tensor, vector: Tensor) -> Tensor:
    if a.dtype not in FLOATS:
        return dispatch.HAND_BACK
    _check_ranks("mv", a, vector, 2, 1)
    return _mm(a, vector.unsqueeze(1)).squeeze(1)


@Replayed
def _long_dot(a: Tensor, b: Tensor) -> Tensor:
    return row_sums(a.unsqueeze(0), a.dtype, factor=b.unsqueeze(0)).view(())


def _dot(a: Tensor, b: Tensor) -> Tensor:
    # Forward-mode differentiation passes this operator zeros that have no memory.
    if a.dtype not in FLOATS or a._is_zerotensor() or b._is_zerotensor():
        return dispatch.HAND_BACK
    _check_ranks("dot", a, b, 1, 1)
    if len(a) >= _LONG_DOT and a.shape == b.shape and a.dtype == b.dtype:
        return _long_dot.call(a, b)
    return _mv(a.unsqueeze(0), b).squeeze(0)


def _addmv(term: Tensor, a: Tensor, vector: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    _check_ranks("addmv", a, vector, 2, 1)
    column = _addmm(term.unsqueeze(-1), a, vector.unsqueeze(1), beta=beta, alpha=alpha)
    return column if column is dispatch.HAND_BACK else column.squeeze(1)


@Replayed
def _layer(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    n, k = weight.shape
    return product("linear", x, weight, bias, x.dtype, None, transpose=True, open_shape=_meet_layer(x, k, n))


def _linear(plain: bool, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Always adds the bias before it rounds.

    PyTorch's `linear` does so only if `x` is contiguous, and `hidden[:, -1:]` is so only in a batch of one.
    """
    dtype, shape = x.dtype, weight.shape
    one_product = len(shape) == 2 and x.dim() > 0 and (bias is None or bias.dim() <= 1)
    # Decoding is bound by host time, and this path spares a layer its second trip through the dispatcher.
    if (
        plain
        and one_product
        and dtype in FLOATS
        and ("mm" in dispatch.installed if bias is None else bias.dtype == dtype)
        and not needs_grad(x, weight, bias)
    ):
        _note_tf32(x)
        return _layer.call(x, weight, bias)
    if bias is None or not one_product:
        result = torch.matmul(x, weight.t())
        return result if bias is None else result.add_(bias)
    if x.dim() == 2:
        return torch.addmm(bias, x, weight.t())
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return torch.addmm(bias, rows, weight.t()).view(*x.shape[:-1], shape[0])


def _forms(name: str, kernel: Callable[..., Tensor]) -> dict[str, Callable[..., Tensor]]:
    return dict.fromkeys((name, f"{name}.out", f"{name}.dtype", f"{name}.dtype_out"), kernel)


OPS: dispatch.Ops = {
    "mm": {**_forms("mm", _mm), "mv": _mv, "mv.out": out_form(_mv), "dot": _dot, "vdot": _dot},
    "addmm": {
        **_forms("addmm", _addmm),
        "addmm_": in_place_form(_addmm),
        "addmv": _addmv,
        "addmv.out": out_form(_addmv),
        "addmv_": in_place_form(_addmv),
        "linear": dispatch.Composite(_linear),
    },
    "bmm": {**_forms("bmm", bmm), **_forms("baddbmm", _baddbmm), "baddbmm_": in_place_form(_baddbmm)},
}
