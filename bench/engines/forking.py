"""Runs programs in forks of one process that has imported SGLang, since that import is most of a start."""

import contextlib
import multiprocessing
import os
import runpy
import sys
from collections.abc import Iterable, Iterator, Mapping
from multiprocessing.process import BaseProcess
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["sglang_forkable"])
# Before Python 3.12.8, the fork server does not inherit sys.path.
os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path])


def _run(module: str, arguments: list[str], variables: Mapping[str, str], log: Path | None) -> None:
    os.environ.update(variables)
    if log:
        with log.open("w") as file:
            for stream in sys.stdout, sys.stderr:
                os.dup2(file.fileno(), stream.fileno())
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)


@contextlib.contextmanager
def running(
    module: str, arguments: Iterable[object], variables: Mapping[str, str], log: Path | None = None
) -> Iterator[BaseProcess]:
    """`python -m MODULE ARGUMENTS`, with `variables` added to the environment. Leaving the block kills it."""
    if log:
        log.write_text("")
    process = _CONTEXT.Process(target=_run, args=(module, list(map(str, arguments)), dict(variables), log))
    process.start()
    try:
        yield process
    finally:
        process.kill()  # SGLang's other processes end with it
        process.join()


def run(
    module: str, arguments: Iterable[object], variables: Mapping[str, str], log: Path | None = None
) -> bool:
    """Waits for the program, and returns whether it succeeded."""
    with running(module, arguments, variables, log) as process:
        process.join()
        return process.exitcode == 0
