"""The forward and backward passes of a patched model on packed sequences, beside the stock model's.

    PYTHONPATH=bench python bench/on_policy/training_step.py [results.csv]

The models have 4 layers of Llama-3.1-8B and of Qwen3-30B-A3B, with random BF16 weights. All sequences have
2048 tokens, so the stock model can take them as a batch with no mask, which is its fastest form. Each time is
the median of 3 runs by the wall clock.
"""

import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import harness
import torch
from model import CONFIG as LLAMA
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import kmint

QWEN = Qwen3MoeConfig(
    hidden_size=2048,
    moe_intermediate_size=768,
    num_experts=128,
    num_experts_per_tok=8,
    norm_topk_prob=True,
    num_hidden_layers=4,
    num_attention_heads=32,
    num_key_value_heads=4,
    head_dim=128,
    vocab_size=151936,
)
SEQUENCE, TOKENS, RUNS = 2048, (4096, 16384), 3


def measure(model: torch.nn.Module, tokens: int, patched: bool) -> tuple[float, float]:
    """Milliseconds, and the peak in GB."""
    torch.manual_seed(0)
    text = torch.randint(1, model.config.vocab_size, (tokens // SEQUENCE, SEQUENCE), device="cuda")
    positions = torch.arange(SEQUENCE, device="cuda").expand_as(text)
    if patched:
        text, positions = text.view(1, -1), positions.reshape(1, -1)
    times = []
    torch.cuda.reset_peak_memory_stats()
    with kmint.batch_invariant(patched):
        for _ in range(1 + RUNS):  # the first run loads the kernels
            torch.cuda.synchronize()
            start = time.perf_counter()
            model(text, position_ids=positions, labels=text, use_cache=False).loss.backward()
            model.zero_grad()
            torch.cuda.synchronize()
            times.append(1e3 * (time.perf_counter() - start))
    return statistics.median(times[1:]), torch.cuda.max_memory_allocated() / 1e9


def rows() -> Iterator[dict[str, object]]:
    for config in LLAMA, QWEN:
        with torch.device("cuda"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        stock = {tokens: measure(model, tokens, patched=False) for tokens in TOKENS}
        for tp in 1, 8:
            for tokens in TOKENS:
                ours = measure(kmint.patch_model(model, tp=tp), tokens, patched=True)
                yield {
                    "model": config.model_type,
                    "tokens": tokens,
                    "tp": tp,
                    "stock_ms": f"{stock[tokens][0]:.1f}",
                    "patched_ms": f"{ours[0]:.1f}",
                    "time_ratio": f"{ours[0] / stock[tokens][0]:.3f}",
                    "stock_gb": f"{stock[tokens][1]:.2f}",
                    "patched_gb": f"{ours[1]:.2f}",
                }


if __name__ == "__main__":
    harness.write_csv(Path(sys.argv[1] if len(sys.argv) > 1 else "training_step.csv"), rows())
