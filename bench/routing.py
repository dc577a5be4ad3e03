"""Times the router of a mixture of experts on FP32 logits, beside a kernel that only reads them.

Writes one CSV row per model and token count. Every call follows a tiny ordinary kernel, whose time counts.
"""

import argparse
import functools
from collections.abc import Iterator
from pathlib import Path

import harness
import torch

import kmint

TOKENS = (1, 64, 4096)


def measure() -> Iterator[dict[str, object]]:
    bias = torch.randn(256, device="cuda") / 8
    top8 = functools.partial(kmint.route, k=8, renormalize=True)
    routers = {
        "Qwen3-30B-A3B": (128, top8),
        "DeepSeek-V3": (
            256,
            functools.partial(top8, scoring="sigmoid", bias=bias, groups=8, top_groups=4, scale=2.5),
        ),
    }
    for model, (experts, route) in routers.items():
        for tokens in TOKENS:
            logits = torch.randn(tokens, experts, device="cuda")
            times = harness.measure({"floor": harness.read_floor, "kmint": route}, logits, after_plain=True)
            yield {"model": model, "tokens": tokens} | {name: f"{time:.2f}" for name, time in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path, help="the file to write; times are in microseconds")
    options = parser.parse_args()
    torch.manual_seed(0)
    harness.write_csv(options.csv, measure())


if __name__ == "__main__":
    main()
