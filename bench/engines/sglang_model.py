"""Times a model's decode graph and its prefill in SGLang with FlashAttention-3, at real contexts.

    python sglang_model.py qwen normal >> results.jsonl
    KMINT_OPS=all python sglang_model.py qwen deterministic >> results.jsonl

Each line of output is some of one run's results, for report.py. Attention's time is included.
"""

import argparse
import json
import logging
import os
from collections.abc import Callable
from typing import Any
from unittest import mock

import timing
import torch
from models import MODELS, SMALL_MODELS, prompts, randomize, write_config
from sglang.benchmark import model_batch
from sglang.srt.model_loader import loader
from sglang.srt.plugins import load_plugins
from sglang.srt.sampling.sampling_params import SamplingParams

# Log-normal, with a median of 2000.
MIX = torch.empty(32).log_normal_(7.6, 1, generator=torch.Generator().manual_seed(0)).int().tolist()
# Each request's context.
DECODES = {
    f"{requests}x{context}k": [context * 1024] * requests
    for requests, context in ((1, 2), (1, 32), (8, 4), (32, 2), (32, 8), (128, 1))
} | {"mix": MIX}
# Tokens in the cache, and new ones.
PREFILLS = {"4k": (0, 4096), "16k": (0, 16384), "2k after 8k": (8192, 2048)}
BATCHES = sorted({len(contexts) for contexts in DECODES.values()})
SAMPLINGS = [
    {"temperature": 1.0, "top_k": 50, "top_p": 0.9},
    {"temperature": 0.15, "top_p": 0.8},
    {"temperature": 0.15, "top_k": 20, "top_p": 0.7},
    {"temperature": 0.5, "min_p": 0.2},
    {"temperature": 0.0},
]


def emit(**results: Any) -> None:
    run = {
        "engine": "sglang",
        "model": options.model,
        "mode": options.mode,
        "kmint": os.getenv("KMINT_OPS", ""),
    }
    os.write(1, f"{json.dumps(run | results)}\n".encode())  # in one piece, as other runs share the file


class Model:
    def __init__(self, runner: Any) -> None:
        self.runner, self.inner = runner, runner.torch_runner
        for name in "k_buffer", "v_buffer", "kv_buffer":
            for layer in vars(self.inner.token_to_kv_pool).get(name) or []:
                layer.normal_()

    def requests(self, batch: list[list[int]]) -> list[Any]:
        """It also empties the engine."""
        self.runner.clear()
        return model_batch.prepare_synthetic_inputs_for_latency_test(len(batch), 0, batch, 4)

    def decode(self, batch: Any) -> torch.Tensor:
        """One step's logits. The tokens are given, so all modes choose the same experts."""
        tokens = torch.tensor(prompts(batch.batch_size(), 3), device="cuda")[:, 0].contiguous()
        return self.runner.decode(tokens, batch)[1]

    def decode_graph(self, contexts: list[int]) -> torch.cuda.CUDAGraph:
        """Each request has one real token. The rest of its context is the random numbers in the cache."""
        *_, batch = self.runner.extend(self.requests(prompts(len(contexts), 1)))
        table, allocator = self.inner.req_to_token_pool.req_to_token, self.inner.token_to_kv_pool_allocator
        cached = [context - 1 for context in contexts]  # the step adds a token
        for request, row, length in zip(batch.reqs, batch.req_pool_indices_cpu.tolist(), cached, strict=True):
            table[row, 1:length] = allocator.alloc(length - 1)
            request.kv.set_row_len(length)
        batch.seq_lens_cpu = torch.tensor(cached)
        batch.seq_lens = batch.seq_lens_cpu.cuda()
        batch.orig_seq_lens = batch.seq_lens.int()
        return timing.graph_of(lambda: self.decode(batch))

    def prefill(self, cached: int, new: int) -> Callable[[], Any]:
        """Runs a prompt's cached part, and returns the step that runs the rest."""
        (prompt,) = prompts(1, cached + new)
        batch = self.requests([prompt[:cached] if cached else prompt])
        if cached:
            self.runner.extend(batch)
            batch[0].full_untruncated_fill_ids.extend(prompt[cached:])
            batch[0].prefix_len, batch[0].extend_end = cached, len(prompt)
        return lambda: self.runner.extend(batch)


