"""Times a model's decode graph in vLLM, and checks its log-probabilities across batches and phases.

python vllm_model.py qwen deterministic >> results.jsonl
KMINT_OPS=all python vllm_model.py qwen deterministic >> results.jsonl

With kmint in the deterministic mode, the exit status is 1 if any differ.
"""

import argparse
import json
import os
import sys
from typing import Any

import timing
import torch
from models import MODELS, prompts, randomize, write_config

DECODES = {"1x2k": (1, 2048), "32x2k": (32, 2048)}  # requests, and the context of each
LENGTHS = (1, 7, 64, 127, 333, 510, 1020, 2500)  # of the prompts whose bits are checked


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
        attention_backend="FLASH_ATTN",
        moe_backend="auto" if os.getenv("KMINT_OPS") else "triton",
        kernel_config={"enable_jit_warmup": False},
        compilation_config={
            "mode": 3 if options.compile else 0,
            "cudagraph_mode": "FULL_DECODE_ONLY",
            "cudagraph_capture_sizes": [1, 8, 32],
        },
        enable_prefix_caching=False,
        max_num_seqs=32,
        max_model_len=4096,
        max_num_batched_tokens=2048,
        kv_cache_memory_bytes=5 * 2**29,
        gpu_memory_utilization=0.05,
    )


def generate(llm: Any, batch: list[list[int]], **options: Any) -> list[Any]:
    from vllm import SamplingParams

    sampling = SamplingParams(seed=1, ignore_eos=True, detokenize=False, **options)
    return llm.generate([{"prompt_token_ids": tokens} for tokens in batch], sampling, use_tqdm=False)


def count_differences(llm: Any) -> dict[str, int]:
    """Sampled tokens' log-probabilities alone, against those in a batch and those of a prefill."""

    def steps(tokens: list[int], scores: list[Any]) -> list[tuple[int, float]]:
        return [(token, score[token].logprob) for token, score in zip(tokens, scores, strict=True)]

    def sample(batch: list[list[int]]) -> list[list[tuple[int, float]]]:
        replies = (reply.outputs[0] for reply in generate(llm, batch, max_tokens=16, logprobs=0))
        return [steps(reply.token_ids, reply.logprobs) for reply in replies]

    batch = [prompts(1, length)[0] for length in LENGTHS]
    alone = [sample([prompt])[0] for prompt in batch]
    whole = [prompt + [token for token, _ in own] for prompt, own in zip(batch, alone, strict=True)]
    scored = generate(llm, whole, max_tokens=1, prompt_logprobs=0)
    rescored = [steps(reply.prompt_token_ids[-16:], reply.prompt_logprobs[-16:]) for reply in scored]

    def differing(other: list[list[tuple[int, float]]]) -> int:
        return sum(a != b for pair in zip(alone, other, strict=True) for a, b in zip(*pair, strict=True))

    return {"tokens": 16 * len(batch), "together": differing(sample(batch)), "rescored": differing(rescored)}


def decode_graph(llm: Any, requests: int, context: int) -> torch.cuda.CUDAGraph:
    """That of a step in which every request decodes."""
    from vllm import SamplingParams

    engine, sampling = llm.llm_engine, SamplingParams(max_tokens=256, ignore_eos=True, detokenize=False)
    names = [f"{requests}-{index}" for index in range(requests)]
    for name, tokens in zip(names, prompts(requests, context), strict=True):
        engine.add_request(name, {"prompt_token_ids": tokens}, sampling)
    while len(engine.step()) < requests:
        pass
    graph = timing.graph_of(lambda: [engine.step() for _ in range(3)])
    engine.abort_request(names)
    return graph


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
    differences = results["differences"] = count_differences(llm)
    results["gpu"] = torch.cuda.get_device_name()
    print(json.dumps(results), flush=True)
    with turns.alone():
        for name, sizes in DECODES.items():
            graph = decode_graph(llm, *sizes)
            results[f"decode {name}"] = timing.replay_microseconds(graph)
    print(json.dumps(results), flush=True)
    if options.kernels:
        with turns.alone():
            print(json.dumps(timing.kernel_microseconds(graph.replay)), flush=True)
    if results["kmint"] and options.mode == "deterministic":
        sys.exit(1 if differences["together"] or differences["rescored"] else 0)


if __name__ == "__main__":
    main()
