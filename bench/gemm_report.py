"""Turns gemm.py's CSV into tables and a plot. It prints the tables, or writes them into a Markdown page."""

import argparse
import csv
import re
import statistics
from collections.abc import Iterable
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

NAMES = {
    "kmint": "kmint",
    "cublas": "cuBLAS",
    "cublas_fast": "cuBLAS, fast",
    "deepgemm": "DeepGEMM",
    "read": "read floor",
}
PEERS = {"mla-fp8": "cublas_fast", "bmm": "cublas_fast"}  # every other set's is "cublas"
MODES = {"back_to_back": "back to back", "after_plain": "after a plain kernel"}
SLOW_PATHS = {"unaligned", "f32"}

Row = dict[str, str]
Case = dict[str, Row]  # by contender


def read_sets(path: Path) -> dict[str, list[Case]]:
    cases: dict[str, dict[tuple[str, ...], Case]] = {}
    with path.open(newline="", encoding="utf-8-sig") as file:
        for row in csv.DictReader(file):
            sizes = tuple(row[size] for size in ("batch", "m", "n", "k"))
            cases.setdefault(row["set"], {}).setdefault(sizes, {})[row["contender"]] = row
    return {name: list(by_sizes.values()) for name, by_sizes in cases.items()}


def peer_of(name: str) -> str:
    return PEERS.get(name, "cublas")


def speedups(cases: list[Case], peer: str, mode: str) -> list[float]:
    return [float(case[peer][mode]) / float(case["kmint"][mode]) for case in cases]


def table(heading: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [heading, ["---"] * len(heading), *rows])


def summary(sets: dict[str, list[Case]]) -> str:
    def mean_and_worst(cases: list[Case], peer: str, mode: str) -> str:
        if peer not in cases[0]:
            return ""
        ratios = speedups(cases, peer, mode)
        return f"**{statistics.geometric_mean(ratios):.2f}** ({min(ratios):.2f})"

    return table(
        ["Set", "Cases", "Peer", *(mode.capitalize() for mode in MODES.values()), "DeepGEMM, back to back"],
        (
            [
                *(name, str(len(cases)), NAMES[peer_of(name)]),
                *(mean_and_worst(cases, peer_of(name), mode) for mode in MODES),
                mean_and_worst(cases, "deepgemm", "back_to_back"),
            ]
            for name, cases in sets.items()
        ),
    )


def case_table(name: str, cases: list[Case]) -> str:
    batched = any(case["kmint"]["batch"] != "1" for case in cases)
    sizes = {"batch": "Batch"} if batched else {}
    sizes |= {"m": "M", "n": "N", "k": "K"}
    contenders = [contender for contender in NAMES if any(contender in case for case in cases)]

    def ratio(case: Case, mode: str) -> str:
        value = round(speedups([case], peer_of(name), mode)[0], 2)
        return f"*{value:.2f}*" if value < 1 else f"{value:.2f}"

    def cell(row: Row | None) -> str:
        if not row:
            return ""
        times = " / ".join(row[mode] for mode in MODES)
        if not row["error_same_sign"]:
            return times
        return f"{times} ({1e3 * float(row['error_normal']):.2f}, {1e3 * float(row['error_same_sign']):.2f})"

    return table(
        [*sizes.values(), "Speed-up", *(NAMES[contender] for contender in contenders)],
        (
            [
                *(case["kmint"][size] for size in sizes),
                " / ".join(ratio(case, mode) for mode in MODES),
                *(cell(case.get(contender)) for contender in contenders),
            ]
            for case in cases
        ),
    )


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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    parser.add_argument("--page", type=Path, help="replaces the table below each <!-- NAME --> in this file")
    parser.add_argument("--plot", type=Path, help="where to save the plot")
    options = parser.parse_args()
    sets = read_sets(options.csv)
    tables = {name: case_table(name, cases) for name, cases in sets.items()} | {"summary": summary(sets)}
    if options.plot:
        plot(sets, options.plot)
    if not options.page:
        print(*(f"{name}\n\n{text}" for name, text in tables.items()), sep="\n\n")
        return
    page = options.page.read_text(encoding="utf-8")
    for name, text in tables.items():
        page, count = re.subn(rf"(<!-- {name} -->\n)(\n?\|.*\n)*", rf"\1\n{text}\n", page)
        if count != 1:
            parser.error(f"{options.page} has {count} lines that read <!-- {name} -->; it must have one")
    options.page.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    main()
