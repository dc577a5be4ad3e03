"""Matrix products in BF16, FP16 and FP32: PyTorch's broadcasting over the library's three dimensions."""

import math
from typing import Any

import torch
from torch import Tensor

from ._bridge import apart_from, as_rows, call, copy_back, needs_grad, output, refuse_out, row_buffer


def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    *,
    open_shape: bool = False,
) -> Tensor:
    """`a @ b + bias`, summed in FP32 and rounded once. It broadcasts as `torch.matmul` does.

    `bias` is `[N]`. The result has the inputs' dtype unless `out_dtype` or `out` is FP32. Set `open_shape`
    where N or K follows the data: a few kernels then serve all their values, with the same bits.
    """
    a_rank, b_rank = a.dim(), b.dim()
    if a_rank == 0 or b_rank == 0:
        raise ValueError(f"matmul: a is {list(a.shape)} and b is {list(b.shape)}; each needs a dimension")
    if b_rank == 1:
        a, b, added = a, b.unsqueeze(1), -1
    elif a_rank == 1 and b_rank > 2:
        a, b, added = a.unsqueeze(0), b, -2
    else:
        return differentiable("matmul", a, b, bias, out_dtype, out, open_shape)
    wide = None if out is None else out.unsqueeze(added)
    wide = differentiable("matmul", a, b, bias, out_dtype, wide, open_shape)
    return wide.squeeze(added) if out is None else out


def bmm(
    a: Tensor,
    b: Tensor,
    out: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    open_shape: bool = False,
) -> Tensor:
    """`[batch, M, K] @ [batch, K, N]`, with `matmul`'s keywords. Either batch may be 1."""
    if a.dim() != 3 or b.dim() != 3:
        raise ValueError(f"bmm: a is {list(a.shape)} and b is {list(b.shape)}; both must have 3 dimensions")
    return differentiable("bmm", a, b, None, out_dtype, out, open_shape)


def differentiable(
    op: str,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype | None,
    out: Tensor | None,
    open_shape: bool,
    transpose: bool = False,
) -> Tensor:
    """`product`, recorded by autograd if an input needs it."""
    if not needs_grad(a, b, bias):
        return product(op, a, b, bias, dtype, out, open_shape, transpose)
    refuse_out(op, out)
    result: Tensor = ProductFunction.apply(a, apart_from(a, b), bias, dtype, open_shape, transpose)  # type: ignore[no-untyped-call]
    return result


def product(
    op: str,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype | None,
    out: Tensor | None,
    open_shape: bool,
    transpose: bool = False,
) -> Tensor:
    """The product below autograd. With `transpose`, `b` is `[N, K]`. If `b` is a batch, `a` is no vector."""
    a_shape, b_shape = tuple(a.shape), tuple(b.shape)
    n = b_shape[0 if transpose else -1]
    if bias is not None and bias.numel() == 1:
        bias = bias.reshape(1).expand(n)

    fold = False
    if len(b_shape) == 2:
        result = target = output(op, out, (*a_shape[:-1], n), dtype, a)
        if len(a_shape) > 3 or (len(a_shape) == 3 and (out is None or out.is_contiguous())):
            a, target, fold = as_rows(a), row_buffer(result), True
    elif len(a_shape) <= 3 and len(b_shape) == 3:
        result = target = output(op, out, batched_shape(a_shape, b_shape), dtype, a)
    else:
        batch = _broadcast(op, a_shape, b_shape)
        result = output(op, out, (*batch, a_shape[-2], n), dtype, a)
        a, b, target = _stacked(a, batch), _stacked(b, batch), row_buffer(result)
    (written,) = call(
        "gemm", a=a, b=b, out=target, bias=bias, open_shape=open_shape, fold=fold, transpose=transpose
    )
    return written if target is result else copy_back(result, written)


def batched_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    """The shape of a product of matrices or batches of them. The library checks that they fit together."""
    if len(b) == 3 and (len(a) == 2 or a[0] == 1):
        return b[0], a[-2], b[2]
    return (*a[:-1], b[-1])


def _broadcast(op: str, a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    """The common batch. `torch.broadcast_shapes` would cost more than the launch, and import SymPy."""
    batch = []
    for back in range(max(len(a), len(b)), 2, -1):
        left, right = a[-back] if back <= len(a) else 1, b[-back] if back <= len(b) else 1
        if left != right and left != 1 and right != 1:
            raise ValueError(f"{op}: a is {list(a)} but b is {list(b)}; the batches must match, or one be 1")
        batch.append(right if left == 1 else left)
    return tuple(batch)


def _stacked(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    matrix = x.shape[-2:]
    wide = x if x.shape[:-2] == batch else x.expand(*batch, *matrix)
    return wide.reshape(math.prod(batch), *matrix)


def _matrix(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _has_aligned_rows(x: Tensor) -> bool:
    """Whether the strides suit the fast kernels. Those of a part of `torch.cat`'s gradient usually do."""
    if x.dim() < 2 or x.stride(-1) != 1 or x.stride(-2) < x.shape[-1]:
        return False
    return x.shape[-1] % 8 == 0 and x.stride(-2) % 8 == 0


def bias_gradient(grad: Tensor, bias: Tensor) -> Tensor:
    columns = _matrix(grad).sum(0, dtype=torch.float32)
    return (columns.sum() if bias.numel() == 1 else columns).reshape(bias.shape).to(bias.dtype)


class ProductFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype | None,
        open_shape: bool,
        transpose: bool,
    ) -> Tensor:
        ctx.save_for_backward(a, b, bias)
        ctx.open_shape, ctx.transpose = open_shape, transpose
        return product("matmul", a, b, bias, dtype, None, open_shape, transpose)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b, bias = ctx.saved_tensors
        transposed = ctx.transpose
        narrow = grad.to(a.dtype)
        if not _has_aligned_rows(narrow):  # such as the gradient of `.sum()`, whose strides are zero
            narrow = narrow.contiguous()
        grad_a = grad_b = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_a = matmul(narrow, b if transposed else b.mT, open_shape=ctx.open_shape).sum_to_size(a.shape)
        if ctx.needs_input_grad[1]:
            # This product sums over the tokens, so its K follows the batch.
            left, right = (_matrix(a), _matrix(narrow)) if b.dim() == 2 else (a, narrow)
            if transposed:
                left, right = right, left
            grad_b = matmul(left.mT, right, open_shape=True).sum_to_size(b.shape)
        if ctx.needs_input_grad[2]:
            grad_bias = bias_gradient(grad, bias)
        return grad_a, grad_b, grad_bias, None, None, None
