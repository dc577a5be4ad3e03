"""A stand-in for attention."""

import numpy as np
import torch
from standin import stands_in, store, wide


@stands_in
def attention(query, key, value, out, mask=None, causal=False, scale=None, log_sums=None, **_):
    q = wide(query)
    k, v = (wide(x).repeat(q.shape[1] // x.shape[1], 1) for x in (key, value))
    logits = q @ k.swapaxes(-1, -2) * (scale or q.shape[-1] ** -0.5)
    if mask is not None:
        logits += np.where(wide(mask), 0, -np.inf) if mask.dtype == torch.bool else wide(mask)
    if causal:
        logits[..., ~np.tri(*logits.shape[-2:], dtype=bool)] = -np.inf
    if log_sums is not None:
        store(log_sums, torch.as_tensor(logits).logsumexp(-1).numpy())
    weights = np.exp(logits - logits.max(-1, keepdims=True, initial=np.finfo(np.float64).min))
    store(out, weights @ v / weights.sum(-1, keepdims=True).clip(min=1))
