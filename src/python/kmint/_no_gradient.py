"""Calls that have no derivative. A backward pass that reaches their results raises, and drops nothing."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ._bridge import call, refuse_out
from ._operators import OUTPUTS


def call_without_gradient(name: str, op: str, /, **arguments: Any) -> list[Tensor]:
    """`call`, above autograd. `name` is the public function, for the error."""
    if not torch.is_grad_enabled() and forward_ad._current_level < 0:
        return call(op, **arguments)
    inputs = [x for x in arguments.values() if isinstance(x, Tensor) and _is_differentiated(x)]
    if not inputs:
        return call(op, **arguments)
    for output in OUTPUTS[op]:
        if isinstance(arguments.get(output), Tensor):
            refuse_out(name, arguments[output])
    return [
        _NoGradient.apply(name, x, *inputs) if x.is_floating_point() else x  # type: ignore[no-untyped-call]
        for x in call(op, **arguments)
    ]


def _is_differentiated(x: Tensor) -> bool:
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None:
        return True
    return x.requires_grad and torch.is_grad_enabled()


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.name_for_error, ctx.shapes = name, [x.shape for x in inputs]
        ctx.dtypes = [x.dtype for x in inputs]
        return result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        # A compiled backward pass visits every result, with zeros for those that the loss does not use.
        # A gradient in FP8 may be zero by underflow, so that proves nothing.
        may_be_unused = torch.compiler.is_compiling() and grad.element_size() > 1
        zero = torch.ops.kmint.refuse_gradient(grad, ctx.name_for_error, may_be_unused)
        return None, None, *(zero.to(d).expand(s) for s, d in zip(ctx.shapes, ctx.dtypes, strict=True))


def _zero(grad: Tensor, *_: object) -> Tensor:
    return grad.new_zeros((), dtype=torch.float32)


def _refuse(grad: Tensor, name: str, may_be_unused: bool) -> Tensor:
    if may_be_unused and not grad.any():
        return _zero(grad)
    raise NotImplementedError(
        f"{name}: a backward pass reached its result, which has no gradient; "
        "detach the result, or the inputs that require a gradient"
    )


# An operator, so that a compiled backward pass raises when it runs, and not when it is traced.
_LIBRARY = torch.library.Library("kmint", "FRAGMENT")
_LIBRARY.define("refuse_gradient(Tensor grad, str name, bool may_be_unused) -> Tensor")
_LIBRARY.impl("refuse_gradient", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake("kmint::refuse_gradient", _zero, lib=_LIBRARY)
