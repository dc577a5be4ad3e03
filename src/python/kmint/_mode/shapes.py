"""Decides which shapes get kernels of their own: the first few, which are a model's layers.

An operator cannot see whether a size follows the data, and the bound keeps one that does from compiling for
ever. Open-shape kernels give the same bits.
"""

from collections.abc import Hashable


class ShapeBudget:
    def __init__(self, most: int) -> None:
        self._most = most
        self.compiled: set[Hashable] = set()

    def is_open(self, shape: Hashable) -> bool:
        """Whether `shape` takes an open-shape kernel."""
        if shape not in self.compiled:
            if len(self.compiled) >= self._most:
                return True
            self.compiled.add(shape)
        return False
