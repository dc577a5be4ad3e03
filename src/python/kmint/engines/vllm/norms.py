"""vLLM's RMSNorms: the plain one, and Gemma's. Gemma-3 also has a normaliser, which scales its embeddings."""

import functools
from typing import Any

from torch import Tensor

from ..._norm import rms_norm
from ..layers import HALF
from ..startup import Survey, is_a
from .engine import LAYERS, VLLM, use_cuda_method


def _fits(x: Tensor, residual: Tensor | None) -> bool:
    return x.dtype in HALF and (residual is None or residual.dtype == x.dtype)


@VLLM.hook("rms_norm", f"{LAYERS}.layernorm:RMSNorm.forward_cuda")
def _norm(self: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    if self.variance_size_override is not None or not _fits(x, residual):
        return NotImplemented
    is_weighted = self.pass_weight if residual is None else self.pass_weight_add
    return rms_norm(x, self.weight.data if is_weighted else None, self.variance_epsilon, residual=residual)


@VLLM.hook("rms_norm", f"{LAYERS}.layernorm:GemmaRMSNorm.forward_cuda")
def _gemma(self: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    if not _fits(x, residual):
        return NotImplemented
    return rms_norm(x, self.weight.data, self.variance_epsilon, residual=residual, weight_offset=1.0)


def _scaled_embeddings(model: Any, input_ids: Tensor) -> Any:
    """vLLM first rounds the scale to 16 bits. SGLang and `patch_model` do not."""
    return model.embed_tokens(input_ids) * model.config.hidden_size**0.5


def adopt(survey: Survey, module: Any) -> None:
    is_gemma_3 = type(module).__name__ == "Gemma3Model" and hasattr(module, "normalizer")
    if is_gemma_3 and not survey.choice.why_left("rms_norm"):
        module.embed_input_ids = functools.partial(_scaled_embeddings, module)
    if not is_a(module, "CustomOp") or not type(module).__name__.endswith("RMSNorm"):
        return
    if not _gemma.serves(module) and not (_norm.serves(module) and module.variance_size_override is None):
        survey.leave("rms_norm", survey.choice.why_left("rms_norm") or "another formula")
        return
    # In a model of `transformers`, a norm without a weight does not know its width.
    shape = {"columns": len(module.weight)} if len(module.weight) else {"open_shape": True}
    entry = {"op": "rms_norm", **shape, "dtype": survey.dtype}
    if survey.take("rms_norm", entry | {"weight_dtype": module.weight.dtype}):
        use_cuda_method(module)
