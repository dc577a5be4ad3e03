"""vLLM's `FLASH_ATTN` backend, with kmint's kernel in place of FlashAttention.

The backend still writes the cache and builds the block tables. Each layer is kmint's or vLLM's from the
start, because a choice for each call would mix two kernels' bits.
"""

from typing import Any

from torch import Tensor

from ..._paged_attention import paged_attention
from ..layers import FP8, Heads
from ..startup import Survey, is_a
from .engine import VLLM


@VLLM.hook(
    "attention", "v1.attention.backends.flash_attn:FlashAttentionImpl.forward", tested_source="0a5e2169d02f"
)
def _attend(
    self: Any,
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kv_cache: Tensor,
    attn_metadata: Any,
    output: Tensor,
    output_scale: Tensor | None = None,
    output_block_scale: Tensor | None = None,
) -> Any:
    batch = attn_metadata  # None while vLLM measures its memory
    if "kmint_attention" not in vars(layer) or batch is None or batch.causal is not True:
        return NotImplemented
    if output_scale is not None or output_block_scale is not None:
        return NotImplemented
    is_fp8 = kv_cache.dtype.itemsize == 1
    keys, values = (kv_cache.view(FP8) if is_fp8 else kv_cache).transpose(1, 2).split(self.head_size, dim=-1)
    tokens, (earlier_keys, _) = batch.num_actual_tokens, self.sliding_window
    paged_attention(
        query[:tokens],
        keys,
        values,
        batch.block_table,
        batch.query_start_loc,
        batch.seq_lens,
        max_queries=batch.max_query_len,
        scale=self.scale,
        window=earlier_keys + 1 if earlier_keys >= 0 else None,
        softcap=self.logits_soft_cap,
        sinks=None if self.sinks is None else self.sinks.data,
        key_scale=layer._k_scale if is_fp8 else None,
        value_scale=layer._v_scale if is_fp8 else None,
        out=output[:tokens],
    )
    return output


def _why_left(layer: Any, config: Any) -> str | None:
    kernel = layer.impl
    if type(kernel).__name__ != "FlashAttentionImpl":
        return type(kernel).__name__
    if type(layer).__name__ != "Attention":
        return type(layer).__name__
    model = config.model_config
    sees_ahead = model.is_diffusion or config.attention_config.use_non_causal
    if kernel.attn_type != "decoder" or sees_ahead or (layer.use_mm_prefix and model.is_mm_prefix_lm):
        return "not causal"
    if kernel.alibi_slopes is not None:
        return "ALiBi"
    if kernel.dcp_world_size > 1:
        return "context parallelism"
    return "a scale for each head" if layer._k_scale.numel() > 1 else None


def adopt(config: Any, is_draft: bool, survey: Survey, module: Any) -> None:
    if not is_a(module, "AttentionLayerBase") or not hasattr(module, "impl"):
        return
    # Some drafts see ahead, which only their calls would show.
    reason = survey.choice.why_left("attention") or ("a draft" if is_draft else _why_left(module, config))
    if reason:
        survey.leave("attention", reason)
        return
    kernel, cache_dtype = module.impl, module.kv_cache_torch_dtype
    cache_dtype = FP8 if kernel.kv_cache_dtype in ("fp8", "fp8_e4m3") else cache_dtype
    heads = Heads(kernel.head_size, kernel.head_size, survey.dtype, cache_dtype, kernel.logits_soft_cap)
    if reason := heads.why_left(survey.choice):
        survey.leave("attention", reason)
    elif survey.take("attention", heads.entry(), through=_attend):
        module.kmint_attention = True
        module.query_quant = None  # the query stays in 16 bits with an FP8 cache
