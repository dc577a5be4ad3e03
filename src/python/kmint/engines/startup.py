"""What the plug-ins do at start-up: read `KMINT_OPS`, say what kmint took, and load its kernels."""

import logging
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from .._library import preload
from .hooks import Engine

OPS = (
    "linear",
    "linear_fp8",
    "bmm",
    "route",
    "moe",
    "rms_norm",
    "act_and_mul",
    "sample",
    "softmax_topk",
    "attention_grid",
)

# An entry of a manifest. Fields that are None are left out.
Entry = dict[str, Any]


def chosen_ops(setting: str) -> set[str]:
    """The ops that a value of `KMINT_OPS` names."""
    names = {name.strip().lower() for name in setting.split(",")} - {""}
    unknown = names - {"all", *OPS}
    if unknown or not names:
        raise ValueError(
            f"KMINT_OPS is {setting!r}; it must be all, or a comma-separated list of {', '.join(OPS)}"
        )
    return set(OPS) if "all" in names else names


def checked_ops(engine: Engine, setting: str) -> set[str]:
    """`chosen_ops`, once it is certain that their hooks will take."""
    ops = chosen_ops(setting)
    if torch.version.hip:  # there the engines call other functions, and use another FP8
        raise RuntimeError(f"KMINT_OPS is set, but the plug-in for {engine.title} needs an NVIDIA GPU")
    engine.check(ops)
    return ops


def is_a(instance: object, class_name: str) -> bool:
    """`isinstance` for a class of the engine, without the import."""
    return any(kind.__name__ == class_name for kind in type(instance).__mro__)


def _try_preload(entry: Entry) -> RuntimeError | None:
    """A miss does not stop the start: a pack may end at a batch size that this server never reaches."""
    try:
        preload({"problems": [entry]})
    except RuntimeError as error:
        return error
    return None


class Survey:
    """The layers of one rank's model: those that kmint serves, with their kernels, and the rest."""

    def __init__(self, engine: Engine, ops: set[str], dtype: torch.dtype) -> None:
        self.engine, self.ops, self.dtype = engine, ops, dtype
        self.taken: Counter[str] = Counter()
        self.left: Counter[str] = Counter()
        self.entries: list[Entry] = []

    def take(self, op: str, *entries: Entry) -> bool:
        """Counts a layer that kmint can serve. Returns whether `KMINT_OPS` lets it."""
        if op not in self.ops:
            self.leave(op, "not chosen")
            return False
        self.taken[op] += 1
        for entry in entries:
            fields = {
                name: str(value) if isinstance(value, torch.dtype) else value
                for name, value in entry.items()
                if value is not None
            }
            if fields not in self.entries:
                self.entries.append(fields)
        return True

    def leave(self, op: str, reason: str) -> None:
        self.left[f"{op} ({reason})"] += 1

    def line(self) -> str:
        def listed(counts: Counter[str]) -> str:
            return ", ".join(f"{count} {name}" for name, count in sorted(counts.items())) or "nothing"

        engine, version = self.engine, self.engine.version()
        untested = "" if version == engine.pinned_version else f" (tested with {engine.pinned_version})"
        return (
            f"kmint in {engine.title} {version}{untested} took {listed(self.taken)}; left {listed(self.left)}"
        )

    def finish(self) -> None:
        """Logs the start-up line, and loads the taken layers' kernels for every batch size."""
        logger = logging.getLogger(f"{self.engine.package}.kmint")
        logger.info(self.line())
        device = torch.cuda.current_device()

        def load(entry: Entry) -> None:
            with torch.cuda.device(device):
                torch.cuda.current_stream().query()  # gives a new thread the device's context
                error = _try_preload(entry)
                if error and "n" in entry:  # a product, which will fall back to the open shape
                    shapeless = {name: entry[name] for name in entry.keys() - {"n", "k", "batch"}}
                    _try_preload(shapeless | {"open_shape": True})
                if error:
                    logger.warning("kmint could not load every kernel of %s: %s", entry, error)

        with ThreadPoolExecutor() as pool:  # with a cold cache, they compile side by side
            list(pool.map(load, self.entries))
