"""The forward and backward passes of a patched model on packed sequences, beside the stock model's.

    PYTHONPATH=bench python bench/on_policy/training_step.py [results.csv] [--sequence N] [--profile]

The models have 4 layers of Llama-3.1-8B and of Qwen3-30B-A3B, with random BF16 weights. All sequences have
one length, so the stock model can take them as a batch with no mask, which is its fastest form. It runs
eagerly, with cuDNN's attention and grouped products for its experts. The contenders take two turns, each of
one untimed and three timed steps, and a time is the median by the wall clock. The exit status is 1 if a goal
is missed.
"""

import argparse
import contextlib
import copy
import gc
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import harness
import torch
from model import CONFIG as LLAMA
from torch.nn.attention import SDPBackend, sdpa_kernel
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
TOKENS = 4096, 16384
TURNS, STEPS = 2, 3

# For each `tp`, the most time that a step may take in geometric mean, as a multiple of the stock model's.
GOALS = {1: 1.0, 8: 1.1}
STOCK = 0  # in place of a `tp`
PROFILED_KERNELS = 25

Models = dict[int, Any]  # by `tp`


def build(config: Any) -> Models:
    """The stock model and the patched ones, which share its parameters."""
    with torch.device("cuda"):
        stock = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    shared = {id(parameter): parameter for parameter in stock.parameters()}
    return {STOCK: stock} | {tp: kmint.patch_model(copy.deepcopy(stock, dict(shared)), tp=tp) for tp in GOALS}


@contextlib.contextmanager
def warm_step(models: Models, tp: int, tokens: int, sequence: int) -> Iterator[Callable[[], float]]:
    """A function that takes a step and returns its milliseconds. One step has been taken already."""
    torch.manual_seed(0)
    model = models[tp]
    text = torch.randint(1, model.config.vocab_size, (tokens // sequence, sequence), device="cuda")
    positions = None
    if tp != STOCK:
        text, positions = text.view(1, -1), torch.arange(tokens, device="cuda").view(1, -1) % sequence

    def step() -> float:
        start = time.perf_counter()
        model(text, position_ids=positions, labels=text, use_cache=False).loss.backward()
        model.zero_grad()
        torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start)

    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION) if tp == STOCK else kmint.batch_invariant():
        step()
        yield step


def rows(models: Models, sequence: int) -> Iterator[dict[str, Any]]:
    for tokens in TOKENS:
        if tokens < sequence:
            continue
        samples: dict[int, list[float]] = {tp: [] for tp in models}
        peaks = {}
        for tp in [*models] * TURNS:
            with warm_step(models, tp, tokens, sequence) as step:
                torch.cuda.reset_peak_memory_stats()
                samples[tp] += (step() for _ in range(STEPS))
                peaks[tp] = torch.cuda.max_memory_allocated() / 1e9
        times = {tp: statistics.median(samples[tp]) for tp in models}
        for tp in GOALS:
            yield {
                "model": models[STOCK].config.model_type,
                "tokens": tokens,
                "sequence": sequence,
                "tp": tp,
                "stock_ms": round(times[STOCK], 1),
                "patched_ms": round(times[tp], 1),
                "time_ratio": round(times[tp] / times[STOCK], 3),
                "stock_gb": round(peaks[STOCK], 2),
                "patched_gb": round(peaks[tp], 2),
            }


def print_profiles(models: Models, tokens: int, sequence: int) -> None:
    for tp in models:
        with (
            warm_step(models, tp, tokens, sequence) as step,
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile,
        ):
            step()
        kernels = sorted(profile.key_averages(), key=lambda kernel: -kernel.device_time_total)
        total = sum(kernel.device_time_total for kernel in kernels) / 1e3
        name = "stock" if tp == STOCK else f"tp={tp}"
        print(f"{models[STOCK].config.model_type}, {tokens} tokens, {name}: {total:.1f} ms in kernels")
        for kernel in kernels[:PROFILED_KERNELS]:
            print(f"{kernel.device_time_total / 1e3:8.2f} ms {kernel.count:4} calls  {kernel.key[:200]}")


def meets_goals(found: list[dict[str, Any]]) -> bool:
    met = all(row["patched_gb"] <= row["stock_gb"] for row in found)
    for tp, goal in GOALS.items():
        ratio = statistics.geometric_mean(row["time_ratio"] for row in found if row["tp"] == tp)
        print(f"tp={tp}: {ratio:.3f} times the stock model's time in geometric mean; the goal is {goal}")
        met &= ratio <= goal
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default="training_step.csv")
    lengths = [1 << bits for bits in range(7, 15)]
    parser.add_argument("--sequence", type=int, choices=lengths, default=2048, help="tokens in each sequence")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take the most time")
    options = parser.parse_args()
    found: list[dict[str, Any]] = []
    for config in LLAMA, QWEN:
        models = build(config)
        found += rows(models, options.sequence)
        if options.profile:
            print_profiles(models, TOKENS[-1], options.sequence)
        del models  # the next model's peak must not count these weights
        gc.collect()
    harness.write_csv(options.results, found)
    sys.exit(0 if meets_goals(found) else 1)


if __name__ == "__main__":
    main()
