"""The gate of a gated MLP, as an op of its own."""

from typing import Any, overload

import torch
from torch import Tensor

from ._bridge import as_rows, call, choice, needs_grad, refuse_out
from ._quantize import Results, Scale, result_keywords, run_on_rows

# The values of kmint_activation, also under the names that Hugging Face configs give them.
ACTIVATIONS = {
    "silu": 1,
    "swish": 1,
    "gelu_tanh": 2,
    "gelu_pytorch_tanh": 2,
    "gelu_new": 2,
    "gelu": 3,
    "clamped_silu": 4,
    "gpt_oss": 5,
}
_DEFAULT_LIMITS = {"clamped_silu": 10.0, "gpt_oss": 7.0}
_GPT_OSS_SLOPE = 1.702


def gate_keywords(op: str, name: str, activation: str | None, limit: float | None) -> dict[str, Any]:
    """The members of an op's struct for its option `name`, which is None where there is no gate."""
    if limit == 0:  # the library would take it for the default
        raise ValueError(f"{op}: limit is 0; it must be positive")
    kind = 0 if activation is None else choice(op, name, activation, ACTIVATIONS)
    return {"activation": kind} if limit is None else {"activation": kind, "limit": float(limit)}


@overload
def act_and_mul(
    x: Tensor, activation: str = ..., *, limit: float | None = ..., out: Tensor | None = ...
) -> Tensor: ...
@overload
def act_and_mul(x: Tensor, activation: str = ..., **keywords: Any) -> Any: ...
def act_and_mul(  # type: ignore[misc]
    x: Tensor,
    activation: str = "silu",
    *,
    limit: float | None = None,
    out: Results | None = None,
    out_dtype: torch.dtype | None = None,
    group_size: int | None = None,
    scale: Scale | None = None,
    ue8m0: bool = False,
) -> Any:
    """`activation(gate) * up`, rounded once, where each row of `x` is `gate` and then `up`.

    `activation` is `"silu"`, `"gelu"`, `"gelu_tanh"`, or one of two that clamp at `limit`: DeepSeek-V4's
    `"clamped_silu"`, by default at 10, and `"gpt_oss"`, by default at 7, whose gate and up alternate.

    With an FP8 `out_dtype`, the result is the `(codes, scales)` that `quantize_fp8` makes of it, with that
    function's `group_size`, `scale` and `ue8m0`.
    """
    gate = gate_keywords("act_and_mul", "activation", activation, limit)
    shape = tuple(x.shape)
    if not shape or shape[-1] % 2:
        raise ValueError(f"act_and_mul: x is {list(shape)}; its columns must be a gate and an equal up half")
    shape = (*shape[:-1], shape[-1] // 2)
    results = result_keywords("act_and_mul", x, shape, out, out_dtype, group_size, scale, ue8m0)
    if "codes" in results or not needs_grad(x):
        return run_on_rows("act_and_mul", x, results, **gate)[0]
    refuse_out("act_and_mul", out)
    return _Gate.apply(x, activation, limit)  # type: ignore[no-untyped-call]


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, activation: str, limit: float | None) -> Any:
        ctx.save_for_backward(x)
        ctx.activation, ctx.limit = activation, limit
        out = (*x.shape[:-1], x.shape[-1] // 2), x.dtype, x.device
        gate = gate_keywords("act_and_mul", "activation", activation, limit)
        return run_on_rows("act_and_mul", x, {"out": out}, **gate)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (x,) = ctx.saved_tensors
        return gate_backward(x, grad, ctx.activation, ctx.limit), None, None


def gate_backward(x: Tensor, grad: Tensor, activation: str, limit: float | None) -> Tensor:
    """The gradient of `x`, given that of `act_and_mul`'s result."""
    if torch.is_grad_enabled():  # a second derivative, which the kernel lacks
        return torch.autograd.grad(_composed(x, activation, limit), x, grad, create_graph=True)[0]
    return call(
        "act_and_mul_backward",
        input=as_rows(x),
        gradient=as_rows(grad),
        out=(x.shape, x.dtype, x.device),
        fold=True,
        **gate_keywords("act_and_mul", "activation", activation, limit),
    )[0]


def _composed(x: Tensor, activation: str, limit: float | None) -> Tensor:
    """`act_and_mul` in PyTorch's operators."""
    gate, up = (x[..., ::2], x[..., 1::2]) if activation == "gpt_oss" else x.tensor_split(2, -1)
    if limit := limit or _DEFAULT_LIMITS.get(activation):
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "gpt_oss":
        return gate * torch.sigmoid(_GPT_OSS_SLOPE * gate) * (up + 1)
    if activation.startswith("gelu"):
        return torch.nn.functional.gelu(gate, approximate="none" if activation == "gelu" else "tanh") * up
    return torch.nn.functional.silu(gate) * up
