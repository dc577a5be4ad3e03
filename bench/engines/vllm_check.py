"""Checks kmint's bits in vLLM's invariant mode, and times it against that mode's own kernels.

    KMINT_OPS=all,linear_4bit,moe_4bit python vllm_check.py [CASE...] > results.jsonl
    python report.py results.jsonl

Each run is vllm_model.py. A timed case also runs without kmint. The exit status is 1 if a case fails.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import forking
from check import bake
from models import MODELS, write_config


class Case(NamedTuple):
    model: str
    is_compiled: bool = False
    is_packed: bool = False  # starts from a pack, under KMINT_COMPILE=never


CASES = {
    "llama": Case("llama"),
    "qwen": Case("qwen"),
    "llama-compiled": Case("llama", is_compiled=True),
    "qwen-compiled": Case("qwen", is_compiled=True),
    "awq": Case("small-awq", is_compiled=True, is_packed=True),
    "gptq": Case("small-gptq", is_compiled=True, is_packed=True),
    "mxfp4": Case("small-mxfp4", is_packed=True),
}


def passes(name: str, ops: str, options: argparse.Namespace) -> bool:
    """Runs a case with these ops, and passes on its results."""
    case, variables = CASES[name], {"KMINT_OPS": ops}
    log = options.logs / f"{name}{'' if ops else '-plain'}.log"
    if case.is_packed:
        folder = tempfile.mkdtemp(prefix="kmint-check-")
        variables |= bake({"model-path": write_config(case.model, folder)}, Path(folder, "model.pack"))
    flags = ["--compile"] * case.is_compiled + ["--kernels"] * options.kernels
    has_run = forking.run("vllm_model", [case.model, "deterministic", *flags], variables, log)
    lines = log.read_text(errors="replace").splitlines()
    results = [line for line in lines if line.startswith('{"engine"')]
    took = [line[line.index("kmint in vLLM") :] for line in lines if "kmint in vLLM" in line]
    missed = [line for line in lines if "falling back to" in line or "could not load every kernel" in line]
    missed = [line for line in missed if "kmint" in line]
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
    if not (ops := os.getenv("KMINT_OPS")):
        parser.error("KMINT_OPS is not set")
    options.logs = options.logs or Path(tempfile.mkdtemp(prefix="kmint-check-"))
    multiprocessing.set_forkserver_preload(["vllm.entrypoints.llm"])

    names = options.cases or list(CASES)
    runs = [(name, own) for name in names for own in ([ops, ""] if CASES[name].model in MODELS else [ops])]
    with ThreadPoolExecutor(options.jobs) as pool:
        passed = list(pool.map(lambda run: passes(*run, options), runs))
    print(f"{sum(passed)} of {len(runs)} runs passed. The logs are in {options.logs}.", file=sys.stderr)
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
