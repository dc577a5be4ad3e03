"""Times linear layers and expert layers with 4-bit weights, after a plain kernel, beside the same in BF16.

Writes one CSV row per case and contender.
"""

import argparse
import functools
from collections.abc import Iterator
from pathlib import Path

import harness
import torch
from expert_cases import routings

import kmint

# (N, K) of Llama-3.1-8B's four layers, and two of Llama-3.3-70B's on eight GPUs.
LAYERS = [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (1280, 8192), (8192, 3584)]
# (experts, chosen, hidden, intermediate, format, group, activation)
EXPERT_LAYERS = {
    "gpt-oss-120b": (128, 4, 2880, 2880, "mxfp4", 32, "gpt_oss"),
    "kimi-k2/8": (384, 8, 7168, 256, "int4", 32, "silu"),
}
TOKENS = [1, 16, 64, 256, 4096]
GROUPS = {"int4": 128, "int4_zeros": 128, "mxfp4": 32, "nvfp4": 16}


def random_packed(name: str, group: int, *shape: int) -> kmint.PackedWeight:
    def integers(low: int, high: int, columns: int) -> torch.Tensor:
        return torch.randint(low, high, (*shape[:-1], columns), device="cuda", dtype=torch.uint8)

    groups = shape[-1] // group
    scales = integers(117, 121, groups)
    if name != "mxfp4":
        scales = torch.exp2(scales - 126.0).to(torch.float8_e4m3fn if name == "nvfp4" else torch.bfloat16)
    zeros = integers(0, 16, groups) if name == "int4_zeros" else None
    codes = integers(0, 256, shape[-1] // 2)
    return kmint.pack_weight(codes, scales, format=name.removesuffix("_zeros"), zeros=zeros)


def random_bf16(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(shape[-1] ** -0.5)


def dense(formats: list[str]) -> Iterator[tuple[str, int, dict[str, harness.Walk]]]:
    for n, k in LAYERS:
        weights = {"bf16": harness.copies_of(random_bf16(n, k))}
        for name in formats:
            count = len(harness.copies_of(random_packed(name, GROUPS[name], n, k).data))
            weights[name] = [random_packed(name, GROUPS[name], n, k) for _ in range(count)]
        for tokens in TOKENS:
            x, out = random_bf16(tokens, k), random_bf16(tokens, n)
            walks = {
                name: [functools.partial(kmint.linear, x, weight, out=out) for weight in copies]
                for name, copies in weights.items()
            }
            yield f"{n}x{k}", tokens, walks


def experts() -> Iterator[tuple[str, int, dict[str, harness.Walk]]]:
    for layer, (count, chosen, hidden, intermediate, name, group, activation) in EXPERT_LAYERS.items():
        shapes = (count, 2 * intermediate, hidden), (count, hidden, intermediate)
        weights = {
            "bf16": [random_bf16(*shape) for shape in shapes],
            name: [random_packed(name, group, *shape) for shape in shapes],
        }
        for tokens in TOKENS:
            x, walk = random_bf16(tokens, hidden), routings(tokens, count, chosen, skewed=False)
            walks = {
                name: [
                    functools.partial(
                        kmint.moe, x, *pair, routing.weights, routing.experts, activation=activation
                    )
                    for routing in walk
                ]
                for name, pair in weights.items()
            }
            yield layer, tokens, walks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--formats", nargs="+", choices=list(GROUPS), default=list(GROUPS), help="of linear layers"
    )
    parser.add_argument("--csv", type=Path, default=Path("four_bit.csv"))
    options = parser.parse_args()
    torch.manual_seed(0)
    rows = (
        {"layer": layer, "tokens": tokens, "contender": name, "after_plain": f"{time:.2f}"}
        for cases in (dense(options.formats), experts())
        for layer, tokens, walks in cases
        for name, time in harness.measure_walks(walks, after_plain=True).items()
    )
    harness.write_csv(options.csv, rows)


if __name__ == "__main__":
    main()
