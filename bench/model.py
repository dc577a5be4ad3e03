"""An unmodified transformers Llama in batch-invariant mode, beside stock PyTorch.

    python bench/model.py [results.csv]

The model has Llama-3.1-8B's configuration with 4 of its 32 layers, and random BF16 weights. Each time is the
median of a few runs by the wall clock, since host time counts, and the contenders take turns. The exit status
is 1 if a goal is missed.
"""

import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import harness
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import kmint

CONFIG = LlamaConfig(
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=4,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128256,
    max_position_embeddings=131072,
    rms_norm_eps=1e-5,
    rope_parameters={
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    pad_token_id=0,
    eos_token_id=None,
)
BATCH, PROMPT_TOKENS, NEW_TOKENS, TRAINING_TOKENS = 8, 3000, 64, 4096
RUNS = 3

# The least speed that each case must have, as a multiple of stock PyTorch's.
GENERATE_GOAL, TRAINING_GOAL = 0.9, 1 / 1.2

Work = Callable[[], object]


def cases() -> Iterator[tuple[str, Work, float]]:
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
        prompts = torch.randint(1, CONFIG.vocab_size, (BATCH, PROMPT_TOKENS))
        text = torch.randint(1, CONFIG.vocab_size, (1, TRAINING_TOKENS))
        # With padding, transformers passes a mask and repeats the keys' heads, so other kernels run.
        ragged = torch.arange(PROMPT_TOKENS) >= 37 * torch.arange(BATCH)[:, None]

    def generate(mask: torch.Tensor) -> Work:
        return lambda: model.eval().generate(
            prompts, attention_mask=mask.long(), max_new_tokens=NEW_TOKENS, do_sample=False
        )

    def train() -> None:
        """The forward and backward passes. An optimiser would add the same time to both contenders."""
        model.train()(text, labels=text).loss.backward()
        model.zero_grad()

    yield "generate", generate(torch.ones_like(ragged)), GENERATE_GOAL
    yield "generate, left-padded", generate(ragged), GENERATE_GOAL
    yield "training step", train, TRAINING_GOAL


def milliseconds(work: Work, invariant: bool) -> float:
    with kmint.batch_invariant(invariant):
        return harness.host_microseconds(work, until_done=True) / 1e3


def measure(name: str, work: Work, goal: float) -> dict[str, object]:
    runs = [(milliseconds(work, False), milliseconds(work, True)) for _ in range(1 + RUNS)]
    stock, routed = map(statistics.median, zip(*runs[1:], strict=True))  # the first run loads the kernels
    return {
        "case": name,
        "pytorch_ms": f"{stock:.1f}",
        "kmint_ms": f"{routed:.1f}",
        "speed": f"{stock / routed:.3f}",
        "goal": f"{goal:.3f}",
        "met": stock / routed >= goal,
    }


if __name__ == "__main__":
    torch.manual_seed(0)
    rows = [measure(*case) for case in cases()]
    harness.write_csv(Path(sys.argv[1] if len(sys.argv) > 1 else "model.csv"), rows)
    sys.exit(not all(row["met"] for row in rows))
