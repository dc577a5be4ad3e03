"""The table that this folder's hooks join."""

from typing import Any

from ..hooks import Engine

VLLM = Engine("vLLM", "vllm", pinned_version="0.36.0")
LAYERS = "model_executor.layers"


def use_cuda_method(custom_op: Any) -> None:
    """Makes a `CustomOp` call its hooked `forward_cuda`. Under `torch.compile`, vLLM would by default trace
    `forward_native`, and Inductor would round it in its own way."""
    custom_op._forward_method = custom_op.forward_cuda
