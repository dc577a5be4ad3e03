"""RMSNorm, with an optional residual and FP8 output."""

from typing import Any, overload

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ._bridge import apart_from, call, needs_grad, output, refuse_out
from ._quantize import Results, Scale, result_keywords, run_on_rows

_HAS_FUSED_BACKWARD = hasattr(torch.ops.aten, "_fused_rms_norm_backward")  # from PyTorch 2.9 on


@overload
def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, *, weight_offset: float = ..., out: Tensor | None = ...
) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    *,
    residual: Tensor,
    weight_offset: float = ...,
    out: Tensor | None = ...,
    residual_out: Tensor | None = ...,
) -> tuple[Tensor, Tensor]: ...
@overload
def rms_norm(x: Tensor, weight: Tensor | None, eps: float, **keywords: Any) -> Any: ...
def rms_norm(  # type: ignore[misc]
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    *,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    out: Results | None = None,
    residual_out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    group_size: int | None = None,
    scale: Scale | None = None,
    ue8m0: bool = False,
    key_weight: Tensor | None = None,
    key_heads: int = 0,
) -> Any:
    """`x / sqrt(mean(x ** 2) + eps) * (weight + weight_offset)` along the last dimension, rounded once.

    With a `residual`, the rounded `x + residual` is what is normed, and the result is `(normed, that sum)`.
    To work in place, pass `out=x` and `residual_out=residual`. Gemma has a `weight_offset` of 1.

    With an FP8 `out_dtype`, `normed` is the `(codes, scales)` that `quantize_fp8` makes of it, with that
    function's `group_size`, `scale` and `ue8m0`.

    For an `x` of `[..., heads, K]`, the last `key_heads` heads take `key_weight` in place of `weight`, so one
    launch norms queries and keys. That form is not differentiable.
    """
    results = result_keywords("rms_norm", x, tuple(x.shape), out, out_dtype, group_size, scale, ue8m0)
    if residual is not None and residual.shape != x.shape:
        raise ValueError(
            f"rms_norm: x is {list(x.shape)} but residual is {list(residual.shape)}; they must match"
        )
    if residual is None and residual_out is not None:
        raise ValueError("rms_norm: residual_out is given, but there is no residual to add")
    if key_weight is not None or key_heads:
        if needs_grad(x, weight, residual, key_weight):
            raise ValueError("rms_norm: an input requires a gradient; key_weight cannot be differentiated")
        results |= {"key_weight": key_weight, "key_heads": key_heads}
    elif needs_grad(x, weight, residual):
        refuse_out("rms_norm", residual_out if out is None else out)
        if "codes" not in results:
            addend = None if residual is None else apart_from(x, residual)
            return _Norm.apply(x, weight, addend, eps, weight_offset)  # type: ignore[no-untyped-call]
        if residual is not None:  # FP8 codes have no gradient, but the sum with the residual does
            total = x + residual
            return _normed(total, weight, None, None, eps, weight_offset, results), total
    return _normed(x, weight, residual, residual_out, eps, weight_offset, results)


def _normed(
    x: Tensor,
    weight: Tensor | None,
    residual: Tensor | None,
    residual_out: Tensor | None,
    eps: float,
    offset: float,
    results: dict[str, Any],
) -> Results | tuple[Results, Tensor]:
    if residual is not None:
        results["residual"] = residual
        results["residual_out"] = output("rms_norm", residual_out, x.shape, x.dtype, x)
    normed, written = run_on_rows("rms_norm", x, results, weight=weight, epsilon=eps, weight_offset=offset)
    return normed if residual is None else (normed, written[-1])


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, residual: Tensor | None, eps: float, offset: float
    ) -> Any:
        result = _normed(x, weight, residual, None, eps, offset, {"out": (x.shape, x.dtype, x.device)})
        ctx.save_for_backward(x if residual is None else result[1], weight)
        ctx.eps, ctx.offset = eps, offset
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor, grad_sum: Tensor | None = None) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_weight = ctx.needs_input_grad[1]
        # The fused kernels have no second derivative, and a compiler fuses the composed form itself.
        composed = torch.is_grad_enabled() or is_compiling() or not (x.is_cuda and x.numel())
        backward = _fused_backward if _HAS_FUSED_BACKWARD and not composed else _composed_backward
        grad_x, grad_weight = backward(x, weight, grad, ctx.eps, ctx.offset, wants_weight)
        grad_x = (grad_x if grad_sum is None else grad_x + grad_sum).to(x.dtype)
        grad_weight = grad_weight.to(weight.dtype) if wants_weight else None
        return grad_x, grad_weight, grad_x if ctx.needs_input_grad[2] else None, None, None


def _fused_backward(
    x: Tensor, weight: Tensor | None, grad: Tensor, eps: float, offset: float, wants_weight: bool
) -> Any:
    """PyTorch's kernels, which take one dtype for all operands, and no offset."""
    if weight is not None and (offset or weight.dtype != x.dtype):
        x, weight, grad = x.float(), weight.float() + offset, grad.float()
    x, columns = x.contiguous(), x.shape[-1]
    out = (x.numel() // columns, 1), torch.float32, x.device
    (squares,) = call("row_sum", input=x.view(-1, columns), out=out, squares=True)
    factors = (squares / columns + eps).rsqrt().view(*x.shape[:-1], 1)
    return torch.ops.aten._fused_rms_norm_backward(
        grad.contiguous(), x, [columns], factors, weight, [True, wants_weight]
    )


def _composed_backward(
    x: Tensor, weight: Tensor | None, grad: Tensor, eps: float, offset: float, wants_weight: bool
) -> Any:
    wide, upstream = x.float(), grad.float()
    factor = (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    unit, grad_weight = wide * factor, None
    if weight is not None:
        grad_weight = (upstream * unit).sum_to_size(weight.shape) if wants_weight else None
        upstream = upstream * (weight.float() + offset)
    return factor * (upstream - unit * (upstream * unit).mean(-1, keepdim=True)), grad_weight
