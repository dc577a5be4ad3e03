"""Turns gemm.py's CSV, of one GPU or several, into the summary and the plot of docs/benchmarks.md."""

import statistics
from pathlib import Path

import report
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator
from report import Case

NAMES = {"cublas": "cuBLAS", "cublas_fast": "cuBLAS, fast"}
PEERS = {"mla-fp8": "cublas_fast", "bmm": "cublas_fast"}  # every other set's is "cublas"
SLOW_PATHS = {"unaligned", "odd-a", "f32"}

Sets = dict[str, list[Case]]


def read_cards(path: Path) -> dict[str, Sets]:
    cards: dict[str, Sets] = {}
    for (gpu, name, *_), case in report.read_cases(path, ["gpu", "set", "batch", "m", "n", "k"]).items():
        cards.setdefault(report.card_of(gpu), {}).setdefault(name, []).append(case)
    return cards


def peer_of(name: str) -> str:
    return PEERS.get(name, "cublas")


def speedups(cases: list[Case], peer: str, mode: str) -> list[float]:
    """A peer that was timed with and without dependent launch counts with the faster."""
    ways = [[float(case[way][mode]) for way in (peer, f"{peer}_pdl") if way in case] for case in cases]
    return [min(times) / float(case["kmint"][mode]) for case, times in zip(cases, ways, strict=True) if times]


def summary(cards: dict[str, Sets]) -> str:
    def row(name: str, count: int) -> list[str]:
        columns = [
            (peer_of(name), "after_plain"),
            ("deepgemm", "after_plain"),
            (peer_of(name), "back_to_back"),
        ]
        figures = (
            report.mean_and_worst(speedups(sets.get(name, []), *column))
            for column in columns
            for sets in cards.values()
        )
        return [name, str(count), NAMES[peer_of(name)], *figures]

    titles = (
        f"{title}, {card}"
        for title in ("Against the peer", "Against DeepGEMM", "Back to back")
        for card in cards
    )
    counts = {name: len(cases) for sets in cards.values() for name, cases in sets.items()}
    return report.table(["Set", "Cases", "Peer", *titles], (row(*entry) for entry in counts.items()))


def plot(cards: dict[str, Sets], path: Path) -> None:
    shown = list(dict.fromkeys(name for sets in cards.values() for name in sets if name not in SLOW_PATHS))
    figure = Figure(figsize=(9, 1.4 + 0.55 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for index, (card, sets) in enumerate(cards.items()):
        for name in sets.keys() & shown:
            ratios = speedups(sets[name], peer_of(name), "after_plain")
            height = shown.index(name) + 0.32 * (index - (len(cards) - 1) / 2)
            axes.scatter(ratios, [height] * len(ratios), linewidths=0, color=f"C{index}", alpha=0.55, s=22)
            axes.vlines(statistics.geometric_mean(ratios), height - 0.15, height + 0.15, color="black")
        axes.scatter([], [], color=f"C{index}", label=card)
    axes.axvline(1, color="gray", linewidth=1, zorder=0)
    axes.set_xscale("log")
    least, most = axes.get_xlim()
    ticks = [tick for tick in (0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 3) if least <= tick <= most]
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(shown)), shown)
    axes.invert_yaxis()
    axes.set_xlabel("cuBLAS's time over kmint's: a dot per case, a bar at the geometric mean")
    axes.set_title("After a plain kernel")
    figure.legend(loc="outside lower center", ncols=len(cards), frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--plot", type=Path, help="where to save the plot")
    options = parser.parse_args()
    cards = read_cards(options.csv)
    if options.plot:
        plot(cards, options.plot)
    report.publish({"summary": summary(cards)}, options.page)


if __name__ == "__main__":
    main()
