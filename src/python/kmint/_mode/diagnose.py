"""Finds the first operator whose bits for a row depend on the batch around it."""

import traceback
from collections import defaultdict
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


def _differs(alone: list[Tensor], batched: list[Tensor]) -> bool:
    """The row's slices may lie anywhere along the dimension that grew: experts sort their tokens."""
    grown = [dim for dim, (x, y) in enumerate(zip(alone, batched, strict=False)) if len(x) != len(y)]
    # Weights, and counts or losses of the whole batch, hold no row. Any harm to one shows later.
    if len(alone) != len(batched) or len(grown) != 1:
        return False
    return not bool(torch.isin(alone[grown[0]], batched[grown[0]]).all())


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
    # The runs need not match step for step: a batch of one often spares a copy, or an expert. So a step is
    # compared with all those that the same operator took at the same place.
    batched = defaultdict(list)
    for step in _record(function, batch):
        batched[step.place].append(step.fingerprints)
    for step in alone:
        others = batched[step.place]
        if others and all(any(map(_differs, step.fingerprints, other)) for other in others):
            return step.place
    return None
