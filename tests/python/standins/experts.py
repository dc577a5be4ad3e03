"""Stand-ins for the grouped product and the expert layer."""

import numpy as np
import torch
from standin import stands_in, store, wide
from standins.layers import gated
from standins.packed import expanded


def _weight(weight, scale, expert):
    """An expert's [N, K] matrix, scaled."""
    matrix = wide(weight[expert])
    if scale is None:
        return matrix
    own = wide(scale.reshape(-1)[0] if scale.numel() == 1 else scale[expert])
    if own.ndim == 2 and own.shape != (len(matrix), 1):
        return matrix * own.repeat(128, 0).repeat(128, 1)[: len(matrix), : matrix.shape[1]]
    return matrix * own.reshape(-1, 1)


def _product(rows, weight, scale, bias, expert, activation=0, limit=0):
    product = rows @ _weight(weight, scale, expert).T + (0 if bias is None else wide(bias[expert]))
    return gated(product, activation, limit) if activation else product


@stands_in
def grouped_matmul(
    a, b, out, offsets=None, counts=None, bias=None, a_scale=None, b_scale=None, activation=0, limit=0, **_
):
    rows, start = wide(a), 0
    if a_scale is not None:
        scale = wide(a_scale if a_scale.dim() > 1 else a_scale.reshape(-1, 1))
        rows = rows * (scale.repeat(128, -1)[..., : a.shape[-1]] if scale.shape[-1] > 1 else scale)
    for expert, given in enumerate((counts if offsets is None else offsets).clamp(0, a.shape[-2]).tolist()):
        span = (expert, slice(given)) if offsets is None else slice(start, max(start, given))
        start = max(start, given)
        store(out[span], _product(rows[span], b.mT, b_scale, bias, expert, activation, limit))


@stands_in
def moe(x, gate_up, down, weights, experts, out, activation, limit=0, **extras):
    gate_up, down = expanded(gate_up, x.dtype), expanded(down, x.dtype)
    rows, chosen = wide(x).reshape(-1, x.shape[-1]), experts.reshape(-1, experts.shape[-1])
    sums = np.zeros_like(rows)
    for token, slot in torch.nonzero((chosen >= 0) & (chosen < len(down))).tolist():
        expert = chosen[token, slot].item()
        hidden = _product(
            rows[token],
            gate_up,
            extras.get("gate_up_scale"),
            extras.get("gate_up_bias"),
            expert,
            activation,
            limit,
        )
        result = _product(hidden, down, extras.get("down_scale"), extras.get("down_bias"), expert)
        sums[token] += weights.reshape(chosen.shape)[token, slot].item() * result
    store(out, sums * extras["scale"])
