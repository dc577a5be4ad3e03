"""Times a model's decode graph in vLLM, and checks its log-probabilities across batches.

python vllm_model.py qwen deterministic >> results.jsonl
KMINT_OPS=all python vllm_model.py qwen deterministic >> results.jsonl
"""

import argparse
import json
import os
from typing import Any

import timing
import torch
from models import MODELS, prompts, randomize, write_config

BATCHES, PROMPT = (1, 32), 32


def start(options: argparse.Namespace) -> Any:
    os.environ.update(
        VLLM_BATCH_INVARIANT=str(int(options.mode == "deterministic")),
        VLLM_ENABLE_V1_MULTIPROCESSING="0",  # so that the graphs are in this process
        VLLM_NO_USAGE_STATS="1",
    )
    from vllm import LLM
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    DummyModelLoader.load_weights = lambda self, model, config: randomize(model)
    return LLM(
        write_config(options.model),
        load_format="dummy",
        skip_tokenizer_init=True,
        attention_backend="TRITON_ATTN",
        moe_backend="auto" if os.getenv("KMINT_OPS") else "triton",
        kernel_config={"enable_jit_warmup": False},
        compilation_config={
            "mode": 3 if options.compile else 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": [1, 8, 32],
        },
        enable_prefix_caching=False,
        max_num_seqs=max(BATCHES),
        max_model_len=128,
        max_num_batched_tokens=2048,
        kv_cache_memory_bytes=2**28,
        gpu_memory_utilization=0.05,
    )


def best_tokens(llm: Any, size: int) -> list[dict[int, float]]:
    """The log-probabilities of the first prompt's 20 best tokens, at each of 8 steps."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, logprobs=20, max_tokens=8, ignore_eos=True, detokenize=False)
    batch = [{"prompt_token_ids": tokens} for tokens in prompts(size, PROMPT)]
    steps = llm.generate(batch, sampling, use_tqdm=False)[0].outputs[0].logprobs
    return [{token: choice.logprob for token, choice in step.items()} for step in steps]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("mode", choices=["normal", "deterministic"])
    parser.add_argument("--compile", action="store_true", help="with vLLM's torch.compile")
    parser.add_argument("--kernels", action="store_true", help="also list the kernels of each figure")
    options = parser.parse_args()
    turns = timing.Turns()
    llm = start(options)

    engine = "vllm compiled" if options.compile else "vllm"
    results = {
        "engine": engine,
        "model": options.model,
        "mode": options.mode,
        "kmint": os.getenv("KMINT_OPS", ""),
    }
    alone = best_tokens(llm, 1)
    results["bit_equal"] = all(best_tokens(llm, size) == alone for size in (7, 32))
    results["first_step"], results["gpu"] = list(alone[0].items())[:4], torch.cuda.get_device_name()
    with turns.alone():
        for size in BATCHES:
            graph = timing.graph_of(lambda size=size: best_tokens(llm, size))
            results[f"decode {size}"] = timing.replay_microseconds(graph)
    print(json.dumps(results), flush=True)
    if options.kernels:
        with turns.alone():
            print(json.dumps(timing.kernel_microseconds(graph.replay)), flush=True)


if __name__ == "__main__":
    main()
