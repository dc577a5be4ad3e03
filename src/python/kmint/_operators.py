"""Each op of the extension as a PyTorch operator, for compilers, tracers and dispatch modes.

An op has two overloads, both made from its declared keywords. `torch.ops.kmint.NAME.default` is told each
output's shape and dtype, and returns new tensors. `torch.ops.kmint.NAME.into` writes the outputs that it is
given. So shapes are worked out once, in plain Python that `torch.compile` traces, and the kernel is chosen
when the operator runs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _native

# A result that does not exist yet: its shape, dtype and device.
New = tuple[Sequence[int], torch.dtype, torch.device]

# An operator takes its workspace from PyTorch's allocator when it runs, so no graph holds its size.
_KINDS = {
    op: {name: kind for name, kind in kinds.items() if kind != "workspace"}
    for op, kinds in _native.KEYWORDS.items()
}
OUTPUTS = {op: tuple(name for name in kinds if kinds[name] == "output") for op, kinds in _KINDS.items()}
_OTHERS = {op: tuple(name for name in kinds if kinds[name] != "output") for op, kinds in _KINDS.items()}

_SCHEMA_TYPES = {"input": "Tensor?", "bool": "bool", "int": "SymInt", "float": "float"}


def _zero(kind: str) -> float | None:
    """Literals, because `torch.compile` would trace a graph twice for a float that it read from a global."""
    return {"input": None, "bool": False, "int": 0, "float": 0.0}[kind]


def empty(new: New) -> Tensor:
    # PyTorch parses the shape a microsecond sooner as a keyword.
    return torch.empty(size=new[0], dtype=new[1], device=new[2])


def dispatch(op: str, arguments: dict[str, Any]) -> list[Tensor]:
    """`_bridge.call`, through the operator."""
    operator = getattr(torch.ops.kmint, op)
    others = [
        _zero(_KINDS[op][name]) if arguments.get(name) is None else arguments[name] for name in _OTHERS[op]
    ]
    outputs = [arguments.get(name) for name in OUTPUTS[op]]
    if any(isinstance(output, Tensor) for output in outputs):
        tensors = [empty(output) if isinstance(output, tuple) else output for output in outputs]
        operator.into(*others, *tensors)
        return [tensor for tensor in tensors if tensor is not None]
    # A shape goes as a list. vLLM's compiler would spread a traced `torch.Size` over several arguments.
    described = [part for new in outputs for part in ((None, None) if new is None else ([*new[0]], new[1]))]
    results = operator.default(*others, *described)
    return [results] if len(outputs) == 1 else list(results)


def keywords_of(op: str, arguments: Sequence[Any], returned: Tensor | list[Tensor] | None) -> dict[str, Any]:
    """What the extension was given for a call of either overload of the operator."""
    others, outputs = _OTHERS[op], OUTPUTS[op]
    if returned is None:
        return dict(zip(others + outputs, arguments, strict=True))
    made = [
        name for name, shape in zip(outputs, arguments[len(others) :: 2], strict=True) if shape is not None
    ]
    results = [returned] if isinstance(returned, Tensor) else returned
    return dict(zip(others, arguments, strict=False)) | dict(zip(made, results, strict=True))


def _register(library: torch.library.Library, op: str) -> None:
    others, outputs = _OTHERS[op], OUTPUTS[op]

    def allocate(arguments: Sequence[Any]) -> dict[str, Tensor]:
        device = next(argument.device for argument in arguments if isinstance(argument, Tensor))
        shapes, dtypes = arguments[len(others) :: 2], arguments[len(others) + 1 :: 2]
        return {
            name: empty((shape, dtype, device))
            for name, shape, dtype in zip(outputs, shapes, dtypes, strict=True)
            if shape is not None
        }

    def returned(results: dict[str, Tensor]) -> Tensor | list[Tensor]:
        return results[outputs[0]] if len(outputs) == 1 else list(results.values())

    def run(*arguments: Any) -> Tensor | list[Tensor]:
        results = allocate(arguments)
        _native.OPS[op](**dict(zip(others, arguments, strict=False)), **results)
        return returned(results)

    def run_into(*arguments: Any) -> None:
        _native.OPS[op](**keywords_of(op, arguments, None))

    shared = ", ".join(f"{_SCHEMA_TYPES[_KINDS[op][name]]} {name}" for name in others)
    described = ", ".join(f"SymInt[]? {name}_shape, ScalarType? {name}_type" for name in outputs)
    written = ", ".join(f"Tensor({chr(ord('a') + i)}!)? {name}" for i, name in enumerate(outputs))
    result = "Tensor" if len(outputs) == 1 else "Tensor[]"
    for name, schema, real, fake in (
        (op, f"({shared}, {described}) -> {result}", run, lambda *arguments: returned(allocate(arguments))),
        (f"{op}.into", f"({shared}, {written}) -> ()", run_into, lambda *_: None),
    ):
        # The extension folds dimensions by the strides that were traced, so a compiler must keep them.
        library.define(name + schema, tags=[torch.Tag.needs_exact_strides])
        library.impl(name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"kmint::{name}", fake, lib=library)
        # Gradients are the business of the functions above these operators.
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")


_LIBRARY = torch.library.Library("kmint", "DEF")
for _op in _KINDS:
    _register(_LIBRARY, _op)
