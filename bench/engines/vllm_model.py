"""Checks a model's log-probabilities in vLLM across batches and phases, and times its decodes and prefills.

    python vllm_model.py qwen deterministic >> results.jsonl
    KMINT_OPS=all python vllm_model.py qwen deterministic >> results.jsonl

Each line of output is some of one run's results, for report.py. Small models are not timed. With kmint in the
deterministic mode, the exit status is 1 if any bit differs.
"""

import argparse
import functools
import json
import math
import os
import sys
from typing import Any

import timing
import torch
from models import MODELS, SMALL_MODELS, prompts, randomize, write_config

# Requests, and the context of each.
DECODES = {f"{count}x{k}k": (count, k * 1024) for count, k in ((1, 2), (1, 32), (8, 4), (32, 2), (64, 1))}
PREFILLS = {"4k": 4096, "16k": 16384}
LENGTHS = (1, 7, 64, 127, 333, 510, 1020, 2047, 2500, 3000)  # of the prompts whose bits are checked
NEW_TOKENS = 32
BLOCK = 64  # tokens in a block of the cache


def emit(**results: Any) -> None:
    run = {
        "engine": "vllm compiled" if options.compile else "vllm",
        "model": options.model,
        "mode": options.mode,
        "kmint": os.getenv("KMINT_OPS", ""),
    }
    print(json.dumps(run | results), flush=True)


def start(is_timed: bool) -> Any:
    os.environ.update(
        VLLM_BATCH_INVARIANT=str(int(options.mode == "deterministic")),
        VLLM_ENABLE_V1_MULTIPROCESSING="0",  # so that the graphs are in this process
        VLLM_NO_USAGE_STATS="1",
        VLLM_USE_BREAKABLE_CUDAGRAPH=str(int(not options.compile)),
    )
    from vllm import LLM
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    DummyModelLoader.load_weights = lambda self, model, config: randomize(model)
    config = (MODELS | SMALL_MODELS)[options.model]
    token_bytes = (
        4 * config["num_hidden_layers"] * config["num_key_value_heads"] * config.get("head_dim", 128)
    )
    tokens = max(count * (context + 2 * BLOCK) for count, context in DECODES.values())
    graphs = {"decode_cudagraph_capture_request_sizes": sorted({count for count, _ in DECODES.values()})}
    if is_timed:  # its prefills are too long for graphs
        graphs["cudagraph_mode"] = "FULL_DECODE_ONLY"
    else:
        graphs["prefill_cudagraph_capture_token_sizes"] = [16, 128, 512]
    overrides, quantization = {}, config.get("quantization_config", {})
    if quantization.get("quant_method") == "gptq":  # only a checkpoint would show that routers keep 16 bits
        overrides["quantization_config"] = quantization | {"modules_in_block_to_quantize": ["_proj"]}
    return LLM(
        write_config(options.model),
        hf_overrides=overrides,
        load_format="dummy",
        skip_tokenizer_init=True,
        attention_backend="FLASH_ATTN",
        kernel_config={"enable_jit_warmup": False},
        compilation_config=graphs,
        enable_prefix_caching=False,
        max_num_seqs=64,
        max_model_len=33 * 1024 if is_timed else 4096,
        max_num_batched_tokens=8192 if is_timed else 1024,
        kv_cache_memory_bytes=token_bytes * tokens,
        gpu_memory_utilization=0.02,  # only what must be free at the start
    )


def generate(llm: Any, batch: list[list[int]], **settings: Any) -> list[Any]:
    from vllm import SamplingParams

    sampling = SamplingParams(seed=1, ignore_eos=True, detokenize=False, **settings)
    return llm.generate([{"prompt_token_ids": tokens} for tokens in batch], sampling, use_tqdm=False)


