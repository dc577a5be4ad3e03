"""The gate of a gated MLP, as an op of its own."""

from typing import Any, overload

import torch
from torch import Tensor

from ._bridge import choice, needs_grad, refuse_out
from ._quantize import Results, Scale, result_keywords, run_on_rows

# The values of kmint_activation, also under the names that Hugging Face configs give them.
ACTIVATIONS = {"silu": 1, "swish": 1, "gelu_tanh": 2, "gelu_pytorch_tanh": 2, "gelu_new": 2}


@overload
def act_and_mul(x: Tensor, activation: str = ..., *, out: Tensor | None = ...) -> Tensor: ...
@overload
def act_and_mul(x: Tensor, activation: str = ..., **keywords: Any) -> Any: ...
def act_and_mul(  # type: ignore[misc]
    x: Tensor,
    activation: str = "silu",
    *,
    out: Results | None = None,
    out_dtype: torch.dtype | None = None,
    group_size: int | None = None,
    scale: Scale | None = None,
    ue8m0: bool = False,
) -> Any:
    """`activation(gate) * up`, rounded once, where each row of `x` is `gate` and then `up`.

    `activation` is `"silu"` or `"gelu_tanh"`. With an FP8 `out_dtype`, the result is the `(codes, scales)`
    that `quantize_fp8` makes of it, with that function's `group_size`, `scale` and `ue8m0`.
    """
    kind = choice("act_and_mul", "activation", activation, ACTIVATIONS)
    shape = tuple(x.shape)
    if not shape or shape[-1] % 2:
        raise ValueError(f"act_and_mul: x is {list(shape)}; its columns must be a gate and an equal up half")
    shape = (*shape[:-1], shape[-1] // 2)
    results = result_keywords("act_and_mul", x, shape, out, out_dtype, group_size, scale, ue8m0)
    if "codes" in results or not needs_grad(x):
        return run_on_rows("act_and_mul", x, results, activation=kind)[0]
    refuse_out("act_and_mul", out)
    return _Gate.apply(x, kind)  # type: ignore[no-untyped-call]


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: int) -> Any:
        ctx.save_for_backward(x)
        ctx.kind = kind
        out = (*x.shape[:-1], x.shape[-1] // 2), x.dtype, x.device
        return run_on_rows("act_and_mul", x, {"out": out}, activation=kind)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        return torch.cat(gate_backward(x, grad, ctx.kind), -1), None


def gate_backward(x: Tensor, grad: Tensor, kind: int) -> tuple[Tensor, Tensor]:
    """The gradients of the two halves of `x`, rounded as PyTorch's own operators would round them."""
    gate, up = x.tensor_split(2, -1)
    if kind == ACTIVATIONS["silu"]:
        activated = torch.nn.functional.silu(gate)
        grad_gate = torch.ops.aten.silu_backward(grad * up, gate)
    else:
        activated = torch.nn.functional.gelu(gate, approximate="tanh")
        grad_gate = torch.ops.aten.gelu_backward(grad * up, gate, approximate="tanh")
    return grad_gate, grad * activated
