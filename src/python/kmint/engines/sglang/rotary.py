"""SGLang's rotary embeddings, by the kernel and the table that `patch_model` gives a trainer."""

from typing import Any

from torch import Tensor

from ..._bridge import call
from ..rotary import scaling_of, table_for
from ..startup import Survey, is_a
from .engine import SGLANG


def _cache_keywords(cache: Any, heads: tuple[int, ...]) -> dict[str, Tensor]:
    """Those with which the launch also writes the KV cache, as SGLang's own does in some models."""
    tensors = {"value": cache.value, "key_cache": cache.k_buffer, "value_cache": cache.v_buffer}
    return {name: rows.view(len(rows), *heads) for name, rows in tensors.items()} | {"slots": cache.cache_loc}


@SGLANG.hook("rotary", "srt.layers.rotary_embedding.base:RotaryEmbedding.forward_cuda")
def _rotate(
    self: Any,
    positions: Tensor,
    query: Tensor,
    key: Tensor,
    offsets: Tensor | None = None,
    fused_set_kv_buffer_arg: Any = None,
) -> Any:
    """It works in place. As in SGLang's kernel, `offsets` has no effect."""
    if "kmint_table" not in vars(self) or query.numel() == 0:
        return NotImplemented
    tokens, cache = positions.numel(), fused_set_kv_buffer_arg
    queries, keys = query.view(tokens, -1, self.head_size), key.view(tokens, -1, self.head_size)
    turn = {"positions": positions.view(-1), "table": self.kmint_table, "interleaved": not self.is_neox_style}
    store = {} if cache is None else _cache_keywords(cache, keys.shape[1:])
    call("rotary", query=queries, key=keys, query_out=queries, key_out=keys, **turn, **store)
    return query, key


@SGLANG.hook(
    "rotary", "srt.models.llama:LlamaAttention.forward", if_imported=True, tested_source="c658fc276a75"
)
def _llama(self: Any, positions: Tensor, hidden_states: Tensor, forward_batch: Any) -> Any:
    """Saves the launch that writes the KV cache, by the path that SGLang gives Qwen3-MoE.

    That path knows only the default layout of the cache, and no scales.
    """
    from sglang.srt.model_executor.forward_context import get_token_to_kv_pool

    if type(self).__name__ != "LlamaAttention" or "kmint_table" not in vars(self.rotary_emb):
        return NotImplemented
    if "kmint_attention" not in vars(self.attn) or self.attn.k_scale is not None:
        return NotImplemented
    pool = get_token_to_kv_pool()
    if type(pool).__name__ != "MHATokenToKVPool" or pool.kv_cache_layout != "nhd":
        return NotImplemented
    self.attn.set_rope(self.rotary_emb)
    q, k, v = self.qkv_proj(hidden_states)[0].split([self.q_size, self.kv_size, self.kv_size], -1)
    return self.o_proj(self.attn(q, k, v, forward_batch, positions=positions))[0]


@SGLANG.hook(
    "rotary",
    "srt.models.gemma3_causal:Gemma3Attention.forward_native",
    if_imported=True,
    tested_source="e87b92c7a3c7",
)
def _gemma3(
    self: Any,
    positions: Tensor,
    hidden_states: Tensor,
    position_embeddings: Any,
    forward_batch: Any,
    **kwargs: Any,
) -> Any:
    """This method uses 16-bit cosines and sines. Its twin for CPUs differs only in calling `_rotate`."""
    if "kmint_table" not in vars(self.rotary_emb):
        return NotImplemented
    return self.forward_cpu(positions, hidden_states, position_embeddings, forward_batch, **kwargs)


def _replace_table(module: Any, scaling: dict[str, Any]) -> None:
    """Layers and drafts share a module, so it may have kmint's table already."""
    if vars(module).get("kmint_table") is not module.cos_sin_cache:
        module.cos_sin_cache = module.kmint_table = table_for(module, scaling)


def _adopt_gemma3(model: Any) -> None:
    """Its layers' own modules, which a GPU does not otherwise use, lack the scaling of the model's."""
    scaling = model.rotary_emb.config.rope_parameters
    layers = [module for module in model.modules() if is_a(module, "Gemma3Attention")]
    windowed = {layer.rotary_emb for layer in layers if layer.is_sliding}
    whole = {layer.rotary_emb for layer in layers if not layer.is_sliding}
    fits = model.rotary_emb.rope_type == "default" or (
        model.rotary_emb.rope_type == "linear" and not windowed & whole
    )
    for module in windowed | whole:
        if fits and not _gemma3.source_differs:
            _replace_table(module, scaling if module in whole else {})
        else:
            module.kmint_is_unused = True


def adopt(survey: Survey, module: Any) -> None:
    if type(module).__name__ == "Gemma3TextModel" and not survey.choice.why_left("rotary"):
        _adopt_gemma3(module)
    if not is_a(module, "RotaryEmbedding"):
        return
    scaling = None if "kmint_is_unused" in vars(module) else scaling_of(module)
    if scaling is None:
        survey.leave("rotary", survey.choice.why_left("rotary") or "another table")
    elif survey.take("rotary", {"op": "rotary", "dtype": survey.dtype}):
        _replace_table(module, scaling)
