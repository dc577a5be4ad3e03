"""`sglang serve` with its usual options, where `--load-format dummy` gives weights of a trained model's size.

Where COMPARE_ATTENTION is set, a layer's first prefills also run FlashAttention-3, and print the difference.
"""

import functools
import os
import sys
from collections import Counter
from typing import Any

import sglang_forkable  # noqa: F401
import torch
from models import randomize
from sglang.launch_server import run_server
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.lora import lora
from sglang.srt.model_loader import loader
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

COMPARISONS = 12  # for each layer


class AdapterLoader(loader.DefaultModelLoader):
    """LoRA adapters are real files, whatever the model's load format."""

    def __init__(self, _: LoadConfig) -> None:
        super().__init__(LoadConfig())


def compare_attention() -> None:
    from kmint.engines.sglang.attention import _attend

    ours, counts = _attend.replacement, Counter[int]()

    @functools.wraps(ours)
    def both(backend: Any, *, ver: int, **call: Any) -> Any:
        result, keys = ours(backend, ver=ver, **call), call["k_cache"]
        is_prefill = call["max_seqlen_q"] > 8 and not torch.cuda.is_current_stream_capturing()
        if result is NotImplemented or not is_prefill or counts[keys.data_ptr()] == COMPARISONS:
            return result
        theirs = _attend.original(backend, ver=ver, **call | {"q": call["q"].to(keys.dtype), "out": None})
        rows = int(call["cu_seqlens_q"][-1])
        if (norm := theirs[:rows].float().norm()) > 0:  # warm-up reads an empty cache
            counts[keys.data_ptr()] += 1
            print(f"attention differs by {(result[:rows].float() - theirs[:rows]).norm() / norm}", flush=True)
        return result

    _attend.replacement = both


if __name__ == "__main__":  # SGLang's other processes are forks of this one, so they keep these changes
    loader.initialize_dummy_weights = randomize
    lora.DefaultModelLoader = AdapterLoader
    if os.getenv("COMPARE_ATTENTION"):
        compare_attention()
    load_plugins()
    run_server(prepare_server_args(sys.argv[1:]))
