"""The cases of bench/paged_attention.py."""

import itertools
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

import torch

PAGE_SIZES = 1, 64


class Layer(NamedTuple):
    heads: int
    key_heads: int
    width: int
    window: int | None = None
    has_sinks: bool = False

    @property
    def is_latent(self) -> bool:
        return self.width == 576


class Batch(NamedTuple):
    queries: int  # of each request
    lengths: list[int]  # with those queries


class Case(NamedTuple):
    set_name: str
    layer_name: str
    batch_name: str
    layer: Layer
    batch: Batch
    page_size: int


GROUPED = {"llama": Layer(32, 8, 128), "qwen": Layer(32, 4, 128), "rank": Layer(8, 1, 128)}
LATENT = {"mla": Layer(16, 1, 576)}
WINDOWED = {"gpt-oss": Layer(64, 8, 64, 128, has_sinks=True), "gemma-3": Layer(32, 16, 128, 1024)}

# Log-normal lengths with a median of 2000.
MIX = torch.empty(32).log_normal_(7.6, 1, generator=torch.Generator().manual_seed(0)).int().tolist()
DECODES = {
    "1x2k": Batch(1, [2048]),
    "1x32k": Batch(1, [32768]),
    "8x4k": Batch(1, [4096] * 8),
    "32x2k": Batch(1, [2048] * 32),
    "32x8k": Batch(1, [8192] * 32),
    "128x1k": Batch(1, [1024] * 128),
    "mix": Batch(1, MIX),
}
PREFILLS = {
    "1k": Batch(1024, [1024]),
    "4k": Batch(4096, [4096]),
    "16k": Batch(16384, [16384]),
    "2k after 8k": Batch(2048, [10240]),
}
SETS = {
    "decode": (GROUPED, DECODES),
    "verify": (GROUPED, {"8x4k": Batch(4, [4096] * 8)}),
    "prefill": (GROUPED, PREFILLS),
    "window-decode": (WINDOWED, DECODES),
    "window-prefill": (WINDOWED, PREFILLS),
    "mla-decode": (LATENT, DECODES),
    "mla-prefill": (LATENT, PREFILLS),
    "fp8": (GROUPED, {"32x8k": DECODES["32x8k"]}),
}


def fixed_cases() -> Iterator[Case]:
    for name, (layers, batches) in SETS.items():
        for layer, batch, page_size in itertools.product(layers, batches, PAGE_SIZES):
            yield Case(name, layer, batch, layers[layer], batches[batch], page_size)


def random_cases(seed: int) -> Iterator[Case]:
    """Head counts and lengths that no kernel was tuned on."""
    draw = random.Random(seed)

    def log_uniform(least: int, most: int) -> int:
        return round(math.exp(draw.uniform(math.log(least), math.log(most))))

    for phase, count in {"decode": 12, "verify": 4, "prefill": 8}.items():
        for _ in range(count):
            key_heads = draw.choice([1, 2, 4, 8])
            layer = Layer(key_heads * draw.choice([2, 3, 4, 5, 7, 8, 12, 16]), key_heads, 128)
            if phase == "prefill":
                queries = log_uniform(512, 8192)
                batch = Batch(queries, [queries + draw.choice([0, log_uniform(256, 16384)])])
            else:
                requests = log_uniform(1, 128)
                longest = log_uniform(1024, min(32768, 262144 // requests))
                lengths = [draw.randint(longest // 2, longest) for _ in range(requests)]
                batch = Batch(1 if phase == "decode" else 4, lengths)
            batch_name = f"{len(batch.lengths)}x{batch.queries} of {max(batch.lengths)}"
            layer_name = f"{layer.heads}/{key_heads}"
            yield Case(f"random-{phase}", layer_name, batch_name, layer, batch, draw.choice(PAGE_SIZES))
