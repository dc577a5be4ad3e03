"""Finds the first operator whose bits for a row depend on the batch around it."""

import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_LIBRARIES = tuple(f"{folder}/" for folder in (Path(torch.__file__).parent, Path(__file__).parents[1]))
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class BatchDependence(NamedTuple):
    operator: str  # such as "aten.convolution.default"
    location: str  # "file:line" of the nearest caller outside PyTorch and kmint


class _Step(NamedTuple):
    place: BatchDependence
    fingerprints: list[list[Tensor]]  # one for each floating-point result


def _fingerprint(tensor: Tensor) -> list[Tensor]:
    """For each dimension, a hash of the bits of each slice along it. It takes far less room than a copy."""
    bits = torch.atleast_1d(tensor.detach().resolve_neg()).view(_BITS[tensor.element_size()])
    hashes = []
    for dim, size in enumerate(bits.shape):
        slices = bits.movedim(dim, 0).reshape(size, -1)
        generator = torch.Generator(bits.device).manual_seed(0)
        factors = torch.randint(1 << 62, slices.shape[1:], generator=generator, device=bits.device)
        hashes.append((slices * factors).sum(1).cpu())
    return hashes


def _grown(alone: list[Tensor], batched: list[Tensor]) -> list[int] | None:
    """The dimension, if any, along which a result is larger in the batch. None if the two cannot be one."""
    grown = [dim for dim, (x, y) in enumerate(zip(alone, batched, strict=False)) if len(x) != len(y)]
    return grown if len(alone) == len(batched) and len(grown) <= 1 else None


def _differs(alone: list[Tensor], batched: list[Tensor]) -> bool:
    """The row's slices may lie anywhere along the dimension that grew: experts sort their tokens."""
    # A result that did not grow, such as a weight or the batch's loss, holds no row to compare.
    return any(not torch.isin(alone[dim], batched[dim]).all() for dim in _grown(alone, batched) or ())


def _by_place(steps: list[_Step]) -> dict[BatchDependence, list[_Step]]:
    places = defaultdict(list)
    for step in steps:
        places[step.place].append(step)
    return places


def _counterparts(steps: list[_Step], index: int, batched: list[_Step]) -> list[_Step]:
    """Which of the batch's steps `steps[index]` may be. All are of one operator at one place."""
    if len(steps) == len(batched):
        return [batched[index]]
    # A batch of one often spares a copy, or an expert. Then any step of a fitting shape may be the one.
    own = steps[index].fingerprints
    return [
        step
        for step in batched
        if all(_grown(x, y) is not None for x, y in zip(own, step.fingerprints, strict=False))
    ]


def _floats(values: object) -> list[Tensor]:
    tensors = [x for x in tree_leaves(values) if isinstance(x, Tensor) and x.layout == torch.strided]
    return [x for x in tensors if x.is_floating_point() and x.numel() > 0]


def _written(operator: Any, args: Sequence[object], keywords: Mapping[str, object]) -> Iterator[object]:
    for index, argument in enumerate(operator._schema.arguments):
        if argument.alias_info and argument.alias_info.is_write:
            yield args[index] if index < len(args) else keywords.get(argument.name)


def _location() -> str:
    frames = (
        frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(_LIBRARIES)
    )
    return next((f"{frame.filename}:{frame.lineno}" for frame in frames), "")


class _Recorder(TorchDispatchMode):
    """Records each operator's results.

    A kernel that bypasses the dispatcher, as Triton's do, fills a tensor from `empty`. Its result is recorded
    when something first reads that tensor, with the place where it was allocated.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[_Step] = []
        self._unread: dict[int, tuple[Tensor, str]] = {}  # by the address of the storage

    def add(self, operator: str, location: str, results: list[Tensor]) -> None:
        self.steps.append(_Step(BatchDependence(operator, location), [_fingerprint(x) for x in results]))

    def read(self, values: object) -> None:
        for value in _floats(values):
            if unread := self._unread.pop(value.untyped_storage().data_ptr(), None):
                tensor, location = unread
                self.add("a kernel outside PyTorch's dispatcher", location, [tensor])

    def __torch_dispatch__(
        self,
        operator: Any,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        keywords = kwargs or {}
        if operator.is_view:
            return operator(*args, **keywords)
        if operator.namespace == "aten" and "empty" in operator.__name__:
            result = operator(*args, **keywords)
            for tensor in _floats(result):  # zeroed, so that what stays unwritten is the same in both runs
                self._unread[tensor.untyped_storage().data_ptr()] = tensor.zero_(), _location()
            return result
        self.read((args, keywords))
        result = operator(*args, **keywords)
        if results := _floats(list(_written(operator, args, keywords))) or _floats(result):
            self.add(str(operator), _location(), results)
        return result


def _record(function: Callable[..., object], inputs: Sequence[Tensor]) -> list[_Step]:
    recorder = _Recorder()
    with recorder:
        result = function(*inputs)
    recorder.read(result)
    recorder.add("an operator that only one of the two runs calls", _location(), _floats(result))
    return recorder.steps


def find_batch_dependence(
    function: Callable[..., object], *batch: Tensor, row: int = 0
) -> BatchDependence | None:
    """The first operator in `function` whose floating-point result for a row depends on the batch, or None.

    `function` is called twice: with the tensors in `batch`, and with only row `row` of each, as a batch of
    one. It must keep no state between the calls.
    """
    sizes = {len(x) for x in batch}
    if len(sizes) != 1 or min(sizes) < 2 or not 0 <= row < min(sizes):
        raise ValueError(
            f"find_batch_dependence: the tensors are {[list(x.shape) for x in batch]} and row is {row}; "
            "they must share a first size of 2 or more, and row must be within it"
        )
    alone = _record(function, [x[row : row + 1].clone() for x in batch])
    own, batched, seen = _by_place(alone), _by_place(_record(function, batch)), Counter[BatchDependence]()
    for step in alone:
        others = _counterparts(own[step.place], seen[step.place], batched[step.place])
        seen[step.place] += 1
        if others and all(any(map(_differs, step.fingerprints, other.fingerprints)) for other in others):
            return step.place
    return None
