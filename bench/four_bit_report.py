"""Turns four_bit.py's CSV into the tables of docs/four-bit.md."""

import statistics

import report

BEST_PEER = ("marlin", "humming")
# (title, work, least and most tokens, peers)
LINES = [
    ("Linear, 1 to 64 tokens", "linear", 1, 64, BEST_PEER),
    ("The same, against Humming's invariant mode", "linear", 1, 64, ("humming_invariant",)),
    ("Linear, 256 and 4096 tokens", "linear", 256, 4096, BEST_PEER),
    ("Experts, 1 to 256 tokens", "experts", 1, 256, BEST_PEER),
    ("Experts, 4096 tokens", "experts", 4096, 4096, BEST_PEER),
]


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--drawn", action="store_true", help="the CSV is of drawn layers")
    options = parser.parse_args()
    cases = {
        key: {name: float(row["after_plain"]) for name, row in case.items()}
        for key, case in report.read_cases(
            options.csv, ["format", "dtype", "work", "tokens", "layer"]
        ).items()
    }
    kinds = list(dict.fromkeys(key[:2] for key in cases))

    def times_of(kind: tuple[str, ...], work: str, least: int, most: int) -> list[dict[str, float]]:
        return [
            times for key, times in cases.items() if key[:3] == (*kind, work) and least <= int(key[3]) <= most
        ]

    def ratios(chosen: list[dict[str, float]], peers: tuple[str, ...]) -> str:
        found = [([times[peer] for peer in peers if peer in times], times["kmint"]) for times in chosen]
        return report.mean_and_worst([min(theirs) / ours for theirs, ours in found if theirs])

    speedups = report.table(
        ["Work", *(", ".join(kind) for kind in kinds)],
        (
            [title, *(ratios(times_of(kind, *which), peers) for kind in kinds)]
            for title, *which, peers in LINES
        ),
    )
    if options.drawn:
        report.publish({"drawn": speedups}, options.page)
        return

    def mean_times(chosen: list[dict[str, float]]) -> str:
        names = [name for name in ("kmint", *BEST_PEER) if chosen and name in chosen[0]]
        means = (statistics.geometric_mean(times[name] for times in chosen) for name in names)
        return " / ".join(f"{mean:.{1 if mean < 100 else 0}f}" for mean in means)

    tokens = sorted({int(key[3]) for key in cases})
    times = (
        [work.capitalize(), kind[0], *(mean_times(times_of(kind, work, count, count)) for count in tokens)]
        for work in ("linear", "experts")
        for kind in kinds
        if kind[1] == kinds[0][1]
    )
    tables = {"speedups": speedups, "times": report.table(["Work", "Format", *map(str, tokens)], times)}
    report.publish(tables, options.page)


if __name__ == "__main__":
    main()
