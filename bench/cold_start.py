"""What an empty cache costs. Each case runs in a new process with new caches.

    python bench/cold_start.py [CASE]... [--config CONFIG] [--seed N] [--log FOLDER]

llama, bert   A transformers model serves 40 batches in batch-invariant mode, and then the same again.
              A batch's wait is how much longer it took the first time.
preload       `kmint.preload` of the model that CONFIG describes, beside `kmint warm` of it.
first_calls   The first BF16 product of a process, and of a second layer, in kmint, Triton and DeepGEMM.
"""

import argparse
import importlib
import multiprocessing
import os
import tempfile
from multiprocessing.synchronize import Barrier, Event
from pathlib import Path

CASES = ["llama", "bert", "preload", "first_calls"]


def run_case(name: str, folder: str, options: argparse.Namespace, imported: Barrier, turn: Event) -> None:
    cases = importlib.import_module("cold_start_cases")
    imported.wait()
    turn.wait()
    for variable in "KMINT_CACHE", "TRITON_CACHE_DIR", "DG_JIT_CACHE_DIR":
        os.environ[variable] = f"{folder}/{name}-{variable}"
    os.environ.update(KMINT_PACKS="", KMINT_REMOTE="")
    if options.log:
        os.environ["KMINT_LOG"] = "info"
        os.dup2(os.open(options.log / f"{name}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    getattr(cases, name)(options)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=CASES)
    parser.add_argument("--config", help="a model's config.json")
    parser.add_argument("--seed", type=int, default=0, help="draws the batches")
    parser.add_argument("--log", type=Path, help="a folder for each case's list of compiles")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case named {', '.join(unknown)}")
    if "preload" in options.cases and not options.config:
        parser.error("the case preload needs --config")
    # The processes do their slow imports side by side, and then take turns.
    spawn = multiprocessing.get_context("spawn")
    imported, turns = spawn.Barrier(len(options.cases)), [spawn.Event() for _ in options.cases]
    with tempfile.TemporaryDirectory() as folder:
        children = [
            spawn.Process(target=run_case, args=(name, folder, options, imported, turn))
            for name, turn in zip(options.cases, turns, strict=True)
        ]
        for child in children:
            child.start()
        for child, turn in zip(children, turns, strict=True):
            turn.set()
            child.join()
    return any(child.exitcode for child in children)


if __name__ == "__main__":
    raise SystemExit(main())