def count_differences(llm: Any) -> dict[str, int]:
    """Sampled tokens' log-probabilities alone, against those in a batch and those of a prefill."""

    def steps(tokens: list[int], scores: list[Any]) -> list[tuple[int, float]]:
        return [(token, score[token].logprob) for token, score in zip(tokens, scores, strict=True)]

    def sample(batch: list[list[int]]) -> list[list[tuple[int, float]]]:
        replies = (reply.outputs[0] for reply in generate(llm, batch, max_tokens=NEW_TOKENS, logprobs=0))
        return [steps(reply.token_ids, reply.logprobs) for reply in replies]

    batch = [prompts(1, length)[0] for length in LENGTHS]
    alone = [sample([prompt])[0] for prompt in batch]
    logs = {log for own in alone for _, log in own}
    assert all(map(math.isfinite, logs)), "the log-probabilities are not finite"
    assert len(logs) > NEW_TOKENS, "the log-probabilities hardly vary"
    whole = [prompt + [token for token, _ in own] for prompt, own in zip(batch, alone, strict=True)]
    rescored = [
        steps(reply.prompt_token_ids[-NEW_TOKENS:], reply.prompt_logprobs[-NEW_TOKENS:])
        for reply in generate(llm, whole, max_tokens=1, prompt_logprobs=0)
    ]

    def differing(other: list[list[tuple[int, float]]]) -> int:
        return sum(a != b for pair in zip(alone, other, strict=True) for a, b in zip(*pair, strict=True))

    tokens = NEW_TOKENS * len(batch)
    return {"tokens": tokens, "together": differing(sample(batch)), "rescored": differing(rescored)}


def decode_graph(llm: Any, requests: int, context: int) -> torch.cuda.CUDAGraph:
    """That of a step in which every request decodes."""
    from vllm import SamplingParams

    engine, sampling = llm.llm_engine, SamplingParams(max_tokens=BLOCK, ignore_eos=True, detokenize=False)
    names = [f"{requests}x{context}-{index}" for index in range(requests)]
    for name, tokens in zip(names, prompts(requests, context), strict=True):
        engine.add_request(name, {"prompt_token_ids": tokens}, sampling)
    while len(engine.step()) < requests:
        assert engine.has_unfinished_requests(), "the requests never ran together"
    graph = timing.graph_of(lambda: [engine.step() for _ in range(3)])
    engine.abort_request(names)
    return graph


def measure(llm: Any, turns: timing.Turns) -> None:
    with turns.alone():
        for name, sizes in DECODES.items():
            emit(**{f"decode {name}": timing.replay_microseconds(decode_graph(llm, *sizes))})
    timing.kernel_microseconds(lambda: None)  # the profiler starts slowly, and must not be on for the above
    with turns.alone():
        for name, length in PREFILLS.items():
            step = functools.partial(generate, llm, prompts(1, length), max_tokens=1)
            runs = [timing.kernel_microseconds(step) for _ in range(3)]
            _, median, _ = sorted(runs, key=lambda kernels: sum(kernels.values()))
            emit(**{f"prefill {name}": sum(median.values())})
            if options.kernels:
                emit(case=name, kernels=median)
        for name in ("1x2k", "32x2k") if options.kernels else ():
            emit(case=name, kernels=timing.kernel_microseconds(decode_graph(llm, *DECODES[name]).replay))


def main() -> int:
    turns, is_timed = timing.Turns(), options.model in MODELS
    llm = start(is_timed)
    differences = count_differences(llm)
    if is_timed:  # the engine compiles some kernels at their first call
        generate(llm, prompts(1, max(PREFILLS.values())), max_tokens=1)
        decode_graph(llm, 64, BLOCK)
        torch.cuda.empty_cache()
    emit(differences=differences, gpu=torch.cuda.get_device_name())
    if is_timed:
        measure(llm, turns)
    must_agree = os.getenv("KMINT_OPS") and options.mode == "deterministic"
    return 1 if must_agree and (differences["together"] or differences["rescored"]) else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS | SMALL_MODELS)
    parser.add_argument("mode", choices=["normal", "deterministic"])
    parser.add_argument("--compile", action="store_true", help="with vLLM's torch.compile")
    parser.add_argument("--kernels", action="store_true", help="also list the kernels of some figures")
    options = parser.parse_args()
    sys.exit(main())
