"""Users' own kernels, which go through the same compiler and cache as the built-in ops."""

import ctypes
import operator
import struct
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from . import _native

_CTYPES = (ctypes._SimpleCData, ctypes.Structure, ctypes.Array)


def _dimensions(name: str, sizes: int | Sequence[int], least: int) -> tuple[int, ...]:
    given = tuple(map(operator.index, sizes if isinstance(sizes, Sequence) else (sizes,)))
    if not 1 <= len(given) <= 3 or not all(least <= size < 2**31 for size in given):
        raise ValueError(f"launch: {name} is {sizes}; it must be 1 to 3 sizes from {least} to 2^31 - 1")
    return given + (1,) * (3 - len(given))


def _packed(position: int, argument: object, size: int | None) -> bytes:
    if isinstance(argument, int):
        size = size or 8  # little-endian, so a narrower parameter reads the same number
        if not -(1 << (8 * size - 1)) <= argument < 1 << (8 * size):
            raise ValueError(f"launch: argument {position} is {argument}; it must fit in {size} bytes")
        return argument.to_bytes(size, "little", signed=argument < 0)
    if isinstance(argument, float):
        value = struct.pack("d" if size == 8 else "f", argument)
    elif isinstance(argument, Tensor):
        value = struct.pack("P", argument.data_ptr())
    elif argument is None:
        value = struct.pack("P", 0)
    elif isinstance(argument, _CTYPES):
        value = bytes(argument)
    else:
        raise TypeError(
            f"launch: argument {position} is a {type(argument).__name__}; "
            "it must be a tensor, None, an int, a float or a ctypes value"
        )
    if size is not None and len(value) != size:
        raise TypeError(f"launch: argument {position} has {len(value)} bytes; its parameter has {size}")
    return value


def pack(arguments: Sequence[object], sizes: Sequence[int] | None) -> tuple[bytes, ...]:
    """Each argument's bytes, checked against the parameters' sizes where the driver reports them."""
    if sizes is not None and len(sizes) != len(arguments):
        raise TypeError(f"launch: got {len(arguments)} arguments; the kernel takes {len(sizes)}")
    return tuple(_packed(i, value, sizes[i] if sizes else None) for i, value in enumerate(arguments))


def device_of(arguments: Sequence[object]) -> int:
    """The GPU that the tensors among the arguments share, or the current one."""
    devices = {argument.device for argument in arguments if isinstance(argument, Tensor)}
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        raise ValueError(f"launch: the tensors are on {sorted(map(str, devices))}; they must be on one GPU")
    return devices.pop().index if devices else torch.cuda.current_device()


class Kernel:
    """An `extern "C" __global__` function in CUDA or HIP C++.

    `constants` become macros ahead of the source, and `headers` maps each name that it includes to its text.
    A manifest that names the same source, constants and headers warms this kernel.
    """

    def __init__(
        self,
        name: str,
        source: str,
        *,
        constants: Mapping[str, int] | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        self._source = name, source, tuple((constants or {}).items()), tuple((headers or {}).items())
        self._loaded: dict[int, tuple[object, list[int] | None]] = {}

    def load(self) -> None:
        """Finds or compiles the kernel and loads it onto the current device, ahead of its first launch."""
        self._load(torch.cuda.current_device())

    def _load(self, device: int) -> tuple[object, list[int] | None]:
        if device not in self._loaded:
            with torch.cuda.device(device):
                self._loaded[device] = _native.kernel_load(*self._source)
        return self._loaded[device]

    def launch(
        self, grid: int | Sequence[int], block: int | Sequence[int], *arguments: object, shared_bytes: int = 0
    ) -> None:
        """Launches on the tensors' device and its current stream. An empty grid launches nothing.

        A tensor passes its address and None a null pointer. An int is for an integer parameter and a float
        for a `float`. Pass anything else, such as a struct, as a `ctypes` value.
        """
        blocks, threads = _dimensions("grid", grid, 0), _dimensions("block", block, 1)
        if not 0 <= shared_bytes < 2**31:
            raise ValueError(f"launch: shared_bytes is {shared_bytes}; it must be from 0 to 2^31 - 1")
        device = device_of(arguments)
        kernel, sizes = self._load(device)
        values = pack(arguments, sizes)
        if 0 in blocks:
            return
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream().cuda_stream
            _native.kernel_launch(kernel, blocks, threads, shared_bytes, values, stream)
