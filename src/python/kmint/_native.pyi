from collections.abc import Callable
from typing import Any, Final

from torch import Tensor, dtype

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
def prepare_replays(
    tensor_type: type,
    parameter_type: type,
    dtype_type: type,
    empty_strided: Callable[..., Tensor],
    observers: tuple[Callable[[], object], ...],
    /,
) -> None: ...

# None for a call that has an argument of another kind, or that one of the observers must see.
def call_key(*args: object, **keywords: object) -> bytes | None: ...

# A launch is an op, its keywords and each operand's source: a number that counts through the call's tensors
# and then the allocations, and an offset in bytes. The first `results` allocations are returned as a tuple,
# or with 0 the first one by itself. It returns None if there are too many allocations.
def recording(
    allocations: tuple[tuple[tuple[int, ...], tuple[int, ...], dtype], ...],
    launches: list[tuple[str, dict[str, Any], dict[str, tuple[int, int]]]],
    results: int,
    /,
) -> object: ...
def replaying(recordings: dict[bytes, object], fallback: Callable[..., Any], /) -> Callable[..., Any]: ...
def preload(manifest: bytes, is_text: bool, /) -> None: ...
def has_compiled_ahead() -> bool: ...

# As km_expect_layers in src/runtime/runtime.h. A layer is `(k, n)`.
def expect_layers(
    dtype: int, rows: int, current: tuple[int, int], others: tuple[tuple[int, int], ...], /
) -> None: ...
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
