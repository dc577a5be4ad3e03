"""Times a model's decode graph and prefill in SGLang, and checks its logits across batches.

    python sglang_model.py qwen normal >> results.jsonl
    KMINT_OPS=all python sglang_model.py qwen deterministic --compare >> results.jsonl

Each line of output is some of one run's results, for report.py.
"""

import json
import os
from typing import Any
from unittest import mock

import sglang_setup
import timing
import torch
from models import prompts
from sglang.benchmark import model_batch
from sglang.srt.plugins import load_plugins
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang_setup import BATCHES

PROMPT, PREFILL, STEPS = 32, 4096, 3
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
    print(json.dumps(run | results), flush=True)


class Model:
    def __init__(self, runner: Any) -> None:
        self.runner = runner

    def prefill(self, batch: list[list[int]], samplings: list[dict[str, Any]] | None = None) -> Any:
        """The last tokens' logits, and SGLang's batch."""
        self.runner.clear()
        requests = model_batch.prepare_synthetic_inputs_for_latency_test(len(batch), 0, batch, STEPS + 1)
        for request, sampling in zip(requests, samplings or [], strict=False):
            request.sampling_params = SamplingParams(max_new_tokens=1, **sampling)
        return self.runner.extend(requests)[1:]

    def generate(self, size: int) -> torch.Tensor:
        """The first prompt's logits at each step. The tokens are given, so all modes do the same work."""
        logits, batch = self.prefill(prompts(size, PROMPT))
        steps = [logits[0].clone()]
        for tokens in torch.tensor(prompts(size, STEPS), device="cuda").unbind(1):
            steps.append(self.runner.decode(tokens.contiguous(), batch)[1][0].clone())
        return torch.stack(steps)


def compare(model: Model) -> None:
    import agreement
    import sglang_sampler

    from kmint.engines.sglang import SGLANG, mla, norms

    def eager_logits() -> torch.Tensor:
        """A replayed graph would call no hook."""
        long, _ = model.prefill(prompts(1, 300))
        logits = [long.clone()]
        _, batch = model.prefill(prompts(max(BATCHES) // 4, 4))
        tokens = torch.tensor(prompts(batch.batch_size(), 1), device="cuda")[:, 0]
        with mock.patch.object(model.runner.torch_runner, "decode_cuda_graph_runner", None):
            return torch.cat([*logits, model.runner.decode(tokens, batch)[1]])

    # These only save launches and copies, and so must change no bit.
    with_shortcuts = eager_logits()
    with (
        mock.patch.object(norms, "joined_view", return_value=None),
        mock.patch.object(norms, "Quantized", return_value=None),
    ):
        emit(shortcuts_keep_bits=with_shortcuts.equal(eager_logits()))

    hooks = [hook for hook in (*SGLANG.hooks, mla.TORCH_BMM) if hook.op not in (None, "sample")]
    with agreement.compared(hooks) as worst:
        eager_logits()
    emit(agreement=worst)

    sampler, calls = model.runner.torch_runner.sampler, []
    with sampler.register_forward_pre_hook(lambda _, args: calls.append(args)):
        model.prefill(prompts(len(SAMPLINGS), 8), SAMPLINGS)
    output, info, *_, positions = calls[-1]
    emit(sampler=sglang_sampler.compare(sampler, output, info, positions))


@torch.no_grad()
def measure(server_args: Any, port_args: Any, *_: Any) -> None:
    model = Model(model_batch._load_rank_model(server_args, port_args, 0, 0, False)[0])
    if os.getenv("KMINT_OPS"):
        import kmint

        emit(stats_at_start=kmint.stats())
    alone, *batched = map(model.generate, BATCHES)
    assert alone.isfinite().all(), "the logits are not finite"
    assert alone.std() > 0.1, "the logits hardly vary"
    emit(bit_equal=all(map(alone.equal, batched)), gpu=torch.cuda.get_device_name())
    long_prompt = prompts(1, PREFILL)
    model.prefill(long_prompt)
    if os.getenv("KMINT_OPS"):
        emit(stats_at_end=kmint.stats())
    if options.compare:
        compare(model)

    def graph_at(size: int) -> torch.cuda.CUDAGraph:
        return timing.graph_of(lambda: model.generate(size))

    with turns.alone():
        emit(**{f"decode {size}": timing.replay_microseconds(graph_at(size)) for size in BATCHES})
    timing.kernel_microseconds(lambda: None)  # the profiler starts slowly, and must not be on for the above
    with turns.alone():
        kernels = timing.kernel_microseconds(lambda: model.prefill(long_prompt))
        emit(prefill=timing.without_attention(kernels))
        if options.kernels:
            emit(kernels=kernels)
            emit(**{f"kernels {size}": timing.kernel_microseconds(graph_at(size).replay) for size in BATCHES})


if __name__ == "__main__":
    parser = sglang_setup.parser(__doc__)
    parser.add_argument(
        "--compare", action="store_true", help="also compare each hook with SGLang's function"
    )
    parser.add_argument("--kernels", action="store_true", help="also list the kernels of each figure")
    options = parser.parse_args()
    turns = timing.Turns()
    load_plugins()
    model_batch.get_tokenizer = lambda *args, **kwargs: None
    model_batch.latency_test = measure  # what SGLang's own benchmark runs once it has set the process up
    arguments = model_batch.ServerArgs(**sglang_setup.settings(options))
    model_batch.main(arguments, model_batch.ModelBatchArgs(batch_size=BATCHES))
