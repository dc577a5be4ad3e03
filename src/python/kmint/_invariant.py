"""Batch-invariant mode: which of aten's operators kmint serves at the moment."""

import threading
import warnings
from collections.abc import Iterable
from contextlib import ExitStack

import torch

from . import _aten

DISPATCH_KEY = "CUDA"  # ROCm's too

# A state of the mode is a set of parts: the names of ops, and this.
_EAGER = "eager"

_lock = threading.Lock()
_parts: dict[str, ExitStack] = {}


def _start(part: str) -> ExitStack:
    """Closing the result undoes the part."""
    undo = ExitStack()
    if part == _EAGER:
        undo.enter_context(torch.compiler.set_stance("force_eager"))
        return undo
    # The dispatcher stacks kernels, so destroying the library uncovers PyTorch's own, or an engine's.
    library = torch.library.Library("aten", "IMPL")
    undo.callback(library._destroy)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"(?s).*Overriding a previously registered kernel")
        for overload, kernel in _aten.KERNELS[part].items():
            library.impl(overload, kernel, DISPATCH_KEY, allow_override=True)
        if part == "addmm":
            for key in (DISPATCH_KEY, f"Autograd{DISPATCH_KEY}"):
                library.impl("linear", _aten.linear, key, allow_override=True)
    return undo


def _switch(state: frozenset[str]) -> frozenset[str]:
    with _lock:
        previous = frozenset(_parts)
        for part in previous - state:
            _parts.pop(part).close()
        for part in sorted(state - previous, key=lambda part: part != _EAGER):  # only that one can be refused
            _parts[part] = _start(part)
        return previous


def batch_invariant_ops() -> frozenset[str]:
    """The ops that batch-invariant mode routes to kmint now. It is empty while the mode is off."""
    with _lock:
        return frozenset(_parts) - {_EAGER}


class batch_invariant:  # noqa: N801
    """Routes PyTorch's own GPU operators to kmint, in the whole process, so that any model uses it.

    The call itself switches the mode on, or off with `enabled=False`. In a `with` statement, the end of the
    block restores what was there before. `ops` picks among "mm", "addmm", "bmm", "log_softmax" and "mean";
    the default is all of them.

    Inductor replaces these operators with code of its own, which varies with the batch. So functions under
    `torch.compile` run eagerly while the mode is on, unless `allow_compile` is set.
    """

    def __init__(
        self, enabled: bool = True, *, ops: Iterable[str] | None = None, allow_compile: bool = False
    ) -> None:
        chosen = frozenset(_aten.KERNELS if ops is None else [ops] if isinstance(ops, str) else ops)
        if unknown := chosen.difference(_aten.KERNELS):
            raise ValueError(
                f"batch_invariant: ops has {sorted(unknown)}; it picks from {list(_aten.KERNELS)}"
            )
        if not isinstance(enabled, bool):
            raise TypeError(f"batch_invariant: enabled is {enabled!r}; it must be True or False")
        if chosen and not allow_compile:
            chosen |= {_EAGER}
        self._state = chosen if enabled else frozenset()
        self._previous: frozenset[str] | None = _switch(self._state)
        self._outer: list[frozenset[str]] = []

    def __enter__(self) -> None:
        # The first block restores what the call replaced. The object may be used again after that.
        current = _switch(self._state)
        self._outer.append(current if self._previous is None else self._previous)
        self._previous = None

    def __exit__(self, *_: object) -> None:
        _switch(self._outer.pop())
