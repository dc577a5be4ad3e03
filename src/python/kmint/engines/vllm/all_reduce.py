"""vLLM's all-reduce, as an all-gather and a sum in rank order, which a trainer can repeat on one GPU."""

from typing import Any

from torch import Tensor

from ..._rank_order import sum_in_rank_order
from ..layers import HALF
from ..startup import Survey
from .engine import VLLM


@VLLM.hook("all_reduce", "distributed.device_communicators.cuda_communicator:CudaCommunicator.all_reduce")
def _all_reduce(self: Any, input_: Tensor) -> Any:
    """This runs inside vLLM's own operator, so `torch.compile` does not change it."""
    if input_.dtype not in HALF or input_.numel() == 0:
        return NotImplemented
    return sum_in_rank_order(self.all_gather(input_.contiguous().unsqueeze(0), 0).unbind())


def adopt(survey: Survey, config: Any) -> None:
    if config.tensor_parallel_size > 1 and "all_reduce" in survey.choice.named:
        survey.take("all_reduce")