def compare(model: Model) -> None:
    import agreement
    import sglang_sampler

    from kmint.engines.sglang import SGLANG, mla, norms

    def eager_logits() -> torch.Tensor:
        """A replayed graph would call no hook."""
        long = model.prefill(0, 300)()[1].clone()
        *_, batch = model.runner.extend(model.requests(prompts(32, 4)))
        with mock.patch.object(model.inner, "decode_cuda_graph_runner", None):
            return torch.cat([long, model.decode(batch)])

    # These only save launches and copies, and so must change no bit.
    with_shortcuts = eager_logits()
    with (
        mock.patch.object(norms, "joined_view", return_value=None),
        mock.patch.object(norms, "Quantized", return_value=None),
    ):
        emit(shortcuts_keep_bits=with_shortcuts.equal(eager_logits()))

    # The sampler follows, and check.py compares attention.
    hooks = [hook for hook in (*SGLANG.hooks, mla.TORCH_BMM) if hook.op not in (None, "sample", "attention")]
    with agreement.compared(hooks) as worst:
        eager_logits()
    emit(agreement=worst)

    requests, calls = model.requests(prompts(len(SAMPLINGS), 8)), []
    for request, sampling in zip(requests, SAMPLINGS, strict=True):
        request.sampling_params = SamplingParams(max_new_tokens=1, **sampling)
    with model.inner.sampler.register_forward_pre_hook(lambda _, args: calls.append(args)):
        model.runner.extend(requests)
    output, info, *_, positions = calls[-1]
    emit(sampler=sglang_sampler.compare(model.inner.sampler, output, info, positions))


@torch.no_grad()
def measure(server_args: Any, port_args: Any, *_: Any) -> None:
    model = Model(model_batch._load_rank_model(server_args, port_args, 0, 0, False)[0])
    prefills = {} if options.decodes else PREFILLS
    emit(logits=model.prefill(0, 256)()[1][0, :256].tolist())
    for sizes in prefills.values():  # the engine compiles some kernels at their first call
        logits = model.prefill(*sizes)()[1]
        assert logits.isfinite().all(), "the logits are not finite"
        assert logits.std() > 0.1, "the logits hardly vary"
    model.decode_graph(DECODES["1x2k"])
    emit(gpu=torch.cuda.get_device_name(), gigabytes=round(torch.cuda.max_memory_reserved() / 1e9, 1))
    if options.compare:
        compare(model)
    if options.warm:
        return

    with turns.alone():
        for name, contexts in DECODES.items():
            emit(**{f"decode {name}": timing.replay_microseconds(model.decode_graph(contexts))})
    if prefills or options.kernels:
        profile(model, prefills)
    turns.wait_for_the_others()


def profile(model: Model, prefills: dict[str, tuple[int, int]]) -> None:
    timing.kernel_microseconds(lambda: None)  # the profiler starts slowly, and must not be on for the above
    with turns.alone():
        for name, sizes in prefills.items():
            runs = [timing.kernel_microseconds(model.prefill(*sizes)) for _ in range(5)]
            median = sorted(runs, key=lambda kernels: sum(kernels.values()))[2]
            emit(**{f"prefill {name}": sum(median.values())})
            if options.kernels:
                emit(case=name, kernels=median)
        for name, contexts in DECODES.items() if options.kernels else ():
            emit(case=name, kernels=timing.kernel_microseconds(model.decode_graph(contexts).replay))


def settings() -> dict[str, Any]:
    return {
        "model_path": write_config(options.model, layers=2 if options.warm else None),
        "enable_deterministic_inference": options.mode == "deterministic",
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "attention_backend": "fa3",
        "sampling_backend": "pytorch",
        "grammar_backend": "none",
        "disable_radix_cache": True,
        "disable_hybrid_swa_memory": True,  # `decode_graph` fills one pool
        "cuda_graph_config": {"decode": {"bs": BATCHES}, "prefill": {"backend": "disabled"}},
        "max_running_requests": max(BATCHES),
        "context_length": 40960,
        # The cache has this size however much memory other runs leave.
        "max_total_tokens": 40960 if options.warm else max(map(sum, DECODES.values())) + 1024,
        "mem_fraction_static": 0.99,
        "moe_runner_backend": options.moe_runner_backend,
        "device": "cuda",
        "random_seed": 1,
        "log_level": "warning",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS | SMALL_MODELS)
    parser.add_argument("mode", choices=["normal", "deterministic"])
    parser.add_argument(
        "--compare", action="store_true", help="also compare each hook with SGLang's function"
    )
    parser.add_argument("--kernels", action="store_true", help="also list the kernels of each figure")
    parser.add_argument("--moe-runner-backend", default="auto", help="SGLang's option")
    parser.add_argument("--decodes", action="store_true", help="time no prefill")
    parser.add_argument("--warm", action="store_true", help="time nothing: fill the caches, with two layers")
    options = parser.parse_args()
    turns = timing.Turns()
    load_plugins()
    logging.getLogger("sglang.kmint").setLevel(logging.INFO)
    loader.initialize_dummy_weights = randomize
    model_batch.get_tokenizer = lambda *args, **kwargs: None
    model_batch.latency_test = measure  # what SGLang's own benchmark runs once it has set the process up
    model_batch.main(
        model_batch.ServerArgs(**settings()), model_batch.ModelBatchArgs(batch_size=tuple(BATCHES))
    )
