"""Puts kmint's versions of aten's operators into PyTorch's dispatcher, on top of the kernels that were there.

A *version* is a Python function with its operator's arguments. It returns `HAND_BACK` for a call that is
PyTorch's to compute, such as one in FP64, and raises for a bad one.
"""

import functools
import warnings
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from .replay import Replayed

BACKEND = "CUDA"  # ROCm's too

# In PyTorch 2.8, a kernel that has been overridden cannot be called, so no call can be handed back.
CAN_HAND_BACK = hasattr(torch.library, "get_kernel")

Kernel = Callable[..., Any]


class Composite(NamedTuple):
    """The version of an operator that PyTorch makes out of others, and which so runs above autograd.

    Its first argument, `plain`, says whether it may launch a kernel on the tensors as they are. That is
    false for sparse tensors, subclasses and negated views, and under dispatch modes and `torch.func`.
    """

    kernel: Kernel


Version = Kernel | Replayed[Any] | Composite

# For each name that a caller can pick, the overloads that it replaces.
Ops = dict[str, Mapping[str, Version]]

# What a version returns for a call that is PyTorch's to compute.
HAND_BACK: Tensor = NotImplemented

# For each name that is in the dispatcher now, what takes it out again.
installed: dict[str, ExitStack] = {}

# Another thread may have picked one of our kernels, and be waiting for the GIL, while it is taken out.
# PyTorch would free it under that thread, so the latest ones are kept.
_recent_kernels: deque[object] = deque(maxlen=4096)

_warned: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"kmint.batch_invariant: {message}", stacklevel=3)


def left_to_pytorch(call: str) -> Tensor:
    """`HAND_BACK`, after one warning for each kind of call that may then vary with the batch."""
    warn_once(f"{call} is left to PyTorch, and may vary with the batch")
    return HAND_BACK


def _answer(
    name: str, overridden: Any, keys: DispatchKeySet, kernel: Kernel, /, *args: Any, **keywords: Any
) -> Any:
    """The result of `kernel`, or of the one that it overrides if it hands the call back."""
    try:
        result = kernel(*args, **keywords)
    except (ValueError, IndexError, NotImplementedError):
        # PyTorch raises its own error for a bad call. If it accepts the call, its result may vary with the
        # batch, so kmint's error is raised.
        if overridden:
            overridden.call_boxed(keys, *args, **keywords)
        raise
    if result is not HAND_BACK:
        return result
    if not overridden:
        raise NotImplementedError(
            f"{name}: kmint cannot compute this call in {args[0].dtype}, and PyTorch is "
            f"{torch.__version__}; batch-invariant mode needs 2.9 or newer to leave a call to it"
        )
    return overridden.call_boxed(keys, *args, **keywords)


def _routed(name: str, version: Version, overridden: Any) -> Kernel:
    """What the dispatcher calls. Only a composite's takes the dispatch keys, which are slow to pass."""
    backend = DispatchKeySet(getattr(DispatchKey, BACKEND))
    if isinstance(version, Replayed):
        return version.ahead_of(functools.partial(_answer, name, overridden, backend, version.call_or_record))
    if not isinstance(version, Composite):
        return functools.partial(_answer, name, overridden, backend, version)
    plain = backend.raw_repr(), backend.add(getattr(DispatchKey, f"Autograd{BACKEND}")).raw_repr()
    kernels = [functools.partial(version.kernel, is_plain) for is_plain in (False, True)]

    def routed(keys: DispatchKeySet, *args: Any, **keywords: Any) -> Any:
        return _answer(name, overridden, keys, kernels[keys.raw_repr() in plain], *args, **keywords)

    return routed


def _current_kernel(name: str, key: str) -> Any:
    # A PyTorch that was built for the CPU alone has none.
    if CAN_HAND_BACK and torch._C._dispatch_has_computed_kernel_for_dispatch_key(name, key):
        return torch.library.get_kernel(name, key)
    return None


def install(overloads: Mapping[str, Version]) -> ExitStack:
    """Closing the result restores PyTorch's kernels, or an engine's: the dispatcher keeps a stack."""
    library = torch.library.Library("aten", "IMPL")
    with ExitStack() as undo, warnings.catch_warnings():
        undo.callback(library._destroy)
        warnings.filterwarnings("ignore", r"(?s).*Overriding a previously registered kernel")
        for overload, version in overloads.items():
            name = f"aten::{overload}"
            if not torch._C._dispatch_has_kernel(name):  # only a later PyTorch has this overload
                continue
            is_composite = isinstance(version, Composite)
            keys = (BACKEND, f"Autograd{BACKEND}") if is_composite else (BACKEND,)
            # All are read first: a kernel for the backend hides a composite one from autograd's key.
            for key, overridden in [(key, _current_kernel(name, key)) for key in keys]:
                routed = _routed(name, version, overridden)
                library.impl(overload, routed, key, with_keyset=is_composite, allow_override=True)
                _recent_kernels.append(_current_kernel(name, key))
        return undo.pop_all()
