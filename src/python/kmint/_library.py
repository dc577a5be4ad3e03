"""The functions that need no PyTorch."""

import json
import os
from collections.abc import Mapping

from . import _native
from ._stats import Stats


def stats() -> Stats:
    """How many kernels this process has loaded, and where they came from."""
    return _native.stats()


def numerics_version() -> int:
    """A number that changes whenever any bit of any op's result does."""
    return _native.NUMERICS_VERSION


def preload(manifest: str | os.PathLike[str] | Mapping[str, object]) -> None:
    """Loads every kernel of a manifest onto the current device, compiling those that are not cached.

    `manifest` is a path, or what the file would hold as a dict. Loading a kernel waits for all running ones,
    so a server should call this before it serves.
    """
    if isinstance(manifest, Mapping):
        _native.preload(json.dumps(dict(manifest)).encode(), True)
    else:
        _native.preload(os.fsencode(manifest), False)
