"""How the SGLang benchmarks start it. The engine's own processes import this too."""

import argparse
import logging
from typing import Any

from models import MODELS, randomize, write_config
from sglang.srt.model_loader import loader

BATCHES = (1, 32, 128)

loader.initialize_dummy_weights = randomize
logging.getLogger("sglang.kmint").setLevel(logging.INFO)


def parser(description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description)
    result.add_argument("model", choices=MODELS)
    result.add_argument("mode", choices=["normal", "deterministic"])
    return result


def settings(options: argparse.Namespace) -> dict[str, Any]:
    """Every mode gets the same attention, so that the comparison is of what kmint replaces."""
    return {
        "model_path": write_config(options.model),
        "enable_deterministic_inference": options.mode == "deterministic",
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "attention_backend": "triton",
        "sampling_backend": "pytorch",
        "grammar_backend": "none",
        "disable_radix_cache": True,
        "cuda_graph_config": {"decode": {"bs": list(BATCHES)}, "prefill": {"backend": "disabled"}},
        "max_running_requests": max(BATCHES),
        # The cache has this size however much memory other runs leave.
        "context_length": 8192,
        "max_total_tokens": 8192,
        "mem_fraction_static": 0.99,
        "device": "cuda",
        "random_seed": 1,
        "log_level": "warning",
    }
