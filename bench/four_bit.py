"""Times linear layers and expert layers with 4-bit weights, after a plain kernel, beside their peers.

Writes one CSV row per case and contender. four_bit_report.py summarises it. Marlin is SGLang's, and Humming
is the package humming-kernels. The peer 16_bit is kmint with weights that are not packed.
"""

import argparse
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import four_bit_peers as peers
import harness
import torch
from expert_cases import routings
from four_bit_cases import GROUPS, TOKENS, Layer, Weight, drawn_layers, standard_layers

import kmint

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
PEERS = ["marlin", "humming", "humming_invariant"]
HUMMING_MODES = {"humming": False, "humming_invariant": True}
MOST_INVARIANT_TOKENS = 64  # beyond which Humming's two modes differ little

Cases = Iterator[tuple[int, dict[str, harness.Walk]]]


def packed(layer: Layer, weight: Weight) -> kmint.PackedWeight:
    format = layer.format.removesuffix("_zeros")
    return kmint.pack_weight(
        weight.codes, weight.scales, format=format, zeros=weight.zeros, global_scale=weight.global_scale
    )


def random_floats(layer: Layer, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=layer.dtype)


def is_timed(name: str, tokens: int) -> bool:
    return name != "humming_invariant" or tokens <= MOST_INVARIANT_TOKENS


def check_agreement(layer: Layer, ours: torch.Tensor, theirs: torch.Tensor) -> None:
    if not (ours - theirs).float().norm() < 0.02 * ours.float().norm():
        raise SystemExit(f"kmint and Humming disagree on {layer}")


def linear_cases(layer: Layer, names: Sequence[str], counts: Sequence[int]) -> Cases:
    weight = Weight.random(layer, *layer.sizes)
    copies = range(harness.count_of_copies(weight.codes))
    calls = {"kmint": [functools.partial(kmint.linear, weight=packed(layer, weight)) for _ in copies]}
    if "marlin" in names and peers.marlin_serves(layer):
        calls["marlin"] = [peers.marlin_linear(layer, weight) for _ in copies]
    for name, invariant in HUMMING_MODES.items():
        if name in names:
            calls[name] = [
                peers.humming_linear(peers.humming_layer(layer, weight), invariant) for _ in copies
            ]
    if "16_bit" in names:
        plain = harness.copies_of(random_floats(layer, *layer.sizes) / 64)
        calls["16_bit"] = [functools.partial(kmint.linear, weight=copy) for copy in plain]
    for tokens in counts:
        x = random_floats(layer, tokens, layer.sizes[1])
        if "humming" in calls:  # it has the same weight
            check_agreement(layer, calls["kmint"][0](x), calls["humming"][0](x))
        timed = [name for name in calls if is_timed(name, tokens)]
        yield tokens, {name: [functools.partial(call, x) for call in calls[name]] for name in timed}


def expert_cases(layer: Layer, names: Sequence[str], counts: Sequence[int]) -> Cases:
    count, chosen, hidden, intermediate = layer.sizes
    shapes = (count, 2 * intermediate, hidden), (count, hidden, intermediate)
    gate_up, down = weights = [Weight.random(layer, *shape) for shape in shapes]
    moe = functools.partial(
        kmint.moe,
        activation="gpt_oss" if layer.is_gpt_oss else "silu",
        gate_up_bias=gate_up.bias,
        down_bias=down.bias,
    )

    def kmint_experts(*pair: torch.Tensor | kmint.PackedWeight) -> peers.Experts:
        return lambda x, routing: moe(x, *pair, routing.weights, routing.experts)

    calls = {"kmint": kmint_experts(*(packed(layer, weight) for weight in weights))}
    if "marlin" in names and peers.marlin_serves(layer):
        calls["marlin"] = peers.marlin_experts(layer)
    for name, invariant in HUMMING_MODES.items():
        if name in names:
            calls[name] = peers.humming_experts(*(peers.humming_layer(layer, w) for w in weights), invariant)
    if "16_bit" in names:
        calls["16_bit"] = kmint_experts(*(random_floats(layer, *shape).div_(64) for shape in shapes))
    for tokens in counts:
        x, walk = random_floats(layer, tokens, hidden), routings(tokens, count, chosen, skewed=False)
        timed = [name for name in calls if is_timed(name, tokens)]
        yield tokens, {name: [functools.partial(calls[name], x, each) for each in walk] for name in timed}


def cases(layer: Layer, names: Sequence[str], counts: Sequence[int] = TOKENS) -> Cases:
    return (expert_cases if layer.has_experts else linear_cases)(layer, names, counts)


def measure(layer: Layer, names: Sequence[str]) -> Iterator[dict[str, object]]:
    for tokens, walks in cases(layer, names):
        for name, time in harness.measure_walks(walks, after_plain=True).items():
            yield {
                "work": "experts" if layer.has_experts else "linear",
                "format": layer.format,
                "dtype": next(name for name, dtype in DTYPES.items() if dtype == layer.dtype),
                "layer": "x".join(map(str, layer.sizes)),
                "tokens": tokens,
                "contender": name,
                "after_plain": f"{time:.2f}",
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=list(GROUPS), default=list(GROUPS))
    parser.add_argument("--dtypes", nargs="+", choices=list(DTYPES), default=["bf16"])
    parser.add_argument("--peers", nargs="*", choices=[*PEERS, "16_bit"], default=PEERS)
    parser.add_argument(
        "--draw", type=int, metavar="SEED", help="random layers in place of the standard ones"
    )
    parser.add_argument("--csv", type=Path, default=Path("four_bit.csv"))
    options = parser.parse_args()
    torch.manual_seed(0)
    layers = standard_layers if options.draw is None else functools.partial(drawn_layers, seed=options.draw)
    rows = (
        row
        for dtype in options.dtypes
        for format in options.formats
        for layer in layers(format, DTYPES[dtype])
        for row in measure(layer, options.peers)
    )
    harness.write_csv(options.csv, rows)


if __name__ == "__main__":
    main()
