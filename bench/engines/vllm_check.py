"""Checks kmint's bits in vLLM's invariant mode, and times it against that mode's own kernels.

    python vllm_check.py [CASE...] > results.jsonl
    python report.py results.jsonl

Each run is vllm_model.py. A timed case also runs without kmint. The exit status is 1 if a case fails.
"""

import argparse
import json
import multiprocessing
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import forking
from check import bake
from models import write_config


class Case(NamedTuple):
    model: str
    is_compiled: bool = False
    is_four_bit: bool = False  # if so, it starts from a pack under KMINT_COMPILE=never, and is not timed

    @property
    def settings(self) -> list[str]:
        """Each run's value of KMINT_OPS."""
        return ["all,linear_4bit,moe_4bit"] if self.is_four_bit else ["all", ""]


CASES = {
    "llama": Case("llama"),
    "qwen": Case("qwen"),
    "llama-compiled": Case("llama", is_compiled=True),
    "qwen-compiled": Case("qwen", is_compiled=True),
    "awq": Case("small-awq", is_compiled=True, is_four_bit=True),
    "gptq": Case("small-gptq", is_compiled=True, is_four_bit=True),
    "mxfp4": Case("small-mxfp4", is_four_bit=True),
    "nvfp4": Case("small-nvfp4", is_four_bit=True),
}


def passes(name: str, ops: str, options: argparse.Namespace) -> bool:
    """Runs a case with these ops, and passes on its results."""
    case, variables = CASES[name], {"KMINT_OPS": ops}
    log = options.logs / f"{name}{'' if ops else '-plain'}.log"
    if case.is_four_bit:
        folder = tempfile.mkdtemp(prefix="kmint-check-")
        variables |= bake({"model-path": write_config(case.model, folder)}, Path(folder, "model.pack"))
    flags = ["--compile"] * case.is_compiled + ["--kernels"] * options.kernels
    has_run = forking.run("vllm_model", [case.model, "deterministic", *flags], variables, log)
    lines = log.read_text(errors="replace").splitlines()
    results = [line for line in lines if line.startswith('{"engine"')]
    took = [line[line.index("kmint in vLLM") :] for line in lines if "kmint in vLLM" in line]
    missed = [line for line in lines if re.search("kmint.* (falling back to|could not load)", line)]
    is_right = has_run and not missed and (not ops or any("; left nothing" in line for line in took))
    counts = json.loads(results[0])["differences"] if results else "no result"
    print(*results, sep="\n", flush=True)
    verdict = f"{'ok' if is_right else 'FAILED'} {log.stem}: {counts}"
    print(verdict, *took, *missed, sep="\n    ", file=sys.stderr, flush=True)
    return is_right


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"all, or some of {', '.join(CASES)}")
    parser.add_argument("--jobs", type=int, default=4, help="the most runs at a time; each takes up to 10 GB")
    parser.add_argument("--kernels", action="store_true", help="also list the kernels of some figures")
    parser.add_argument("--logs", type=Path, help="a folder for the runs' logs")
    options = parser.parse_args()
    if unknown := set(options.cases) - CASES.keys():
        parser.error(f"no case is named {', '.join(sorted(unknown))}")
    options.logs = options.logs or Path(tempfile.mkdtemp(prefix="kmint-check-"))
    multiprocessing.set_forkserver_preload(["vllm.entrypoints.llm"])

    runs = [(name, ops) for name in options.cases or CASES for ops in CASES[name].settings]
    with ThreadPoolExecutor(options.jobs) as pool:
        passed = list(pool.map(lambda run: passes(*run, options), runs))
    print(f"{sum(passed)} of {len(runs)} runs passed. The logs are in {options.logs}.", file=sys.stderr)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
