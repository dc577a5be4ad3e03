"""The entry points that SGLang and vLLM call in each of their processes.

They lie outside the package `kmint`, so that an engine imports none of it unless `KMINT_OPS` is set.
"""

import importlib
import os


def _start(engine: str) -> None:
    ops = os.environ.get("KMINT_OPS", "")
    if not ops.strip():
        return
    try:
        importlib.import_module(f"kmint.engines.{engine}").start(ops)
    except Exception as error:
        # SGLang would log an Exception and serve without kmint.
        raise SystemExit(f"kmint: {error}") from error


def sglang() -> None:
    _start("sglang")


def vllm() -> None:
    _start("vllm")
