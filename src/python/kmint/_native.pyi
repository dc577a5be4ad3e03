from collections.abc import Callable
from typing import Final

from torch import Tensor

from ._library import Stats

VERSION: Final[str]
NUMERICS_VERSION: Final[int]
DTYPES: Final[dict[str, int]]

OPEN_SHAPE: Final[int]
FOLD_ROWS: Final[int]
TRANSPOSE_B: Final[int]
LOG_PROBABILITIES: Final[int]

def attach(
    tensor_type: type,
    dlpack_exchange: object,
    describe: Callable[[str, str, object], tuple[int, int, int, tuple[int, ...], tuple[int, ...]]],
    set_device: Callable[[int], int],
    restore_device: Callable[[int], object],
    stream: Callable[[int], int],
    /,
) -> None: ...
def preload(manifest: bytes, is_text: bool, /) -> None: ...
def stats() -> Stats: ...
def kernel_load(
    name: str, source: str, constants: tuple[tuple[str, int], ...], headers: tuple[tuple[str, str], ...], /
) -> tuple[object, list[int] | None]: ...
def kernel_launch(
    kernel: object,
    grid: tuple[int, ...],
    block: tuple[int, ...],
    shared_bytes: int,
    arguments: tuple[bytes, ...],
    stream: int,
    /,
) -> None: ...
def gemm(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    a_scale: Tensor | None,
    b_scale: Tensor | None,
    out: Tensor,
    flags: int,
    /,
) -> None: ...
def quantize_fp8(x: Tensor, out: Tensor, scales: Tensor, flags: int, /) -> None: ...
def argmax(x: Tensor, temperature: None, values: None, indices: Tensor, flags: int, /) -> None: ...
def topk(x: Tensor, temperature: None, values: Tensor, indices: Tensor, flags: int, /) -> None: ...
def softmax_topk(
    x: Tensor, temperature: Tensor | None, values: Tensor, indices: Tensor, flags: int, /
) -> None: ...
def log_softmax(x: Tensor, out: Tensor, flags: int, /) -> None: ...
def row_mean(x: Tensor, out: Tensor, flags: int, /) -> None: ...
