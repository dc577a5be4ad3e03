"""The sums of a server with several ranks, computed on one GPU.

Each rank rounds its part of a product, and the parts are added in FP32 in rank order, as by the plug-ins'
`all_reduce`. Only the roundings differ from the unsplit layer, so its backward pass serves.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._experts import MoeFunction, moe
from .._linear import linear
from .._matmul import ProductFunction
from .._rank_order import sum_in_rank_order


class Ranks(NamedTuple):
    tp: int = 1
    ep: int = 1


def linear_on_ranks(x: Tensor, weight: Tensor, bias: Tensor | None, count: int) -> Tensor:
    """A row-parallel layer: each rank has an equal part of K, and the first adds the bias."""
    result: Tensor = _Linear.apply(x, weight, bias, count)  # type: ignore[no-untyped-call]
    return result


class _Linear(ProductFunction):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, count: int) -> Tensor:  # type: ignore[override]
        ctx.save_for_backward(x, weight, bias)
        ctx.open_shape, ctx.transpose = False, True
        parts = zip(x.chunk(count, -1), weight.chunk(count, -1), strict=True)
        return sum_in_rank_order(linear(*part, None if rank else bias) for rank, part in enumerate(parts))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ProductFunction.backward(ctx, grad)[:3], None


def moe_on_ranks(*arguments: Any) -> Tensor:
    """It takes the arguments of `_Experts.forward`."""
    result: Tensor = _Experts.apply(*arguments)  # type: ignore[no-untyped-call]
    return result


class _Experts(MoeFunction):
    """Each of `ep` groups of ranks has a range of the experts, and each rank a part of their width."""

    @staticmethod
    def forward(  # type: ignore[override]
        ctx: Any,
        x: Tensor,
        gate_up: Tensor,
        down: Tensor,
        weights: Tensor,
        gate_up_bias: Tensor | None,
        down_bias: Tensor | None,
        experts: Tensor,
        options: dict[str, Any],
        ranks: Ranks,
    ) -> Tensor:
        ctx.save_for_backward(x, gate_up, down, weights, gate_up_bias, down_bias, experts)
        ctx.options = {"scale": 1.0, "limit": None} | options
        count, splits = len(down) // ranks.ep, ranks.tp // ranks.ep
        halves = 1 if options["activation"] == "gpt_oss" else 2  # its gate and up alternate

        def rows_of(whole: Tensor, split: int) -> Tensor:
            return torch.unflatten(whole, 1, (halves, splits, -1))[:, :, split].flatten(1, 2)

        def parts() -> Iterator[Tensor]:
            for rank in range(ranks.tp):
                group, split = divmod(rank, splits)
                own = slice(group * count, (group + 1) * count)
                yield moe(
                    x,
                    rows_of(gate_up[own], split),
                    down[own].chunk(splits, -1)[split],
                    weights,
                    experts - own.start if group else experts,
                    gate_up_bias=None if gate_up_bias is None else rows_of(gate_up_bias[own], split),
                    down_bias=None if down_bias is None or split else down_bias[own],
                    all_experts=len(down),
                    **options,
                )

        return sum_in_rank_order(parts())
