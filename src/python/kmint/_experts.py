"""A whole mixture-of-experts layer."""

from typing import Any

import torch
from torch import Tensor

from ._bridge import as_rows, call, copy_back, needs_grad, output, refuse_out, row_buffer
from ._gate import act_and_mul, gate_backward, gate_keywords
from ._grouped import aligned_copy, bias_gradients, grouped_matmul, weight_gradients
from ._no_gradient import call_without_gradient
from ._packed import PackedWeight, format_keywords
from ._quantize import Scale, as_scale


def moe(
    x: Tensor,
    gate_up: Tensor | PackedWeight,
    down: Tensor | PackedWeight,
    weights: Tensor,
    experts: Tensor,
    *,
    gate_up_scale: Scale | None = None,
    down_scale: Scale | None = None,
    gate_up_input_scale: Scale | None = None,
    down_input_scale: Scale | None = None,
    ue8m0: bool = False,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    limit: float | None = None,
    scale: float = 1.0,
    all_experts: int = 0,
    out: Tensor | None = None,
) -> Tensor:
    """A whole expert layer, for `x` of `[..., h]` and weights of `[E, 2I, h]` and `[E, h, I]`.

    `weights` and `experts`, each `[..., k]`, are the tokens' choices, as `route` gives them. An expert that
    is negative, or E or more, adds nothing. `scale` multiplies each sum before it is rounded. `out` may
    be `x`.

    FP8 weights need their scales: `[E]`, `[E, N]` or `[E, ceil(N / 128), ceil(K / 128)]` for a weight of
    `[E, N, K]`. Activations are quantised by the two static input scales if those are given, and otherwise
    by their own, which `ue8m0` rounds up to powers of two.

    Weights from `pack_weight` give the bits of their expansions. `limit` is `act_and_mul`'s.

    `all_experts` counts those of all expert-parallel ranks, and only helps to choose a tile.

    With 16-bit weights, the layer is differentiable in `x`, the weights, the biases and `weights`.
    """
    if scale == 0:
        raise ValueError("moe: scale is 0; it must be any other number")
    scales = gate_up_scale, down_scale, gate_up_input_scale, down_input_scale
    packing = {}
    if isinstance(gate_up, PackedWeight) and isinstance(down, PackedWeight):
        if ue8m0 or any(given is not None for given in scales):
            raise ValueError("moe: a scale or ue8m0 is given; packed weights hold their own scales")
        packing = _packing(x, gate_up, down)
        gate_up_scale, down_scale, gate_up, down = (
            gate_up.global_scale,
            down.global_scale,
            gate_up.data,
            down.data,
        )
    elif isinstance(gate_up, PackedWeight) or isinstance(down, PackedWeight):
        raise ValueError("moe: only one weight is packed; pack both or neither")
    elif needs_grad(x, gate_up, down, weights, gate_up_bias, down_bias):
        if gate_up.dtype != x.dtype or ue8m0 or any(given is not None for given in scales):
            raise NotImplementedError(
                f"moe: an input requires a gradient, and gate_up is {gate_up.dtype}; "
                f"it must be {x.dtype}, as x is, with no scales"
            )
        refuse_out("moe", out)
        options = {"activation": activation, "limit": limit, "scale": scale, "all_experts": all_experts}
        inputs = x, gate_up, down, weights, gate_up_bias, down_bias, experts
        recorded: Tensor = MoeFunction.apply(*inputs, options)  # type: ignore[no-untyped-call]
        return recorded
    result = output("moe", out, x.shape, x.dtype, x)
    (written,) = call_without_gradient(
        "moe",
        "moe",
        x=as_rows(x),
        gate_up=gate_up,
        down=down,
        weights=as_rows(weights if weights.dtype == torch.float32 else weights.float()),
        experts=as_rows(experts),
        out=row_buffer(result),
        gate_up_scale=as_scale(gate_up_scale, x),
        down_scale=as_scale(down_scale, x),
        gate_up_input_scale=as_scale(gate_up_input_scale, x),
        down_input_scale=as_scale(down_input_scale, x),
        ue8m0=ue8m0,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        **gate_keywords("moe", "activation", activation, limit),
        **packing,
        scale=float(scale),
        all_experts=all_experts,
    )
    return copy_back(result, written)


def _packing(x: Tensor, gate_up: PackedWeight, down: PackedWeight) -> dict[str, Any]:
    """Checks the sizes here, since the library sees them only rounded up."""
    if (
        down.ndim != 3
        or gate_up.shape != (down.shape[0], 2 * down.shape[2], down.shape[1])
        or x.shape[-1:] != down.shape[1:2]
    ):
        raise ValueError(
            f"moe: x is {list(x.shape)}, gate_up is {list(gate_up.shape)} and down is {list(down.shape)}; "
            "they must be [..., h], [E, 2 I, h] and [E, h, I]"
        )
    return format_keywords("moe", gate_up, down)


