"""What the plug-ins do at start-up: survey the model, say what kmint took, and load its kernels."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch

from .._library import preload
from .choice import Choice
from .hooks import Engine, Hook

# An entry of a manifest. Fields that are None are left out.
Entry = dict[str, Any]


def checked_choice(engine: Engine, setting: str) -> Choice:
    """The ops that a value of `KMINT_OPS` names. Raises unless their hooks fit the installed engine."""
    choice = Choice(setting)
    if torch.version.hip:  # there the engines call other functions, and use another FP8
        raise RuntimeError(f"KMINT_OPS is set, but the plug-in for {engine.title} needs an NVIDIA GPU")
    engine.check(choice.ops)
    return choice


def is_a(instance: object, class_name: str) -> bool:
    """`isinstance` for a class of the engine, without the import."""
    return any(kind.__name__ == class_name for kind in type(instance).__mro__)


def _try_preload(*entries: Entry) -> RuntimeError | None:
    """A miss does not stop the start: a pack may end at a batch size that this server never reaches."""
    try:
        preload({"problems": list(entries)})
    except RuntimeError as error:
        return error
    return None


class Survey:
    """The layers of one rank's model: those that kmint serves, with their kernels, and the rest."""

    def __init__(self, engine: Engine, choice: Choice, dtype: torch.dtype) -> None:
        self.engine, self.choice, self.dtype = engine, choice, dtype
        self.logger = logging.getLogger(f"{engine.package}.kmint")
        self.taken: Counter[str] = Counter()
        self.left: Counter[str] = Counter()
        self.entries: list[Entry] = []

    def visit(self, model: torch.nn.Module, *adopters: Callable[["Survey", Any], None]) -> None:
        """Shows each module to each adopter, parents first.

        Engines have hundreds of architectures. One that an adopter cannot read must still start.
        """
        for module in model.modules():
            for adopt in adopters:
                try:
                    adopt(self, module)
                except Exception:
                    self.logger.warning("kmint could not survey a %s", type(module).__name__, exc_info=True)
                    self.leave(type(module).__name__, "could not be surveyed")

    def take(self, op: str, *entries: Entry, through: Hook | None = None) -> bool:
        """Counts a layer that kmint can serve with these kernels, and returns whether it will.

        It will not if the op is left to the engine, or if the layer needs a hook, `through`, that is.
        """
        reason = self.choice.why_left(op)
        if not reason and through and through.source_differs:
            reason = f"another version of {through.name}"
        if reason:
            self.leave(op, reason)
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
        took = f"kmint in {engine.title} {version}{untested} took {listed(self.taken)}"
        return "; ".join([took, f"left {listed(self.left)}", *sorted(self.choice.notes)])

    def finish(self) -> None:
        """Logs the start-up line, and loads the taken layers' kernels for every batch size."""
        self.logger.info(self.line())
        if not self.entries or not _try_preload(*self.entries):  # one call compiles on every core
            return
        for entry in self.entries:
            if error := _try_preload(entry):
                self.logger.warning("kmint could not load every kernel of %s: %s", entry, error)
                if "n" in entry:  # a product, which will fall back to the open shape
                    shapeless = {name: entry[name] for name in entry.keys() - {"n", "k", "batch"}}
                    _try_preload(shapeless | {"open_shape": True})
