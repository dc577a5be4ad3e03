"""The cases of cold_start.py, each of which needs a process of its own."""

import argparse
import importlib
import importlib.util
import os
import random
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import torch
import triton
import triton.language as tl
from transformers import BertConfig, BertModel, LlamaConfig, LlamaForCausalLM

import kmint

BATCHES, MOST_PROMPTS, FEWEST_TOKENS, MOST_TOKENS, NEW_TOKENS = 40, 32, 4, 512, 8
LONG_WAIT = 0.2
SMALL_LLAMA = LlamaConfig(
    hidden_size=1024,
    intermediate_size=2816,
    num_hidden_layers=4,
    num_attention_heads=16,
    num_key_value_heads=4,
    vocab_size=32000,
    pad_token_id=0,
    eos_token_id=None,
)


def seconds(work: Callable[..., object], *arguments: object) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    work(*arguments)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def padded_batches(seed: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Tokens and their mask, padded on the left."""
    draw = random.Random(seed).randint
    batches = []
    for _ in range(BATCHES):
        longest = draw(FEWEST_TOKENS, MOST_TOKENS)
        lengths = torch.tensor(
            [longest] + [draw(FEWEST_TOKENS, longest) for _ in range(draw(0, MOST_PROMPTS - 1))]
        )
        mask = (torch.arange(longest) >= longest - lengths[:, None]).long()
        batches.append(((torch.randint(1, 30000, mask.shape) * mask).cuda(), mask.cuda()))
    return batches


@torch.no_grad()
def serve(name: str, seed: int, run: Callable[[torch.Tensor, torch.Tensor], object]) -> None:
    batches = padded_batches(seed)
    run(*max(batches, key=lambda batch: batch[0].numel()))  # PyTorch's own start-up is not kmint's wait
    with kmint.batch_invariant():
        cold, warm = ([seconds(run, *batch) for batch in batches] for _ in range(2))
    waits = [first - second for first, second in zip(cold, warm, strict=True)]
    long_waits = {number: round(wait, 2) for number, wait in enumerate(waits, 1) if wait > LONG_WAIT}
    stats = kmint.stats()
    print(
        f"{name}: waited {sum(waits):.1f} s beside {sum(warm):.1f} s of work; "
        f"loaded {stats['loaded']} kernels, missed {stats['misses_absent']}, compiled {stats['compiled']}; "
        f"long waits by batch: {long_waits}"
    )


def llama(options: argparse.Namespace) -> None:
    with torch.device("cuda"):
        model = LlamaForCausalLM(SMALL_LLAMA).bfloat16().eval()
    serve(
        "Llama, BF16",
        options.seed,
        lambda tokens, mask: model.generate(
            tokens, attention_mask=mask, max_new_tokens=NEW_TOKENS, do_sample=False
        ),
    )


def bert(options: argparse.Namespace) -> None:
    with torch.device("cuda"):
        model = BertModel(BertConfig()).eval()
    serve("BERT-base, FP32", options.seed, lambda tokens, mask: model(tokens, attention_mask=mask))


def preload(options: argparse.Namespace) -> None:
    torch.zeros(1, device="cuda")
    manifest = Path(os.environ["KMINT_CACHE"]).with_name("manifest.json")
    manifest.write_bytes(subprocess.check_output(["kmint", "plan", "--model", options.config]))
    target = "sm_{}{}".format(*torch.cuda.get_device_capability())
    command = ["kmint", "warm", manifest, "--target", target, "--cache", manifest.with_name("warmed")]
    warming = seconds(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))
    loading = seconds(kmint.preload, manifest)
    print(
        f"preload of {kmint.stats()['compiled']} kernels: {loading:.1f} s; kmint warm: {warming:.1f} s; "
        f"ratio {loading / warming:.2f}"
    )


@triton.jit
def _product(a: tl.tensor, weight: tl.tensor, out: tl.tensor, n: tl.constexpr, k: tl.constexpr) -> None:
    rows, depth = tl.arange(0, 128), tl.arange(0, 64)
    columns = tl.program_id(0) * 128 + rows
    sums = tl.zeros((128, 128), tl.float32)
    for start in range(0, k, 64):
        left = tl.load(a + rows[:, None] * k + start + depth)
        right = tl.load(weight + columns * k + start + depth[:, None])
        sums = tl.dot(left, right, sums)
    tl.store(out + rows[:, None] * n + columns, sums.to(tl.bfloat16))


def first_calls(_: argparse.Namespace) -> None:
    contenders: dict[str, Callable[[torch.Tensor, torch.Tensor, torch.Tensor], object]] = {
        "Triton": lambda a, weight, out: _product[(len(weight) // 128,)](a, weight, out, *weight.shape)
    }
    if importlib.util.find_spec("deep_gemm"):
        product = importlib.import_module("deep_gemm").bf16_gemm_nt
        contenders["DeepGEMM"] = lambda a, weight, out: product(a, weight, out, compiled_dims="nk")
    # Last, so that its compiles in the background slow no other contender.
    contenders["kmint"] = lambda a, weight, out: kmint.matmul(a, weight.T, out=out)
    layers = [
        [torch.zeros(shape, dtype=torch.bfloat16, device="cuda") for shape in [(128, k), (n, k), (128, n)]]
        for n, k in [(6144, 4096), (4096, 14336)]
    ]
    for name, call in contenders.items():
        first, second = (seconds(call, *layer) for layer in layers)
        print(f"{name}: first call {first:.2f} s; first call of a second layer {second:.2f} s")
