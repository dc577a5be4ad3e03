"""Records the launches of a call that keeps coming, so that the extension can repeat them with no Python.

A function's Python takes longer than a small kernel. But where it only takes views, allocates and launches,
all that it does follows from the call's *key*: the tensors' shapes, strides, dtypes and alignment, and the
other arguments' values. So one call is watched through a dispatch mode, and src/python/replay.c repeats it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]
from torch.utils._python_dispatch import TorchDispatchMode

from .. import _native
from .._operators import keywords_of

# A call is recorded when its key comes for this time. Recording costs about what so many replays save.
RECORDED_CALL = 16

# A function forgets all its keys once it has this many, so sizes that follow the data take bounded memory.
_MOST_KEYS = 1024

_ALLOCATORS = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"})

_Result = TypeVar("_Result")


def prepare(empty_strided: Callable[..., Tensor] = _empty_strided_cuda) -> None:
    """The default is Inductor's allocator, which goes around the dispatcher and takes under half the time."""
    observers = torch._C._len_torch_dispatch_stack, torch._C._get_tracing_state
    _native.prepare_replays(Tensor, torch.nn.Parameter, torch.dtype, empty_strided, observers)


prepare()


class _Launch(NamedTuple):
    op: str
    keywords: dict[str, Any]


def _extent(x: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    return (sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True)) + 1) * x.itemsize


class _Recorder(TorchDispatchMode):
    """Notes launches, and the *base* of each tensor: the argument or the allocation that it is a view of."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._inputs: list[Tensor] = []
        self._allocations: list[Tensor] = []
        self._bases: dict[Tensor, Tensor] = {}  # tensors are hashed by identity
        self._launches: list[_Launch] = []
        self._is_repeatable = True

    def as_input(self, value: Any) -> Any:
        """A call may pass one tensor twice, where a replay passes two. So each gets an alias of its own."""
        if isinstance(value, list):
            return [self.as_input(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        alias = value.detach()
        self._inputs.append(alias)
        self._bases[alias] = alias
        return alias

    def _add_allocation(self, tensor: Tensor) -> None:
        self._allocations.append(tensor)
        self._bases[tensor] = tensor

    def _add_launch(self, op: str, keywords: dict[str, Any]) -> None:
        if op in _native.WORKSPACE_BYTES and (size := _native.WORKSPACE_BYTES[op](**keywords)):
            like = next(value for value in keywords.values() if isinstance(value, Tensor))
            keywords["workspace"] = like.new_empty(size, dtype=torch.uint8)
            self._add_allocation(keywords["workspace"])
        self._launches.append(_Launch(op, keywords))

    def __torch_dispatch__(
        self,
        operator: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = operator(*args, **kwargs or {})
        name = operator.overloadpacket.__name__
        if not self._is_repeatable:
            return result
        if operator.namespace == "kmint":
            for tensor in [result] if isinstance(result, Tensor) else result or ():
                self._add_allocation(tensor)
            self._add_launch(name, keywords_of(name, args, result))
        elif name in _ALLOCATORS:
            self._add_allocation(result)
        elif (
            isinstance(result, Tensor)
            and not operator._schema.is_mutable
            and isinstance(args[0], Tensor)
            and args[0] in self._bases
            and torch._C._is_alias_of(result, args[0])  # type: ignore[attr-defined]
        ):
            self._bases[result] = self._bases[args[0]]
        else:  # one of PyTorch's kernels has run. The call needs no tensor kept alive from here on.
            self._is_repeatable = False
            self._bases, self._allocations, self._launches = {}, [], []
        return result

    def recording(self, returned: object) -> object:
        """What the extension replays, or None if the call cannot be repeated that way."""
        results = returned if isinstance(returned, tuple) else (returned,)
        if not self._is_repeatable or not all(isinstance(x, Tensor) and x in self._bases for x in results):
            return None
        # A replay allocates each result with its final shape, in place of its base.
        allocations = {self._bases[x]: x for x in results}
        if len(allocations) < len(results) or any(
            x.data_ptr() != base.data_ptr() or _extent(x) != _extent(base) for base, x in allocations.items()
        ):
            return None
        allocations |= {base: base for base in self._allocations if base not in allocations}
        if len(allocations) > len(self._allocations):  # a result is a view of an argument
            return None

        numbers = {base: number for number, base in enumerate([*self._inputs, *allocations])}
        launches = []
        for op, keywords in self._launches:
            operands = {name: x for name, x in keywords.items() if isinstance(x, Tensor)}
            if not all(x in self._bases for x in operands.values()):
                return None
            sources = {
                name: (numbers[self._bases[x]], x.data_ptr() - self._bases[x].data_ptr())
                for name, x in operands.items()
            }
            launches.append((op, keywords, sources))
        layouts = tuple((tuple(x.shape), x.stride(), x.dtype) for x in allocations.values())
        return _native.recording(layouts, launches, len(results) if results is returned else 0)


class Replayed(Generic[_Result]):
    """A function below autograd whose repeated calls are replayed. `call` calls it.

    What it does must depend on the key alone, it may write to no argument but `out`, and its tensors must not
    be negated views. A call that has `out`, runs one of PyTorch's kernels or returns anything but new tensors
    is never replayed.
    """

    def __init__(self, function: Callable[..., _Result]) -> None:
        self.function = function
        self.recordings: dict[bytes, object] = {}  # until a key is recorded, it has the number of its calls
        self.call: Callable[..., _Result] = self.ahead_of(self.call_or_record)

    def ahead_of(self, fallback: Callable[..., Any]) -> Callable[..., Any]:
        """A function in C that replays a recorded call, and gives any other to `fallback`."""
        return _native.replaying(self.recordings, fallback)

    def call_or_record(self, *args: Any, **keywords: Any) -> _Result:
        key = None if "out" in keywords else _native.call_key(*args, **keywords)
        calls = None if key is None else self.recordings.get(key, 0)
        if key is None or not isinstance(calls, int):
            return self.function(*args, **keywords)
        if len(self.recordings) >= _MOST_KEYS:
            self.recordings.clear()
        if calls + 1 < RECORDED_CALL:
            self.recordings[key] = calls + 1
            return self.function(*args, **keywords)

        recorder = _Recorder()
        with torch._C._AutoDispatchBelowADInplaceOrView():
            aliases = recorder.as_input(list(args))
            named = {name: recorder.as_input(value) for name, value in keywords.items()}
            # A `with` statement would also set flags of the whole process, which other threads would see.
            torch._C._push_on_torch_dispatch_stack(recorder)
            try:
                result = self.function(*aliases, **named)
            finally:
                torch._C._pop_torch_dispatch_stack(None)
        self.recordings[key] = recorder.recording(result)
        return result
