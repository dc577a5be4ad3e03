from collections.abc import Callable
from typing import Any, Final

from torch import Tensor

from ._stats import Stats

VERSION: Final[str]
NUMERICS_VERSION: Final[int]
DTYPES: Final[dict[str, int]]

# Each op takes its operands and scalars as keywords, and two more: `fold` merges leading dimensions as far as
# they go, and `transpose` exchanges the last two, each of the operands that allow it.
OPS: Final[dict[str, Callable[..., None]]]
# For an op of several launches, the workspace that a call with these keywords needs.
WORKSPACE_BYTES: Final[dict[str, Callable[..., int]]]
# The kind of each keyword of each op: input, output, workspace, bool, int or float.
KEYWORDS: Final[dict[str, dict[str, str]]]

def attach(
    tensor_type: type,
    dlpack_exchange: object,
    describe: Callable[[str, str, object], tuple[int, int, int, tuple[int, ...], tuple[int, ...]]],
    set_device: Callable[[int], int],
    restore_device: Callable[[int], object],
    stream: Callable[[int], int],
    allocate: Callable[[int, int], Tensor],
    /,
) -> None: ...
def prepare_calls(tensor_type: type, parameter_type: type, empty: Callable[[Any], Tensor], /) -> None: ...

# Allocates the outputs that `keywords` only describes, calls the function and returns the outputs. If a
# tensor needs PyTorch's dispatcher, it does nothing and returns None.
def call_eagerly(
    function: Callable[..., None], outputs: tuple[str, ...], keywords: dict[str, Any], /
) -> list[Tensor] | None: ...
def preload(manifest: bytes, is_text: bool, /) -> None: ...
def stats() -> Stats: ...
def packed_row_bytes(format: int, group: int, k: int, /) -> int: ...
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
