"""How a call reaches the extension: directly, or through PyTorch's dispatcher if it is being traced."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from . import _native
from ._operators import OUTPUTS, New, dispatch, empty

# What `call` takes for an output: a tensor to write, or the description of one to allocate.
Output = Tensor | New

_DTYPES = {getattr(torch, name): number for name, number in _native.DTYPES.items()}
_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_tracer = torch._C._get_tracing_state


def dtype_number(op: str, name: str, dtype: torch.dtype) -> int:
    """The library's number for a dtype."""
    if dtype not in _DTYPES:
        raise NotImplementedError(
            f"{op}: {name} is {dtype}; kmint takes float32, float16, bfloat16 and FP8, "
            "and int64, int32 or bool for indices and masks"
        )
    return _DTYPES[dtype]


def describe(op: str, name: str, tensor: object) -> tuple[int, int, int, tuple[int, ...], tuple[int, ...]]:
    """A tensor's address, device, dtype, shape and strides. ROCm's tensors also count as `cuda`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{op}: {name} is a {type(tensor).__name__}; it must be a tensor")
    if not tensor.is_cuda:
        raise ValueError(f"{op}: {name} is on {tensor.device}; it must be on a GPU")
    dtype = dtype_number(op, name, tensor.dtype)
    return tensor.data_ptr(), tensor.get_device(), dtype, tensor.shape, tensor.stride()


def _allocate(size: int, device: int) -> Tensor:
    return torch.empty(size=(size,), dtype=torch.uint8, device=device)


def attach() -> None:
    """Tells the extension how to read tensors, switch devices, find the current stream and allocate."""
    _native.attach(
        Tensor,
        getattr(Tensor, "__dlpack_c_exchange_api__", None),
        describe,
        torch.cuda._exchange_device,
        torch.cuda._maybe_exchange_device,
        # A CPU-only PyTorch lacks this, and `describe` refuses its tensors first.
        getattr(torch._C, "_cuda_getCurrentRawStream", int),
        _allocate,
    )


attach()
_native.prepare_calls(Tensor, torch.nn.Parameter, empty)


def call(op: str, /, **arguments: Any) -> list[Tensor]:
    """Runs an op below autograd, and returns the outputs that were passed, in the order of their declaration.

    The keywords are the members of the op's C struct, with `output`'s result for each output. One that is
    left out, or None, is zero. The workspace comes from PyTorch's allocator.
    """
    if is_compiling() or _dispatch_modes() or _jit_tracer():
        return dispatch(op, arguments)
    results = _native.call_eagerly(_native.OPS[op], OUTPUTS[op], arguments)
    return dispatch(op, arguments) if results is None else results


def choice(op: str, name: str, value: object, numbers: Mapping[Any, int]) -> int:
    """The library's number for one of an option's values."""
    if value not in numbers:
        raise ValueError(f"{op}: {name} is {value!r}; it must be one of {', '.join(map(repr, numbers))}")
    return numbers[value]


def needs_grad(*tensors: Tensor | None) -> bool:
    """Whether autograd must record a call with these inputs."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    # In forward mode, going through autograd makes a tangent an error. It would otherwise be dropped.
    return forward_ad._current_level >= 0


def apart_from(first: Tensor, second: Tensor) -> Tensor:
    """`second`, or a view of it if it is `first`.

    PyTorch 2.11's compiler drops a gradient of a tensor that an `autograd.Function` is given twice.
    """
    return second.view_as(second) if second is first else second


def refuse_out(op: str, out: object) -> None:
    """Raises if `out` is given. Autograd cannot record a call that writes into the caller's tensor."""
    if out is not None:
        raise ValueError(f"{op}: an input requires a gradient; out= cannot be differentiated")


def output(
    op: str, out: Tensor | None, shape: Sequence[int], dtype: torch.dtype | None, like: Tensor
) -> Output:
    """The caller's `out`, checked, or one for `call` to allocate. `like` gives its device and dtype."""
    if out is None:
        return shape, dtype or like.dtype, like.device
    if out.shape != shape:
        raise ValueError(f"{op}: an output is {list(out.shape)}; it must be {list(shape)}")
    if dtype is not None and out.dtype != dtype:
        raise ValueError(f"{op}: an output is {out.dtype}; it must be {dtype}")
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{op}: an output requires a gradient; out= cannot be differentiated")
    if not is_compiling():
        torch.autograd.graph.increment_version(out)  # a backward pass that saved it must notice the write
    return out


def as_rows(x: Tensor) -> Tensor:
    """`x` with leading dimensions that one stride walks. It is copied only if no view does that."""
    return x if x.dim() <= 2 or x.is_contiguous() else x.flatten(0, -2)


def row_buffer(out: Output, most_dimensions: int = 2) -> Output:
    """Where a kernel writes `out`'s rows: `out` itself, or a new tensor if they may be unevenly spaced."""
    if isinstance(out, tuple) or out.dim() <= most_dimensions or out.is_contiguous():
        return out
    return out.shape, out.dtype, out.device


def copy_back(out: Output, written: Tensor) -> Tensor:
    """The op's result, given the tensor that `call` wrote for `row_buffer(out)`."""
    return written if written is out or isinstance(out, tuple) else out.copy_(written)
