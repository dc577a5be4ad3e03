"""Which of aten's operators kmint serves at the moment.

The dispatcher is the whole process's, while blocks open and close in any order across threads. So nothing is
saved and restored. Each call and each open block is a request, and the mode is the union of the live ones.
"""

import functools
import inspect
import itertools
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch

from . import (
    attention,
    compiler,
    convolution,
    dispatch,
    grouped,
    norms,
    products,
    reductions,
    scaled,
    softmax,
)

# For each name that a caller can pick, the overloads that it replaces.
_OPS = {
    name: overloads
    for module in (products, convolution, grouped, scaled, attention, softmax, norms, reductions)
    for name, overloads in module.OPS.items()
}

# Ordinary code calls the others with integers or dropout too, which must be handed back to PyTorch.
_OPS_OF_TORCH_2_8 = frozenset({"mm", "addmm", "bmm", "log_softmax", "mean"})

# A state of the mode is a set of parts: the names of ops, and this, which makes compiled functions eager.
_EAGER = "eager"

_Function = TypeVar("_Function", bound=Callable[..., Any])


@dataclass(eq=False)
class _Request:
    parts: frozenset[str]
    thread: int = field(default_factory=threading.get_ident)
    order: int = field(default_factory=itertools.count().__next__)


@dataclass(eq=False)
class _Block:
    request: _Request  # a plain call inside the block replaces it


_lock = threading.RLock()
_calls: dict[int, _Request] = {}  # each thread's last plain call outside any block
_blocks: list[_Block] = []  # the open ones, oldest first


def _wanted() -> frozenset[str]:
    """What each thread's innermost block asks for; and the last call, unless it came before the blocks."""
    requests = list({block.request.thread: block.request for block in _blocks}.values())
    last = max(_calls.values(), key=lambda request: request.order, default=None)
    if last and (not _blocks or last.order > _blocks[0].request.order):
        requests.append(last)
    return frozenset().union(*(request.parts for request in requests))


def _start(part: str) -> ExitStack:
    with ExitStack() as undo:
        undo.enter_context(compiler.eager_operators() if part == _EAGER else dispatch.install(_OPS[part]))
        if part == "attention":
            undo.enter_context(attention.without_shortcuts())
        return undo.pop_all()


def _update() -> None:
    wanted = _wanted()
    for part in dispatch.installed.keys() - wanted:
        dispatch.installed.pop(part).close()
    for part in wanted - dispatch.installed.keys():
        dispatch.installed[part] = _start(part)


def _update_or(undo: Callable[[], object]) -> None:
    """`_update`, or `undo` if that fails, as it does inside a compiled function."""
    try:
        _update()
    except BaseException:
        undo()
        _update()
        raise


def _record(request: _Request) -> Callable[[], object]:
    """Records a plain call, and returns what takes it back."""
    thread = request.thread
    for block in reversed(_blocks):
        if block.request.thread == thread:
            undo = functools.partial(setattr, block, "request", block.request)
            block.request = request
            return undo
    replaced = _calls.get(thread)
    _calls[thread] = request
    return lambda: _calls.update({thread: replaced}) if replaced else _calls.pop(thread, None)


def _open(parts: frozenset[str]) -> _Block:
    block = _Block(_Request(parts))
    _blocks.append(block)
    _update_or(lambda: _blocks.remove(block))
    return block


def _close(block: _Block) -> None:
    _blocks.remove(block)
    _update()


@contextmanager
def _block(parts: frozenset[str]) -> Iterator[None]:
    with _lock:
        block = _open(parts)
    try:
        yield
    finally:
        with _lock:
            _close(block)


def _decorated(function: Callable[..., Any], parts: frozenset[str]) -> Callable[..., Any]:
    """A generator or a coroutine runs after its call has returned, so its block lasts until it ends."""

    def plain(*args: Any, **keywords: Any) -> Any:
        with _block(parts):
            return function(*args, **keywords)

    def generator(*args: Any, **keywords: Any) -> Any:
        with _block(parts):
            return (yield from function(*args, **keywords))

    async def coroutine(*args: Any, **keywords: Any) -> Any:
        with _block(parts):
            return await function(*args, **keywords)

    if inspect.isclass(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"batch_invariant: {function!r} cannot be decorated; use a with statement inside it")
    if inspect.iscoroutinefunction(function):
        return coroutine
    if inspect.isgeneratorfunction(function):
        return generator
    # Compiled code that calls the function leaves its graph to do so: the mode cannot be switched in one.
    return cast(Callable[..., Any], torch.compiler.disable(plain))


def batch_invariant_ops() -> frozenset[str]:
    """The ops that batch-invariant mode routes to kmint now. It is empty while the mode is off."""
    with _lock:
        return frozenset(dispatch.installed) - {_EAGER}


class batch_invariant:  # noqa: N801
    """Routes PyTorch's own GPU operators to kmint, in the whole process, so that any model uses it.

    The call itself switches the mode on, or off with `enabled=False`. In a `with` statement or as a
    decorator, it holds only for the block or the function. While blocks are open in several threads, each op
    that any of them asks for is routed.

    `ops` picks among "mm", "addmm", "bmm", "convolution", "grouped_mm", "scaled_mm", "attention", "softmax",
    "log_softmax", "layer_norm", "rms_norm", "mean", "sum", "var", "norm" and "cumsum". The default is all.

    Inductor replaces these operators with code of its own, which varies with the batch. So functions under
    `torch.compile` run eagerly while the mode is on, but for `flex_attention`, unless `allow_compile` is set.
    """

    def __init__(
        self, enabled: bool = True, *, ops: Iterable[str] | None = None, allow_compile: bool = False
    ) -> None:
        chosen = frozenset(_OPS if ops is None else [ops] if isinstance(ops, str) else ops)
        if unknown := chosen.difference(_OPS):
            raise ValueError(f"batch_invariant: ops has {sorted(unknown)}; it picks from {list(_OPS)}")
        if not isinstance(enabled, bool):
            raise TypeError(f"batch_invariant: enabled is {enabled!r}; it must be True or False")
        if enabled and not dispatch.CAN_HAND_BACK and (refused := sorted(chosen - _OPS_OF_TORCH_2_8)):
            message = f"batch_invariant: PyTorch is {torch.__version__}; routing {refused} needs 2.9 or newer"
            if ops is not None:
                raise RuntimeError(message)
            warnings.warn(f"{message}, so they may vary with the batch", stacklevel=2)
            chosen = _OPS_OF_TORCH_2_8
        if chosen and not allow_compile:
            chosen |= {_EAGER}
        self._parts = chosen if enabled else frozenset()
        self._blocks: list[_Block] = []
        with _lock:
            undo = _record(_Request(self._parts))
            _update_or(undo)
        self._undo_call: Callable[[], object] | None = undo

    def _take_back_call(self) -> None:
        """Making this object switched the mode. Undoes that, since it is used as a block or a decorator."""
        if self._undo_call:
            self._undo_call()
            self._undo_call = None

    def __enter__(self) -> None:
        with _lock:
            self._take_back_call()
            self._blocks.append(_open(self._parts))

    def __exit__(self, *_: object) -> None:
        with _lock:
            # Threads may share this object, and a generator may end in another thread than it began in.
            own = [block for block in self._blocks if block.request.thread == threading.get_ident()]
            block = (own or self._blocks)[-1]
            self._blocks.remove(block)
            _close(block)

    def __call__(self, function: _Function) -> _Function:
        with _lock:
            self._take_back_call()
            _update()
        return cast(_Function, functools.wraps(function)(_decorated(function, self._parts)))
