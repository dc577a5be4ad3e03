"""The stand-in for the router."""

import numpy as np
from standin import stands_in, store, wide


@stands_in
def route(
    logits,
    weights,
    experts,
    bias,
    scoring,
    groups,
    top_groups,
    renormalize,
    scale,
    shared_experts,
    shared_weight,
    **_,
):
    x = wide(logits).reshape(-1, logits.shape[-1])
    scores = 1 / (1 + np.exp(-x)) if scoring else np.exp(x) / np.exp(x).sum(-1, keepdims=True)
    ranked = x if bias is None else scores + wide(bias)
    if groups:
        grouped = np.sort(ranked.reshape(len(x), groups, x.shape[-1] // groups))
        places = np.argsort(-grouped[..., -1 if bias is None else -2 :].sum(-1), kind="stable").argsort()
        ranked = np.where(np.repeat(places < top_groups, grouped.shape[-1], -1), ranked, -np.inf)
    best = np.argsort(-ranked, kind="stable")[:, : experts.shape[-1] - shared_experts]
    chosen = np.take_along_axis(scores, best, -1)
    chosen = scale * chosen / (chosen.sum(-1, keepdims=True) if renormalize else 1)
    shared = np.tile(x.shape[-1] + np.arange(shared_experts), (len(x), 1))
    store(experts, np.hstack([best, shared]))
    store(weights, np.hstack([chosen, np.full(shared.shape, shared_weight)]))
