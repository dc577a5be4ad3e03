"""Times a whole expert layer, and its two grouped products alone, after a plain kernel.

SGLang and DeepGEMM take part where they are installed. Writes one CSV row per case and contender.
"""

import argparse
import functools
import importlib.util
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import expert_peers as peers
import harness
import torch
from expert_cases import LAYERS, TOKENS, Routing, Weight, routings

import kmint

PEERS = {"read": "triton", "sglang": "sglang", "deepgemm": "deep_gemm", "torch": "torch"}


def layer_contenders(
    x: torch.Tensor, gate_up: Weight, down: Weight
) -> dict[str, Callable[[Routing], peers.Call]]:
    def ours(routing: Routing) -> peers.Call:
        return lambda: kmint.moe(
            x,
            gate_up.values,
            down.values,
            routing.weights,
            routing.experts,
            gate_up_scale=gate_up.scales,
            down_scale=down.scales,
        )

    return {
        "kmint": ours,
        "read": functools.partial(peers.read_floor, gate_up, down),
        "sglang": functools.partial(peers.sglang_layer, x, gate_up, down, deterministic=False),
        "sglang_deterministic": functools.partial(peers.sglang_layer, x, gate_up, down, deterministic=True),
    }


def product_contenders(weight: Weight) -> dict[str, Callable[[Routing], peers.Call]]:
    return {
        "kmint": functools.partial(peers.kmint_product, weight),
        "deepgemm_contiguous": functools.partial(peers.deepgemm_product, weight, masked=False),
        "deepgemm_masked": functools.partial(peers.deepgemm_product, weight, masked=True),
    } | ({"torch": functools.partial(peers.torch_product, weight)} if weight.scales is None else {})


def run(options: argparse.Namespace) -> Iterator[dict[str, object]]:
    taking_part = {"kmint", *(peer for peer in options.peers if importlib.util.find_spec(PEERS[peer]))}
    for layer, dtype in itertools.product(options.layers, options.dtypes):
        experts, chosen, hidden, intermediate = LAYERS[layer]
        torch.manual_seed(0)
        gate_up = Weight.random(experts, 2 * intermediate, hidden, dtype == "fp8")
        down = Weight.random(experts, hidden, intermediate, dtype == "fp8")
        for kind, tokens in itertools.product(options.routings, options.tokens):
            walk = routings(tokens, experts, chosen, kind == "skewed")
            x = torch.randn(tokens, hidden, device="cuda", dtype=torch.bfloat16)
            works = {
                "layer": layer_contenders(x, gate_up, down),
                "gate_up": product_contenders(gate_up),
                "down": product_contenders(down),
            }
            for work in options.works:
                walks = {
                    name: [make(routing) for routing in (walk[:1] if options.compile else walk)]
                    for name, make in works[work].items()
                    if name.split("_")[0] in taking_part
                }
                if options.compile:
                    for calls in walks.values():
                        calls[0]()
                    continue
                for name, time in harness.measure_walks(walks, after_plain=True).items():
                    case = {"layer": layer, "dtype": dtype, "routing": kind, "tokens": tokens, "work": work}
                    yield case | {"contender": name, "after_plain": f"{time:.2f}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    lists = {
        "layers": list(LAYERS),
        "dtypes": ["bf16", "fp8"],
        "routings": ["uniform", "skewed"],
        "works": ["layer", "gate_up", "down"],
        "peers": list(PEERS),
    }
    for name, choices in lists.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices)
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--csv", type=Path, default=Path("experts.csv"))
    parser.add_argument("--compile", action="store_true", help="only fill the contenders' kernel caches")
    options = parser.parse_args()
    harness.write_csv(options.csv, run(options))


if __name__ == "__main__":
    main()
