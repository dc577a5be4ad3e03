"""How the plug-ins' `all_reduce` adds the ranks' results, and so how `patch_model` does."""

from collections.abc import Iterable

import torch
from torch import Tensor


def sum_in_rank_order(parts: Iterable[Tensor]) -> Tensor:
    """The parts are added one by one in FP32, and the sum is rounded once to their dtype."""
    remaining = iter(parts)
    first = next(remaining)
    total = first.to(torch.float32, copy=True)
    for part in remaining:
        total += part
    return total.to(first.dtype)
