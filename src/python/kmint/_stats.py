"""The type of `stats()`."""

from typing import TypedDict


class Stats(TypedDict):
    """Counts since the process began. Repeated calls of a loaded kernel count nowhere."""

    loaded: int
    pack_hits: int
    cache_hits: int
    remote_hits: int
    misses_absent: int
    misses_compiler: int
    misses_damaged: int
    misses_unavailable: int
    compiled: int
    store_failures: int
    compile_seconds: float
    fallbacks: int
