"""How a call reaches the extension: directly, or through PyTorch's dispatcher where something is watching.

Each function of the extension is also an operator in `torch.ops.kmint`. These only fill the outputs that they
are given, so shapes are worked out once, in plain Python that `torch.compile` traces, and the kernel is
chosen when the operator runs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from . import _native

_DTYPES = {getattr(torch, name): number for name, number in _native.DTYPES.items()}
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_dispatch_modes = torch._C._len_torch_dispatch_stack
_jit_tracer = torch._C._get_tracing_state


def dtype_number(op: str, name: str, dtype: torch.dtype) -> int:
    """The library's number for a dtype."""
    if dtype not in _DTYPES:
        raise NotImplementedError(f"{op}: {name} is {dtype}; kmint takes float32, float16, bfloat16 and FP8")
    return _DTYPES[dtype]


def describe(op: str, name: str, tensor: object) -> tuple[int, int, int, tuple[int, ...], tuple[int, ...]]:
    """A tensor's address, device, dtype, shape and strides. ROCm's tensors also count as `cuda`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{op}: {name} is a {type(tensor).__name__}; it must be a tensor")
    if not tensor.is_cuda:
        raise ValueError(f"{op}: {name} is on {tensor.device}; it must be on a GPU")
    dtype = dtype_number(op, name, tensor.dtype)
    return tensor.data_ptr(), tensor.get_device(), dtype, tensor.shape, tensor.stride()


def attach() -> None:
    """Tells the extension how to read tensors, switch devices and find the current stream."""
    _native.attach(
        Tensor,
        getattr(Tensor, "__dlpack_c_exchange_api__", None),
        describe,
        torch.cuda._exchange_device,
        torch.cuda._maybe_exchange_device,
        # A CPU-only PyTorch lacks this, and `describe` refuses its tensors first.
        getattr(torch._C, "_cuda_getCurrentRawStream", int),
    )


attach()

_SELECTION = "Tensor x, Tensor? temperature, Tensor(a!)? values, Tensor(b!) indices"
_OPERANDS = {
    "gemm": "Tensor a, Tensor b, Tensor? bias, Tensor? a_scale, Tensor? b_scale, Tensor(a!) out",
    "quantize_fp8": "Tensor x, Tensor(a!) out, Tensor(b!) scales",
    "argmax": _SELECTION,
    "topk": _SELECTION,
    "softmax_topk": _SELECTION,
    "log_softmax": "Tensor x, Tensor(a!) out",
    "row_mean": "Tensor x, Tensor(a!) out",
}


def _register(library: torch.library.Library, name: str) -> None:
    # The extension folds dimensions by the strides that were traced, so a compiler must keep them.
    library.define(f"{name}({_OPERANDS[name]}, int flags) -> ()", tags=[torch.Tag.needs_exact_strides])
    library.impl(name, lambda *args: getattr(_native, name)(*args), "CompositeExplicitAutograd")
    library.impl(name, lambda *_: None, "Meta")
    # Gradients are the business of the functions above these operators.
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")


_LIBRARY = torch.library.Library("kmint", "DEF")
for _name in _OPERANDS:
    _register(_LIBRARY, _name)


def ops_for(*tensors: Tensor | None) -> Any:
    """The extension itself if these are ordinary tensors and nothing traces them, else `torch.ops.kmint`."""
    if is_compiling() or _dispatch_modes() or _jit_tracer():
        return torch.ops.kmint
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in _PLAIN_TYPES or tensor.is_meta or tensor.is_neg()):
            return torch.ops.kmint
    return _native


def needs_grad(*tensors: Tensor | None) -> bool:
    """Whether autograd must record a call with these inputs."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return forward_ad._current_level >= 0  # autograd then refuses a tangent, which would otherwise be lost


def refuse_out(op: str, out: Tensor | None) -> None:
    """For a call that autograd must record."""
    if out is not None:
        raise ValueError(f"{op}: an input requires a gradient; out= cannot be differentiated")


def output(
    op: str, out: Tensor | None, shape: Sequence[int], dtype: torch.dtype | None, like: Tensor
) -> Tensor:
    """The caller's `out`, checked, or a new tensor. `like` gives it its device, and its dtype for None."""
    if out is None:
        # PyTorch parses the shape a microsecond sooner as a keyword.
        return torch.empty(size=shape, dtype=dtype or like.dtype, device=like.device)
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


def staged(out: Tensor) -> Tensor:
    """`out` if a kernel can write it as rows, or else a packed stand-in to pass to `settled` afterwards."""
    if out.dim() <= 2 or out.is_contiguous():
        return out
    return torch.empty_like(out, memory_format=torch.contiguous_format)


def settled(out: Tensor, stand_in: Tensor) -> Tensor:
    """`out`, holding what was written to `staged(out)`."""
    return out if stand_in is out else out.copy_(stand_in)
