"""cuBLASLt's batched FP8 product, which PyTorch does not expose, from the library that it loaded."""

import ctypes
import functools
from ctypes import byref, c_float, c_int8, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import torch

# From cublasLt.h and library_types.h.
TYPES = {torch.float32: 0, torch.bfloat16: 14, torch.float8_e4m3fn: 28}
COMPUTE_32F = 68
DESC_TRANSA, DESC_A_SCALE_POINTER, DESC_B_SCALE_POINTER, DESC_FAST_ACCUM = 3, 17, 18, 25
LAYOUT_BATCH_COUNT, LAYOUT_STRIDED_BATCH_OFFSET = 5, 6
PREF_MAX_WORKSPACE_BYTES = 1
HeuristicResult = ctypes.c_uint64 * 12  # it starts with the algorithm

WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper

_LIBRARY = ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).partition('.')[0]}")


def _call(name: str, *arguments: object) -> None:
    status = getattr(_LIBRARY, f"cublasLt{name}")(*arguments)
    if status != 0:
        raise RuntimeError(f"cublasLt{name} returned status {status}")


def _create(kind: str, *arguments: object, attributes: dict[int, Any]) -> c_void_p:
    made = c_void_p()
    _call(f"{kind}Create", byref(made), *arguments)
    for name, value in attributes.items():
        _call(f"{kind}SetAttribute", made, name, byref(value), c_size_t(ctypes.sizeof(value)))
    return made


@functools.cache
def _handle_and_workspace() -> tuple[c_void_p, torch.Tensor]:
    return _create("", attributes={}), torch.empty(WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")


def _address(tensor: torch.Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())


def _layout(matrices: torch.Tensor) -> c_void_p:
    """Row-major matrices, which column-major cuBLAS sees transposed."""
    batch, rows, columns = matrices.shape
    return _create(
        "MatrixLayout",
        TYPES[matrices.dtype],
        c_int64(columns),
        c_int64(rows),
        c_int64(matrices.stride(1)),
        attributes={
            LAYOUT_BATCH_COUNT: c_int32(batch),
            LAYOUT_STRIDED_BATCH_OFFSET: c_int64(matrices.stride(0)),
        },
    )


class BmmFp8:
    """out = (a * scales[0]) @ (weight * scales[1]).mT, by cuBLASLt's first choice of kernel.

    A call takes the weight, or a copy of it.
    """

    def __init__(
        self,
        a: torch.Tensor,
        weight: torch.Tensor,
        scales: tuple[torch.Tensor, torch.Tensor],
        out: torch.Tensor,
        *,
        fast_accumulation: bool,
    ) -> None:
        self.a, self.scales, self.out = a, scales, out
        self.product = _create(
            "MatmulDesc",
            COMPUTE_32F,
            TYPES[torch.float32],
            attributes={
                DESC_TRANSA: c_int32(1),
                DESC_A_SCALE_POINTER: _address(scales[1]),
                DESC_B_SCALE_POINTER: _address(scales[0]),
                DESC_FAST_ACCUM: c_int8(fast_accumulation),
            },
        )
        self.layouts = [_layout(tensor) for tensor in (weight, a, out, out)]
        self.choice = HeuristicResult()
        preference = _create(
            "MatmulPreference", attributes={PREF_MAX_WORKSPACE_BYTES: c_size_t(WORKSPACE_BYTES)}
        )
        handle, _ = _handle_and_workspace()
        found = c_int32()
        _call(
            "MatmulAlgoGetHeuristic",
            *(handle, self.product, *self.layouts, preference),
            *(1, self.choice, byref(found)),
        )

    def __call__(self, weight: torch.Tensor) -> None:
        handle, workspace = _handle_and_workspace()
        weight_layout, a_layout, out_layout, _ = self.layouts
        _call(
            "Matmul",
            *(handle, self.product),
            *(byref(c_float(1)), _address(weight), weight_layout, _address(self.a), a_layout),
            *(byref(c_float(0)), _address(self.out), out_layout, _address(self.out), out_layout),
            *(self.choice, _address(workspace), c_size_t(WORKSPACE_BYTES)),
            c_void_p(torch.cuda.current_stream().cuda_stream),
        )
