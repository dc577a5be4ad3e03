"""The log-probabilities that vLLM reports, rounded as a trainer's are. vLLM still draws the tokens."""

from typing import Any

import torch
from torch import Tensor

from ..._rows import log_softmax
from ..startup import Survey
from .engine import VLLM

_SAMPLE = "v1.worker.gpu.sample"

# Rows whose log-probabilities are held at a time. vLLM keeps no memory free for those of a whole prompt.
_ROWS = 256


@VLLM.hook("sample", f"{_SAMPLE}.gumbel:apply_temperature")
def _divide(logits: Tensor, expanded_idx_mapping: Tensor, temperature: Tensor) -> None:
    """PyTorch's division is correctly rounded, and Triton's is not. A temperature of 0 means greedy."""
    divisors = temperature[expanded_idx_mapping]
    logits.div_(divisors.masked_fill_(divisors == 0, 1).unsqueeze(1))


@VLLM.hook("sample", f"{_SAMPLE}.logprob:compute_token_logprobs")
def _log_probabilities(logits: Tensor, token_ids: Tensor) -> Tensor:
    """vLLM calls this to sample, to score a prompt and to verify a draft."""
    parts = zip(logits.split(_ROWS), token_ids.long().split(_ROWS), strict=True)
    return torch.cat([log_softmax(rows.float()).gather(1, tokens) for rows, tokens in parts])


def adopt(survey: Survey, config: Any) -> None:
    if config.runner_type == "generate":
        survey.take(
            "sample", {"op": "log_softmax", "columns": config.get_vocab_size(), "dtype": torch.float32}
        )
