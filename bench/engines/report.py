"""Prints the times and ratios of docs/serving.md from the output of sglang_model.py and vllm_model.py.

python report.py results.jsonl
"""

import fileinput
import json
import statistics
from collections import defaultdict
from typing import Any

# A run is named by its mode, and by whether kmint is in it.
COMPARISONS = [
    (("deterministic", True), ("normal", False)),
    (("deterministic", True), ("deterministic", False)),
    (("normal", True), ("normal", False)),
]


def title(mode: str, with_kmint: bool) -> str:
    return f"{mode} with kmint" if with_kmint else mode


def main() -> None:
    engines: dict[str, Any] = defaultdict(lambda: defaultdict(dict))
    with fileinput.input() as lines:
        for result in (json.loads(line) for line in lines if line.startswith('{"engine"')):
            times = engines[result["engine"]][result["mode"], bool(result["kmint"])]
            for name, value in result.items():
                if name.startswith(("decode", "prefill")):
                    times[result["model"], name] = value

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
