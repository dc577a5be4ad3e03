"""Turns gemm.py's CSV into the summary and the plot of docs/benchmarks.md."""

import statistics
from pathlib import Path

import report
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator
from report import Case

NAMES = {"cublas": "cuBLAS", "cublas_fast": "cuBLAS, fast"}
PEERS = {"mla-fp8": "cublas_fast", "bmm": "cublas_fast"}  # every other set's is "cublas"
MODES = {"after_plain": "after a plain kernel", "back_to_back": "back to back"}
SLOW_PATHS = {"unaligned", "odd-a", "f32"}


def read_sets(path: Path) -> dict[str, list[Case]]:
    sets: dict[str, list[Case]] = {}
    for key, case in report.read_cases(path, ["set", "batch", "m", "n", "k"]).items():
        sets.setdefault(key[0], []).append(case)
    return sets


def peer_of(name: str) -> str:
    return PEERS.get(name, "cublas")


def speedups(cases: list[Case], peer: str, mode: str) -> list[float]:
    return [float(case[peer][mode]) / float(case["kmint"][mode]) for case in cases if peer in case]


def summary(sets: dict[str, list[Case]]) -> str:
    def row(name: str, cases: list[Case]) -> list[str]:
        columns = [
            (peer_of(name), "after_plain"),
            ("deepgemm", "after_plain"),
            (peer_of(name), "back_to_back"),
        ]
        figures = (report.mean_and_worst(speedups(cases, *column)) for column in columns)
        return [name, str(len(cases)), NAMES[peer_of(name)], *figures]

    heading = ["Set", "Cases", "Peer", "Against the peer", "Against DeepGEMM", "The peer, back to back"]
    return report.table(heading, (row(name, cases) for name, cases in sets.items()))


def plot(sets: dict[str, list[Case]], path: Path) -> None:
    shown = {name: cases for name, cases in sets.items() if name not in SLOW_PATHS}
    figure = Figure(figsize=(9, 1.4 + 0.55 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for index, (mode, label) in enumerate(MODES.items()):
        for row, (name, cases) in enumerate(shown.items()):
            ratios = speedups(cases, peer_of(name), mode)
            height = row + 0.32 * index - 0.16
            dots = {"color": f"C{index}", "alpha": 0.55, "s": 22, "label": label if row == 0 else None}
            axes.scatter(ratios, [height] * len(ratios), linewidths=0, **dots)
            axes.vlines(statistics.geometric_mean(ratios), height - 0.15, height + 0.15, color="black")
    axes.axvline(1, color="gray", linewidth=1, zorder=0)
    axes.set_xscale("log")
    least, most = axes.get_xlim()
    ticks = [tick for tick in (0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 3) if least <= tick <= most]
    axes.set_xticks(ticks, map(str, ticks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(shown)), shown)
    axes.invert_yaxis()
    axes.set_xlabel("cuBLAS's time over kmint's: a dot per case, a bar at the geometric mean")
    axes.set_title(next(iter(sets.values()))[0]["kmint"]["gpu"])
    figure.legend(loc="outside lower center", ncols=len(MODES), frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--plot", type=Path, help="where to save the plot")
    options = parser.parse_args()
    sets = read_sets(options.csv)
    if options.plot:
        plot(sets, options.plot)
    report.publish({"summary": summary(sets)}, options.page)


if __name__ == "__main__":
    main()