class MoeFunction(torch.autograd.Function):
    """Saves only its inputs. The backward pass computes the gate's input again."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        gate_up: Tensor,
        down: Tensor,
        weights: Tensor,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
        experts: Tensor,
        options: dict[str, Any],
    ) -> Tensor:
        ctx.save_for_backward(x, gate_up, down, weights, gate_up_bias, down_bias, experts)
        ctx.options = options
        return moe(
            x, gate_up, down, weights, experts, gate_up_bias=gate_up_bias, down_bias=down_bias, **options
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gate_up, down, weights, gate_up_bias, down_bias, experts = ctx.saved_tensors
        if torch.is_grad_enabled():
            raise NotImplementedError("moe: create_graph is set; the layer has no second derivative")
        wants, activation, limit = ctx.needs_input_grad, ctx.options["activation"], ctx.options["limit"]
        found: list[Tensor | None] = [None] * len(wants)
        choices = _SortedChoices(experts, len(down))
        factors = (weights.reshape(-1, 1).float() * ctx.options["scale"])[choices.order]

        # Each matrix below has one row for each choice of an expert by a token.
        rows = choices.gather(x)
        halves = grouped_matmul(rows, gate_up.mT, offsets=choices.ends, bias=gate_up_bias)
        hidden = act_and_mul(halves, activation, limit=limit)
        grad_rows = choices.gather(grad)
        grad_hidden = grouped_matmul(grad_rows, down, offsets=choices.ends)  # before the routing weight
        if wants[3]:
            dots = _row_dots(grad_hidden, hidden)
            if down_bias is not None:
                dots += (grad_rows.float() * down_bias[choices.experts.clamp(max=len(down) - 1)]).sum(1)
            dots = dots.where(choices.is_local, 0) * ctx.options["scale"]
            found[3] = dots[choices.places].view(weights.shape).to(weights.dtype)
        if wants[2]:
            found[2] = choices.weight_gradients(grad_rows, hidden.mul_(factors))
        if wants[5]:
            found[5] = choices.bias_gradients(grad_rows.mul_(factors)).to(down_bias.dtype)
        del grad_rows, hidden

        grad_halves = gate_backward(halves, grad_hidden.mul_(factors), activation, limit)
        del halves, grad_hidden
        if wants[1]:
            found[1] = choices.weight_gradients(grad_halves, rows)
        if wants[4]:
            found[4] = choices.bias_gradients(grad_halves).to(gate_up_bias.dtype)
        if wants[0]:
            # Rows of other ranks' experts are not written, and must add nothing.
            grad_rows = grouped_matmul(grad_halves, gate_up, offsets=choices.ends, out=rows.zero_())
            found[0] = grad_rows[choices.places].view(*x.shape[:-1], experts.shape[-1], x.shape[-1]).sum(-2)
        return tuple(found)


def _row_dots(a: Tensor, b: Tensor) -> Tensor:
    """In FP32, with no copy of either matrix."""
    return call("row_sum", input=a, factor=b, out=((len(a), 1), torch.float32, a.device))[0].squeeze(1)


class _SortedChoices:
    """The tokens' choices in the order of their experts. Those of experts outside the layer come last."""

    def __init__(self, experts: Tensor, count: int) -> None:
        chosen = experts.flatten()
        self.experts, self.order = chosen.where((chosen >= 0) & (chosen < count), count).sort(stable=True)
        self.is_local = self.experts < count
        numbers = torch.arange(count, dtype=chosen.dtype, device=chosen.device)
        self.ends = torch.searchsorted(self.experts, numbers, right=True, out_int32=True)
        self.places = self.order.argsort()  # where each choice is in that order
        self._tokens = self.order // experts.shape[-1]

    def gather(self, x: Tensor) -> Tensor:
        """The row of `x` for each choice."""
        return x.reshape(-1, x.shape[-1]).index_select(0, self._tokens)

    def weight_gradients(self, grad: Tensor, rows: Tensor) -> Tensor:
        """Both are new, contiguous matrices, so only their widths can be unaligned."""
        left, right = (aligned_copy(x) if x.shape[1] % 8 else x for x in (grad, rows))
        return weight_gradients(left, right, self.ends)[:, : grad.shape[1], : rows.shape[1]]

    def bias_gradients(self, grad: Tensor) -> Tensor:
        return bias_gradients(grad.where(self.is_local.unsqueeze(1), 0), self.ends)
