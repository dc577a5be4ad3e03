"""`layer_norm` and `rms_norm`. Their backward passes are PyTorch's, from the statistics that these return."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._bridge import as_rows, call, needs_grad
from . import dispatch
from .replay import Replayed
from .results import FLOATS
from .sums import row_sums


def _merged(tensor: Tensor, normalized: Sequence[int]) -> Tensor:
    """`tensor` with its normalised dimensions merged into one."""
    count = len(normalized)
    if count == 0 or list(tensor.shape[-count:]) != list(normalized):
        raise ValueError(
            f"a tensor is {list(tensor.shape)}; it must end in the normalised shape, {normalized}"
        )
    return tensor if count == 1 else tensor.flatten(-count)


def _statistic_shape(x: Tensor, normalized: Sequence[int]) -> tuple[int, ...]:
    return (*x.shape[: -len(normalized)], *[1] * len(normalized))


def _layer_norm(
    x: Tensor, normalized: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    if x.dtype not in FLOATS or x.numel() == 0:
        return dispatch.HAND_BACK
    weight = None if weight is None else _merged(weight, normalized)
    bias = None if bias is None else _merged(bias, normalized)
    rows = as_rows(_merged(x, normalized))
    result = rows.shape, x.dtype, x.device
    statistic = (*rows.shape[:-1], 1), torch.float32, x.device
    out, mean, rstd = call(
        "layer_norm",
        input=rows,
        weight=weight,
        bias=bias,
        out=result,
        mean=statistic,
        rstd=statistic,
        eps=eps,
        fold=True,
    )
    if rows is x:
        return out, mean, rstd
    shape = _statistic_shape(x, normalized)
    return out.view(x.shape), mean.view(shape), rstd.view(shape)


def _epsilon(eps: float | None) -> float:
    return torch.finfo(torch.float32).eps if eps is None else eps


def _rms_normed(x: Tensor, normalized: Sequence[int], weight: Tensor | None, eps: float | None) -> Tensor:
    """`kmint.rms_norm`, below autograd."""
    rows = as_rows(_merged(x, normalized))
    weight = None if weight is None else _merged(weight, normalized)
    result = rows.shape, x.dtype, x.device
    (normed,) = call("rms_norm", input=rows, weight=weight, out=result, epsilon=_epsilon(eps), fold=True)
    return normed if rows is x else normed.view(x.shape)


_replayed_rms_norm = Replayed(_rms_normed).call


def _fused_rms_norm(
    x: Tensor, normalized: Sequence[int], weight: Tensor | None, eps: float | None
) -> Tensor | tuple[Tensor, Tensor]:
    if x.dtype not in FLOATS or x.numel() == 0:
        return dispatch.HAND_BACK
    if _epsilon(eps) < 0:
        return dispatch.left_to_pytorch("rms_norm with a negative eps")
    normed = _rms_normed(x, normalized, weight, eps)
    columns = math.prod(normalized)
    rstd = row_sums(x.reshape(-1, columns), torch.float32, squares=True, divisor=columns).add_(_epsilon(eps))
    return normed, rstd.rsqrt_().view(_statistic_shape(x, normalized))


def _rms_norm(
    plain: bool, x: Tensor, normalized: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    # With a weight of another dtype PyTorch composes the norm, out of a mean and elementwise operators.
    if x.dtype not in FLOATS or x.numel() == 0 or (weight is not None and weight.dtype != x.dtype):
        return dispatch.HAND_BACK
    if _epsilon(eps) < 0:
        return dispatch.HAND_BACK
    if plain and not needs_grad(x, weight):  # one launch, since no backward pass needs the statistic
        return _replayed_rms_norm(x, normalized, weight, eps)
    return torch._fused_rms_norm(x.contiguous(), list(normalized), weight, eps)[0]


OPS: dispatch.Ops = {
    "layer_norm": {"native_layer_norm": Replayed(_layer_norm)},
    "rms_norm": {"rms_norm": dispatch.Composite(_rms_norm), "_fused_rms_norm": _fused_rms_norm},
}
