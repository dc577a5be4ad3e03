"""SGLang's sampler, and the softmax and top-k of EAGLE's drafts."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._rows import argmax, softmax_topk
from ..._sample import sample
from ..startup import Survey
from .engine import SGLANG


def _draw(logits: Tensor, info: Any, positions: Tensor) -> Tensor:
    if info.facts.all_greedy:
        return argmax(logits)
    seeds = info.sampling_seeds
    if seeds is None:  # in the normal mode, where tensor-parallel ranks seed PyTorch's generator alike
        seeds = torch.randint(2**62, logits.shape[:1], device=logits.device)
    return sample(
        logits,
        seeds,
        positions,
        temperature=info.temperatures,
        top_k=info.top_ks,
        top_p=info.top_ps,
        min_p=info.min_ps,
        filter_order="joint",
        index_dtype=torch.int32,
    )[0]


def _log_probabilities(logits: Tensor, info: Any) -> Tensor:
    """By PyTorch's operator, which SGLang also calls to score a prompt and to verify a draft. So all three
    run one kernel, which is kmint's in the deterministic mode.

    A greedy request has a temperature of 1, so it gets the same bits beside requests that sample.
    """
    from sglang.srt.layers.sampler import SGLANG_RETURN_ORIGINAL_LOGPROB

    raw = info.facts.all_greedy or SGLANG_RETURN_ORIGINAL_LOGPROB
    return torch.log_softmax(logits if raw else logits / info.temperatures, dim=-1)


@SGLANG.hook("sample", "srt.layers.sampler:Sampler.forward", tested_source="c19916d2caf5")
def _sampler(
    self: Any,
    logits_output: Any,
    sampling_info: Any,
    return_logprob: bool,
    top_logprobs_nums: list[int],
    token_ids_logprobs: list[list[int]],
    positions: Tensor,
    *,
    logprob_logits: Tensor | None = None,
) -> Tensor:
    logits = logits_output.next_token_logits
    tokens = _draw(logits, sampling_info, positions)
    if return_logprob:
        logs = _log_probabilities(logits if logprob_logits is None else logprob_logits, sampling_info)
        if logprob_logits is not None:
            logs.clamp_(min=torch.finfo(logs.dtype).min)

    # Only SGLang's sampler can return the set that it drew from. Requests that ask for it get that sampler's
    # tokens, and the others keep kmint's, so that neither kind depends on its neighbours.
    masked = sampling_info.sampling_mask_batch_indices
    if masked is not None:
        theirs = _sampler.original(self, logits_output, sampling_info, False, [], [], positions)
        tokens[masked] = theirs[masked].to(tokens.dtype)

    if return_logprob:
        processor = self.output_logprob_processor
        processor.compute_logprobs(logs, top_logprobs_nums, token_ids_logprobs, tokens).write_output_to(
            logits_output
        )
    self._sync_token_ids_across_tp(tokens, sampling_info)
    return tokens


class _PendingSoftmax(NamedTuple):
    """Stands for a draft's probabilities, which SGLang passes straight to its top-k."""

    logits: Tensor
    temperatures: Tensor | None


@SGLANG.hook("softmax_topk", "srt.speculative.spec_utils:renorm_draft_probs", tested_source="473f299f385a")
def _draft_softmax(next_token_logits: Tensor, sampling_info: Any, use_rejection_sampling: bool) -> Any:
    tempered = use_rejection_sampling and len(next_token_logits) > 0
    return _PendingSoftmax(next_token_logits, sampling_info.temperatures if tempered else None)


@SGLANG.hook("softmax_topk", "srt.utils.common:fast_topk")
def _draft_topk(values: Any, topk: int, dim: int) -> Any:
    if not isinstance(values, _PendingSoftmax):
        return NotImplemented
    return softmax_topk(values.logits, topk, temperature=values.temperatures)


def adopt(survey: Survey, config: Any, is_draft: bool) -> None:
    from sglang.srt.runtime_context import get_spec

    vocabulary = getattr(config.hf_config, "draft_vocab_size", None) or config.vocab_size
    rows = {"columns": vocabulary, "dtype": torch.float32}
    if not is_draft:
        ops = ["argmax", "sample", *(["log_softmax"] if survey.choice.is_deterministic else [])]
        survey.take("sample", *({"op": op, **rows} for op in ops), through=_sampler)
    elif k := get_spec().speculative_eagle_topk:
        survey.take("softmax_topk", {"op": "softmax_topk", **rows, "k": k}, through=_draft_softmax)
