"""Prints the times and ratios of docs/serving.md from the output of sglang_model.py and vllm_model.py.

python report.py results.jsonl [--csv times.csv]
"""

import argparse
import csv
import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

# A run is named by its mode, and by whether kmint is in it.
COMPARISONS = [
    (("deterministic", True), ("normal", False)),
    (("deterministic", True), ("deterministic", False)),
    (("normal", True), ("normal", False)),
]


def title(mode: str, with_kmint: bool) -> str:
    return f"{mode} with kmint" if with_kmint else mode


def read(path: Path) -> dict[str, Any]:
    """Microseconds by engine, then by run, then by model and case."""
    engines: dict[str, Any] = defaultdict(lambda: defaultdict(dict))
    for result in (
        json.loads(line) for line in path.read_text().splitlines() if line.startswith('{"engine"')
    ):
        times = engines[result["engine"]][result["mode"], bool(result["kmint"])]
        for name, value in result.items():
            if name.startswith(("decode", "prefill")):
                times[result["model"], name] = value
    return engines


def write(path: Path, engines: dict[str, Any]) -> None:
    rows = [
        (engine, *case, title(*run), round(time))
        for engine, runs in engines.items()
        for run, times in runs.items()
        for case, time in times.items()
    ]
    with path.open("w") as file:
        csv.writer(file, lineterminator="\n").writerows(
            [("engine", "model", "case", "run", "us"), *sorted(rows)]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--csv", type=Path, help="also write every time there")
    options = parser.parse_args()
    engines = read(options.results)
    if options.csv:
        write(options.csv, engines)

    for engine, runs in engines.items():
        print(f"\n{engine}, in microseconds: {', '.join(title(*run) for run in runs)}")
        for case in dict.fromkeys(case for times in runs.values() for case in times):
            cells = (f"{times[case]:8.0f}" if case in times else " " * 8 for times in runs.values())
            print(f"{' '.join(case):24}", *cells)
        for ours, theirs in (pair for pair in COMPARISONS if all(run in runs for run in pair)):
            for phase in "decode", "prefill":
                cases = [case for case in runs[ours] if case in runs[theirs] and case[1].startswith(phase)]
                if ratios := [runs[theirs][case] / runs[ours][case] for case in cases]:
                    print(
                        f"{title(*ours)} against {title(*theirs)}, {phase}: geometric mean "
                        f"{statistics.geometric_mean(ratios):.3f}, worst {min(ratios):.3f} of {len(ratios)}"
                    )


if __name__ == "__main__":
    main()
