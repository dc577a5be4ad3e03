"""On an empty cache, has a model's later layers compiled while its first one is.

An operator sees one layer at a time, so a first batch would wait for each layer's kernel in turn. But the
model is on the call stack, and its `torch.nn.Linear` modules give the other shapes. A wrong guess costs only
time on idle cores.
"""

import inspect
import math
import traceback

from torch import Tensor
from torch.nn import Linear, Module

from .. import _native
from .._bridge import dtype_number

# Each shape has about a dozen kernels, and a model with many more shapes may not run them all.
_MOST_SHAPES = 16


def _running_model() -> Module | None:
    """The outermost module that this thread is calling."""
    stack = traceback.walk_stack(inspect.currentframe())
    calls = [frame for frame, _ in stack if frame.f_code is Module._call_impl.__code__]
    return calls[-1].f_locals["self"] if calls else None


def expect_other_layers(x: Tensor, k: int, n: int) -> None:
    """For the first product of `x` and a `[k, n]` matrix. It does nothing until a call has had to compile."""
    model = _running_model() if _native.has_compiled_ahead() else None
    if model is None:
        return
    # A subclass may be quantised, and then runs no such product.
    layers = (layer for layer in model.modules() if type(layer) is Linear)
    shapes = list(dict.fromkeys((layer.in_features, layer.out_features) for layer in layers))
    if (k, n) in shapes:
        shapes.remove((k, n))
        rows = math.prod(x.shape[:-1])
        _native.expect_layers(
            dtype_number("linear", "x", x.dtype), rows, (k, n), tuple(shapes[:_MOST_SHAPES])
        )
