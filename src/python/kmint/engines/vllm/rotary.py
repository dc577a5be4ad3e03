"""vLLM's rotary embeddings, by the kernel and the table that `patch_model` gives a trainer.

vLLM has no model of its own for Llama and Qwen2, among others. It runs those of `transformers`, whose rotary
embedding it does not replace.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ..._rotary import rotary
from ..._rotary_table import rotary_table
from ...models.layers import rotary_settings
from ..hooks import Hook
from ..rotary import scaling_of, table_for
from ..startup import Survey, is_a
from .engine import LAYERS, VLLM, use_cuda_method

# In these models of `transformers`, only `apply_rotary_pos_emb` reads the cosines and sines.
_TRANSFORMERS_MODELS = {
    f"transformers.models.{family}.modeling_{family}"
    for family in ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
}


@VLLM.hook("rotary", f"{LAYERS}.rotary_embedding.base:RotaryEmbedding.forward_cuda")
def _rotate(self: Any, positions: Tensor, query: Tensor, key: Tensor | None = None) -> Any:
    """As vLLM's own, it works in place unless it is being compiled."""
    if not hasattr(self, "kmint_table") or query.numel() == 0:
        return NotImplemented
    shape = positions.numel(), -1, self.head_size
    queries, keys = query.view(shape), None if key is None else key.view(shape)
    out: Any = None if torch.compiler.is_compiling() else (queries, keys)
    queries, keys = rotary(
        queries, keys, positions.flatten(), self.kmint_table, interleaved=not self.is_neox_style, out=out
    )
    return queries.view(query.shape), None if key is None or keys is None else keys.view(key.shape)


def _positions_and_table(table: Tensor, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
    """What a `transformers` model passes to its layers in place of cosines and sines."""
    return position_ids, table


def _apply_rotary_pos_emb(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Any:
    """`q` and `k` are `[batch, heads, tokens, width]`. Real cosines come from a model that kmint left."""
    if cos.is_floating_point():
        return NotImplemented
    query, key = rotary(q.transpose(1, 2), k.transpose(1, 2), positions=cos, table=sin)
    return query.transpose(1, 2), key.transpose(1, 2)


@functools.cache
def _hook_transformers(module_name: str) -> None:
    Hook("rotary", module_name, "apply_rotary_pos_emb", _apply_rotary_pos_emb).install(module_name)


def _adopt_from_transformers(survey: Survey, module: Any, longest: int) -> None:
    settings = rotary_settings(module.config, None)
    length = max(longest, module.config.max_position_embeddings)
    try:
        table = rotary_table(**settings, length=length, device=module.inv_freq.device)
    except NotImplementedError:
        survey.leave("rotary", "another table")
        return
    survey.take("rotary", {"op": "rotary", "dtype": survey.dtype})
    _hook_transformers(type(module).__module__)
    module.forward = functools.partial(_positions_and_table, table)


def adopt(longest: int, survey: Survey, module: Any) -> None:
    """`longest` is the most tokens that a request may have."""
    if not is_a(module, "RotaryEmbeddingBase") and not type(module).__name__.endswith("RotaryEmbedding"):
        return
    if reason := survey.choice.why_left("rotary"):
        survey.leave("rotary", reason)
    elif type(module).__module__ in _TRANSFORMERS_MODELS:
        _adopt_from_transformers(survey, module, longest)
    elif not _rotate.serves(module) or (scaling := scaling_of(module)) is None:
        survey.leave("rotary", "another table")
    elif survey.take("rotary", {"op": "rotary", "dtype": survey.dtype}):
        # vLLM's 16-bit table stays, since some models hand it to fused kernels of their own. With
        # linear scaling it can be far longer than any request: a million rows for Gemma-3.
        module.kmint_table = table_for(module, scaling, max(longest, module.max_position_embeddings))
        use_cuda_method(module)
