"""Prints the times and ratios of docs/serving.md from the output of steps.py and vllm_model.py.

python report.py results.jsonl [--csv times.csv]
"""

import argparse
import csv
import itertools
import json
import math
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

# A run is its engine's mode, and its value of KMINT_OPS.
Run = tuple[str, str]
FOUR_BIT_MODELS = ("llama-awq", "qwen-gptq", "gpt-oss")


def title(mode: str, ops: str) -> str:
    return {"": mode, "all": f"{mode} with kmint"}.get(ops, f"{mode} with {ops}")


def is_baseline(theirs: Run, ours: Run) -> bool:
    """The plain normal mode is one for every run, and so is a run's own mode with fewer of kmint's ops."""
    (mode, ops), (our_mode, our_ops) = theirs, ours
    return theirs != ours and (theirs == ("normal", "") or (mode == our_mode and our_ops.startswith(ops)))


def group_of(model: str, case: str) -> str:
    """The cases that share a mean. DeepSeek's prefills do more arithmetic in the deterministic mode."""
    phase = case.partition(" ")[0]
    is_apart = model in FOUR_BIT_MODELS or (model, phase) == ("deepseek", "prefill")
    return f"{model} {phase}" if is_apart else phase


def read(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Microseconds by engine, then by run, then by model and case; and logits by model, then by run."""
    engines: dict[str, Any] = defaultdict(lambda: defaultdict(dict))
    logits: dict[str, Any] = defaultdict(dict)
    for result in (
        json.loads(line) for line in path.read_text().splitlines() if line.startswith('{"engine"')
    ):
        run = result["mode"], result["kmint"]
        for name, value in result.items():
            if name.startswith(("decode", "prefill")):
                engines[result["engine"]][run][result["model"], name] = value
            elif name == "logits":
                logits[result["model"]][run] = value
    return engines, logits


def print_ratios(runs: dict[Run, Any]) -> None:
    for ours, theirs in itertools.permutations(runs, 2):
        groups = defaultdict(list)
        for case in runs[ours].keys() & runs[theirs].keys() if is_baseline(theirs, ours) else ():
            groups[group_of(*case)].append(runs[theirs][case] / runs[ours][case])
        for group, ratios in sorted(groups.items()):
            print(
                f"{title(*ours)} against {title(*theirs)}, {group}: geometric mean "
                f"{statistics.geometric_mean(ratios):.3f}, worst {min(ratios):.3f} of {len(ratios)}"
            )


def print_distances(logits: dict[str, Any]) -> None:
    """Shows that the runs computed the same model, within rounding."""
    for model, runs in logits.items():
        first, *others = sorted(runs, key=lambda run: run[1])
        for run in others:
            distance = math.dist(runs[run], runs[first]) / math.hypot(*runs[first])
            print(f"{model}: the logits of {title(*run)} are within {distance:.3f} of {title(*first)}")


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
    engines, logits = read(options.results)
    if options.csv:
        write(options.csv, engines)

    for engine, runs in engines.items():
        print(f"\n{engine}, in microseconds: {', '.join(title(*run) for run in runs)}")
        for case in dict.fromkeys(case for times in runs.values() for case in times):
            cells = (f"{times[case]:8.0f}" if case in times else " " * 8 for times in runs.values())
            print(f"{' '.join(case):24}", *cells)
        print_ratios(runs)
    print_distances(logits)


if __name__ == "__main__":
    main()
