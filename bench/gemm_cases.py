"""The sets of matrix products that gemm.py times."""

import math
import random
from dataclasses import dataclass
from itertools import product
from typing import Literal

Kind = Literal["bf16", "mla", "unaligned", "odd_a", "f32", "fp8", "block"]


@dataclass(frozen=True)
class Case:
    """`mla` is BF16 with DeepSeek's strides, and `odd_a` with an odd K and a row-major b. `fp8` has one
    scale per tensor, and `block` one per block."""

    kind: Kind
    m: int
    n: int
    k: int
    batch: int = 1


# (N, K) of Llama-3.1-8B's five layers, three of DeepSeek-V3's, and Llama-3.3-70B's qkv on eight GPUs.
LAYERS = [
    (4096, 4096),
    (6144, 4096),
    (28672, 4096),
    (4096, 14336),
    (128256, 4096),
    (2112, 7168),
    (7168, 2048),
    (256, 7168),
    (1280, 8192),
]
BLOCK_LAYERS = [(2112, 7168), (7168, 2048), (24576, 1536), (7168, 16384)]
SLOW_PATH_LAYERS = [(4096, 4096), (1280, 8192)]
RANDOM_LAYERS = 30


def _layers(kind: Kind, layers: list[tuple[int, int]], ms: list[int]) -> list[Case]:
    return [Case(kind, m, n, k) for n, k in layers for m in ms]


def _mla(kind: Kind) -> list[Case]:
    return [
        Case(kind, m, n, k, heads)
        for heads, (n, k), m in product([16, 128], [(512, 128), (128, 512)], [1, 32, 256])
    ]


def _random_layers(seed: int) -> list[Case]:
    source = random.Random(seed)

    def draw(least: int, most: int, step: int = 1) -> int:
        return step * round(math.exp(source.uniform(math.log(least), math.log(most))) / step)

    return [
        Case("bf16", draw(1, 8192), draw(2048, 32768, 64), draw(1024, 16384, 64))
        for _ in range(RANDOM_LAYERS)
    ]


def case_sets(seed: int) -> dict[str, list[Case]]:
    """Every set by name. The seed draws the random layers."""
    return {
        "decode": _layers("bf16", LAYERS, [1, 16, 64]),
        "prefill": _layers("bf16", LAYERS, [256, 1024, 4096]),
        "random": _random_layers(seed),
        "head": _layers("bf16", [(152064, 3584)], [100, 6000]),
        "mla-bf16": _mla("mla"),
        "unaligned": _layers("unaligned", SLOW_PATH_LAYERS, [1, 64, 1024]),
        "odd-a": [
            Case("odd_a", 2048, 768, 50257),
            Case("odd_a", 1, 128, 1001, 64),
            Case("odd_a", 1001, 128, 1001, 32),
        ],
        "f32": _layers("f32", SLOW_PATH_LAYERS, [1, 64, 1024]),
        "mla-fp8": _mla("fp8"),
        "bmm": [
            Case("fp8", m, n, k, batch)
            for batch, m, n, k in product([1, 16], [64, 128, 512], [256, 512, 1024], [128, 512, 1024])
        ],
        "block-decode": _layers("block", BLOCK_LAYERS, [1, 64]),
        "block-prefill": _layers("block", BLOCK_LAYERS, [3000, 4096]),
    }
