"""SGLang's all-reduce, as an all-gather and a sum in rank order, which a trainer can repeat on one GPU."""

from typing import Any

from torch import Tensor

from ..._rank_order import sum_in_rank_order
from ..layers import HALF
from ..startup import Survey
from .engine import SGLANG


@SGLANG.hook("all_reduce", "srt.distributed.parallel_state:GroupCoordinator.all_reduce")
def _all_reduce(self: Any, input_: Tensor) -> Any:
    """Like most of SGLang's own forms, it leaves the sum in its argument too."""
    if self.world_size == 1 or input_.dtype not in HALF or input_.numel() == 0:
        return NotImplemented
    parts = input_.new_empty(self.world_size, *input_.shape)
    self.all_gather_into_tensor(parts.view(-1), input_.contiguous().view(-1))
    return input_.copy_(sum_in_rank_order(parts.unbind()))


def adopt(survey: Survey) -> None:
    from sglang.srt.runtime_context import get_parallel

    if get_parallel().tp_size > 1 and "all_reduce" in survey.choice.named:
        survey.take("all_reduce")
