"""The expert layers that experts.py times, with random weights and routings."""

from dataclasses import dataclass

import torch

BLOCK = 128
TOKENS = [1, 16, 64, 512, 4096]
# (experts, chosen, hidden, intermediate): Qwen3-30B-A3B, and one of eight ranks of DeepSeek-V3.
LAYERS = {"qwen3": (128, 8, 2048, 768), "deepseek": (256, 8, 7168, 256)}


@dataclass
class Weight:
    """[E, N, K], with block scales if it is FP8."""

    values: torch.Tensor
    scales: torch.Tensor | None

    @classmethod
    def random(cls, experts: int, n: int, k: int, fp8: bool) -> "Weight":
        values = torch.randn(experts, n, k, device="cuda", dtype=torch.bfloat16)
        if not fp8:
            return cls(values.mul_(k**-0.5), None)
        scales = (torch.rand(experts, n // BLOCK, k // BLOCK, device="cuda") + 0.5) * k**-0.5
        return cls(values.to(torch.float8_e4m3fn), scales)


@dataclass
class Routing:
    weights: torch.Tensor
    experts: torch.Tensor
    counts: torch.Tensor

    @classmethod
    def random(cls, tokens: int, experts: int, chosen: int, skewed: bool) -> "Routing":
        """Each token takes distinct experts: with equal odds, or with odds of 1, 1/2, 1/3, ..."""
        odds = (
            1 / (1 + torch.randperm(experts, device="cuda")) if skewed else torch.ones(experts, device="cuda")
        )
        picks = odds.expand(tokens, -1).multinomial(chosen)
        weights = torch.randn(tokens, chosen, device="cuda").softmax(-1)
        return cls(weights, picks.int(), picks.flatten().bincount(minlength=experts).int())


def routings(tokens: int, experts: int, chosen: int, skewed: bool) -> list[Routing]:
    """Enough to read more than twice the L2 cache: one token's experts alone would fit in it."""
    return [Routing.random(tokens, experts, chosen, skewed) for _ in range(16 if tokens == 1 else 2)]
