"""The layers that four_bit.py times, and random 4-bit weights as checkpoints hold them."""

import random
from dataclasses import dataclass

import torch

TOKENS = [1, 16, 64, 256, 4096]
# A linear layer's group in each format.
GROUPS = {"int4": 128, "int4_zeros": 128, "mxfp4": 32, "nvfp4": 16}
# (N, K) of Llama-3.1-8B's four layers, and two of Llama-3.3-70B's on eight GPUs.
LINEAR_LAYERS = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (1280, 8192), (8192, 3584)]
# (experts, chosen, hidden, intermediate): gpt-oss-120b, and one of eight ranks of Kimi-K2.
GPT_OSS, KIMI = (128, 4, 2880, 2880), (384, 8, 7168, 256)


@dataclass(frozen=True)
class Layer:
    """A linear layer's sizes are (N, K), and an expert layer's (experts, chosen, hidden, intermediate)."""

    format: str
    dtype: torch.dtype
    sizes: tuple[int, ...]

    @property
    def has_experts(self) -> bool:
        return len(self.sizes) == 4

    @property
    def group(self) -> int:
        return min(GROUPS[self.format], 32) if self.has_experts else GROUPS[self.format]

    @property
    def is_gpt_oss(self) -> bool:
        """MXFP4 experts have gpt-oss's gate and biases. The others have SiLU, and none."""
        return self.has_experts and self.format == "mxfp4"


def standard_layers(format: str, dtype: torch.dtype) -> list[Layer]:
    experts = GPT_OSS if format == "mxfp4" else KIMI
    return [Layer(format, dtype, sizes) for sizes in (*LINEAR_LAYERS, experts)]


def drawn_layers(format: str, dtype: torch.dtype, seed: int) -> list[Layer]:
    """Three linear layers and one of experts, with sizes that neither peer must pad."""
    draw = random.Random(f"{seed} {format}")

    def size(least: int, most: int) -> int:
        return round(least * (most / least) ** draw.random() / 256) * 256

    linear = [(size(1024, 32768), size(2048, 16384)) for _ in range(3)]
    experts = (draw.choice([32, 64, 128, 256]), draw.choice([4, 6, 8]), size(2048, 7168), size(256, 2048))
    return [Layer(format, dtype, sizes) for sizes in (*linear, experts)]


def random_bytes(low: int, high: int, *shape: int) -> torch.Tensor:
    return torch.randint(low, high, shape, device="cuda", dtype=torch.uint8)


@dataclass
class Weight:
    """[N, K] or [E, N, K], in the terms of `kmint.pack_weight`."""

    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None
    global_scale: torch.Tensor | None
    bias: torch.Tensor | None

    @classmethod
    def random(cls, layer: Layer, *shape: int) -> "Weight":
        *rows, k = shape
        groups = (*rows, k // layer.group)
        if layer.format == "mxfp4":
            scales = random_bytes(118, 121, *groups).view(torch.float8_e8m0fnu)
        elif layer.format == "nvfp4":
            scales = random_bytes(0x70, 0x7F, *groups).view(torch.float8_e4m3fn)
        else:
            scales = torch.empty(groups, device="cuda", dtype=layer.dtype).uniform_(0.002, 0.006)
        return cls(
            random_bytes(0, 256, *rows, k // 2),
            scales,
            random_bytes(4, 12, *groups) if layer.format == "int4_zeros" else None,
            torch.full(rows[:-1] or [1], 2.0**-16, device="cuda") if layer.format == "nvfp4" else None,
            torch.randn(rows, device="cuda", dtype=layer.dtype) if layer.is_gpt_oss else None,
        )
