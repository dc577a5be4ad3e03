"""Compares each of kmint's hooks with the engine's own function, on the inputs that the engine gives it."""

import contextlib
import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch

import kmint
from kmint.engines.hooks import Hook

# The arguments that a function may overwrite.
_OVERWRITTEN = {"x", "residual", "hidden_states", "q", "k", "query", "key", "out", "output"}


def _error(ours: torch.Tensor, theirs: torch.Tensor) -> float:
    """The norm of the difference, over that of the engine's result."""
    return ((ours.float() - theirs.float()).norm() / theirs.float().norm()).nan_to_num(float("inf")).item()


def _tensors(result: Any) -> list[torch.Tensor]:
    if isinstance(result, tuple) and getattr(result[0], "dtype", None) == torch.float8_e4m3fn:
        return [result[0].float() * result[1]]  # codes and their scales
    if isinstance(result, tuple):
        return [tensor for part in result for tensor in _tensors(part)]
    return [result] if isinstance(result, torch.Tensor) else []


def _differences(hook: Hook, ours: Any, theirs: Any) -> dict[str, float]:
    if hook.op != "route":
        return {"error": max(map(_error, _tensors(ours), _tensors(theirs)))}
    # The order of a token's choices is free.
    weights, experts = ([result[part].sort().values for result in (ours, theirs)] for part in (0, 1))
    return {
        "error": _error(*weights),
        "other_experts": (experts[0] != experts[1]).any(-1).float().mean().item(),
    }


@contextlib.contextmanager
def compared(hooks: Iterable[Hook]) -> Iterator[dict[str, dict[str, float]]]:
    """Yields a table that eager calls fill: for each hook, its calls and the worst of its differences."""
    worst: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    replacements = [(hook, hook.replacement) for hook in hooks]
    in_engine = False

    def comparing(hook: Hook, replacement: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal in_engine
            if in_engine:
                return NotImplemented
            copies = inspect.signature(replacement).bind(*args, **kwargs)
            for name, value in copies.arguments.items():
                if name in _OVERWRITTEN and isinstance(value, torch.Tensor):
                    copies.arguments[name] = value.clone()
                elif name == "kwargs":  # torch.bmm's, which may hold `out`
                    copies.arguments[name] = {}
            ours = replacement(*args, **kwargs)
            if ours is NotImplemented:
                return ours
            in_engine = True
            with kmint.batch_invariant(False):
                theirs = hook.original(*copies.args, **copies.kwargs)
            in_engine = False
            row = worst[hook.name]
            row["calls"] += 1
            for name, value in _differences(hook, ours, theirs).items():
                row[name] = max(row[name], value)
            return ours

        return call

    for hook, replacement in replacements:
        hook.replacement = comparing(hook, replacement)
    try:
        yield worst
    finally:
        for hook, replacement in replacements:
            hook.replacement = replacement
