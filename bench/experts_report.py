"""Turns experts.py's CSV into the tables of docs/experts.md."""

import report

Times = dict[str, float]  # by contender
Key = tuple[str, ...]  # layer, dtype, routing, tokens

LAYER_PEERS = {"sglang": "SGLang's Triton layer", "sglang_deterministic": "SGLang's deterministic layer"}
ROUTINGS = ["uniform", "skewed"]


def main() -> None:
    options = report.parser(__doc__).parse_args()
    works: dict[str, dict[Key, Times]] = {}
    for (work, *key), case in report.read_cases(
        options.csv, ["work", "layer", "dtype", "routing", "tokens"]
    ).items():
        works.setdefault(work, {})[tuple(key)] = {
            name: float(row["after_plain"]) for name, row in case.items()
        }
    layers = works["layer"]

    def against_layer(peer: str, routing: str) -> list[float]:
        return [
            times[peer] / times["kmint"] for key, times in layers.items() if routing in key and peer in times
        ]

    def against_best_products(routing: str) -> list[float]:
        """A case is both products of a layer, and each has its own fastest peer."""
        pairs = [(works["gate_up"][key], works["down"][key]) for key in layers if routing in key]
        return [
            sum(min(time for name, time in times.items() if name != "kmint") for times in pair)
            / sum(times["kmint"] for times in pair)
            for pair in pairs
            if len(pair[0]) > 1
        ]

    summary = [
        ["`moe`", title, *(report.mean_and_worst(against_layer(peer, routing)) for routing in ROUTINGS)]
        for peer, title in LAYER_PEERS.items()
    ]
    best = (report.mean_and_worst(against_best_products(routing)) for routing in ROUTINGS)
    summary.append(
        ["two `grouped_matmul`", "the fastest of DeepGEMM's two forms and `torch._grouped_mm`", *best]
    )

    tokens = list(dict.fromkeys(key[-1] for key in layers))
    rows = [
        [
            *kind,
            *(
                f"{times['kmint']:.0f} ({times['read']:.0f})"
                for times in (layers[(*kind, "uniform", count)] for count in tokens)
            ),
        ]
        for kind in dict.fromkeys(key[:2] for key in layers)
    ]
    tables = {
        "summary": report.table(["Op", "Peer", "Uniform routing", "Skewed routing"], summary),
        "times": report.table(["Layer", "Weights", *tokens], rows),
    }
    report.publish(tables, options.page)


if __name__ == "__main__":
    main()
