"""Runs sglang_model.py for several models and settings side by side. They take turns to time.

    python steps.py llama qwen qwen-fp8 deepseek > results.jsonl
    python steps.py llama-awq --runs normal deterministic+all deterministic+all,linear_4bit

A run is a mode of SGLang, and after a plus, a value of KMINT_OPS. Other options are sglang_model.py's.
"""

import argparse
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import forking

RUNS = ["deterministic+all", "normal", "normal+all", "deterministic"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--runs", nargs="+", default=RUNS)
    parser.add_argument("--jobs", type=int, default=4, help="the most at a time; each takes up to 16 GB")
    options, others = parser.parse_known_args()

    def succeeds(model_and_run: tuple[str, str]) -> bool:
        model, run = model_and_run
        mode, _, ops = run.partition("+")
        return forking.run("sglang_model", [model, mode, *others], {"KMINT_OPS": ops})

    with ThreadPoolExecutor(options.jobs) as pool:
        results = list(pool.map(succeeds, itertools.product(options.models, options.runs)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
