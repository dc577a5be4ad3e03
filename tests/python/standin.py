"""Lets the package's logic run on CPU tensors where there is no GPU.

Each call still goes to the real extension and library, which check it and get as far as looking for a driver.
NumPy then computes the result in FP64. Only the kernels are replaced, so this says nothing about them.

Each file in standins/ supplies some ops: functions marked `@stands_in`, which take the extension's keywords.
"""

import contextlib
import functools
import importlib
from pathlib import Path

import numpy as np
import torch

from kmint import _bridge, _native
from kmint._mode import dispatch

_COMPUTE = {}


def stands_in(compute):
    _COMPUTE[compute.__name__] = compute
    return compute


def wide(tensor):
    return tensor.detach().to(torch.float64).numpy()


def store(out, values):
    out.data.copy_(torch.as_tensor(np.array(values)).reshape(out.shape))


def describe(op, name, tensor):
    """Passes a CPU tensor off as one on the first GPU."""
    dtype = _bridge.dtype_number(op, name, tensor.dtype)
    return tensor.data_ptr(), 0, dtype, tensor.shape, tensor.stride()


def allocate(size, device):
    return torch.empty(size, dtype=torch.uint8)


def attach():
    _native.attach(torch.Tensor, None, describe, lambda device: device, int, lambda device: 0, allocate)


def never_replay():
    """A replay launches its kernels without calling `_native.OPS`. With an observer, no call has a key."""
    _native.prepare_replays(torch.Tensor, torch.nn.Parameter, torch.dtype, None, (lambda: True,))


def _checked_then(real, compute, /, **arguments):
    try:
        real(**arguments)
    except RuntimeError as error:
        if "driver" not in str(error) and "GPU" not in str(error):
            raise
        compute(**arguments)


@contextlib.contextmanager
def installed(monkeypatch):
    for path in sorted(Path(__file__).with_name("standins").glob("*.py")):
        importlib.import_module(f"standins.{path.stem}")
    for op, compute in _COMPUTE.items():
        monkeypatch.setitem(_native.OPS, op, functools.partial(_checked_then, _native.OPS[op], compute))
    monkeypatch.setattr(dispatch, "BACKEND", "CPU")
    never_replay()
    attach()
    yield
    _bridge.attach()
