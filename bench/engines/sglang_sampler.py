"""Compares kmint's sampler with SGLang's, in the tokens that can be drawn and in their log-probabilities."""

import copy
from typing import Any

import torch
from sglang.srt.layers.sampler import Sampler, top_k_top_p_min_p_filter_sorted_probs_torch

DRAWS = 512
# A token this likely escapes that many draws less than once in a million.
LIKELY = 0.03


def compare(sampler: Any, output: Any, info: Any, positions: torch.Tensor) -> dict[str, float]:
    """The arguments are those of a call of the sampler, which must have left its logits as they were."""
    logits, rows = output.next_token_logits, len(positions)

    probabilities, order = (logits / info.temperatures).softmax(-1).sort(descending=True, stable=True)
    top_k_top_p_min_p_filter_sorted_probs_torch(probabilities, info.top_ks, info.top_ps, info.min_ps, True)
    kept = torch.zeros_like(logits).scatter_(1, order, probabilities / probabilities.sum(-1, keepdim=True))
    drawn = torch.zeros_like(logits, dtype=torch.bool)
    for step in range(DRAWS):
        drawn.scatter_(1, sampler(output, info, False, [], [], positions + step).long()[:, None], True)

    best = []
    for forward in Sampler.forward, Sampler.forward.__wrapped__:
        result = copy.copy(output)
        result.next_token_logits = logits.clone()
        forward(sampler, result, info, True, [20] * rows, [None] * rows, positions)
        best.append(torch.stack([torch.as_tensor(row) for row in result.next_token_top_logprobs_val]))
    return {
        "kept": int((kept > 0).sum()),
        "drawn": int(drawn.sum()),
        "drawn_but_not_kept": int((drawn & (kept == 0)).sum()),
        "likely_but_not_drawn": int((~drawn & (kept > LIKELY)).sum()),
        "log_probability_error": (best[0] - best[1]).abs().max().item(),
    }
