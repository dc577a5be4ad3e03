"""SGLang's `fa3` attention backend, with kmint's kernel in place of FlashAttention-3.

The backend still writes the cache and builds the page tables, for graphs, prefixes and speculation alike.
Each layer is kmint's or SGLang's from the start, because a choice for each call would mix two kernels' bits.
Only in the normal mode, whose phases differ anyway, does `all` leave prefills to FlashAttention-3.
"""

from typing import Any

import torch
from torch import Tensor

from ..._paged_attention import paged_attention
from ..layers import MLA_WIDTHS, Heads
from ..startup import Survey, is_a
from ..views import joined_view
from .engine import SGLANG

_BACKEND = "srt.layers.attention.flashattention_backend:FlashAttentionBackend"

# The keywords of FlashAttention-3 that `_attend` honours, and those that only tune that kernel.
_KEYWORDS = {"q", "qv", "k_cache", "v_cache", "page_table", "cache_seqlens", "cu_seqlens_q", "max_seqlen_q"}
_KEYWORDS |= {"softmax_scale", "causal", "window_size", "softcap", "sinks", "k_descale", "v_descale", "out"}
_KEYWORDS |= {"return_softmax_lse", "cu_seqlens_k_new", "num_splits", "pack_gqa", "scheduler_metadata"}

_took_a_layer = False


class _UncopiedQuery(Tensor):
    """A query within the fused projection, which SGLang would copy, though both kernels take its strides."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        return self.as_subclass(Tensor)


@SGLANG.hook("attention", f"{_BACKEND}.prepare_paged_mha_query")
def _prepare(
    self: Any,
    q: Tensor,
    q_rope: Tensor | None,
    k_rope: Tensor | None,
    layer: Any,
    *,
    logical_batch_size: int,
    kv_head_num: int,
    is_prefill: bool,
    ver: int,
) -> Any:
    """Tells `_attend`, which SGLang calls next, whose layer this is. The query stays in 16 bits."""
    self.kmint_attends = ver == 3 and "kmint_attention" in vars(layer)
    if not self.kmint_attends:
        return NotImplemented
    if q.dim() == 2 and q.stride(1) == 1 and not torch.compiler.is_compiling():
        q = q.as_subclass(_UncopiedQuery)
    if is_prefill and layer.kmint_attention == "decode":
        self.kmint_attends = False
        sizes = {"logical_batch_size": logical_batch_size, "kv_head_num": kv_head_num}
        return _prepare.original(self, q, q_rope, k_rope, layer, **sizes, is_prefill=True, ver=ver)
    if layer.k_scale is None or self.use_mla or self.kv_cache_dtype.itemsize > 1:
        return q, q_rope, k_rope, None, None
    shape = logical_batch_size, kv_head_num
    return q, q_rope, k_rope, layer.k_scale.data.expand(shape), layer.v_scale.data.expand(shape)


@SGLANG.hook("attention", f"{_BACKEND}.flash_attn_with_kvcache")
def _attend(self: Any, *args: Any, ver: int, **kwargs: Any) -> Any:
    if not vars(self).get("kmint_attends"):
        return NotImplemented
    query, keys, values, tail = kwargs["q"], kwargs["k_cache"], kwargs["v_cache"], None
    if kwargs.get("return_softmax_lse") or not kwargs["causal"] or not kwargs.keys() <= _KEYWORDS:
        # The model asks for more than `adopt` could see. FlashAttention-3 needs q in the cache's dtype.
        return _attend.original(self, *args, ver=ver, **kwargs | {"q": query.to(keys.dtype)})
    if "qv" in kwargs:  # MLA: `q` and `k_cache` hold only the rotary columns
        query, tail, keys = kwargs["qv"], query, joined_view(values, keys)
    earlier_keys, _ = kwargs.get("window_size", (-1, -1))
    sinks, key_scale, value_scale = (kwargs.get(name) for name in ("sinks", "k_descale", "v_descale"))
    return paged_attention(
        query,
        keys,
        values,
        kwargs["page_table"],
        kwargs["cu_seqlens_q"],
        kwargs["cache_seqlens"],
        max_queries=kwargs["max_seqlen_q"],
        scale=kwargs["softmax_scale"],
        window=earlier_keys + 1 if earlier_keys >= 0 else None,
        softcap=kwargs["softcap"],
        sinks=None if sinks is None else sinks.data,
        query_tail=tail,
        key_scale=None if key_scale is None else key_scale[0, 0],
        value_scale=None if value_scale is None else value_scale[0, 0],
        out=kwargs.get("out"),
    )


@SGLANG.hook("attention", f"{_BACKEND}._compute_scheduler_metadata")
def _schedule(
    self: Any, batch_size: int, max_seq_len_k: int, cache_seqlens: Tensor, cu_seqlens_q: Tensor
) -> Any:
    """Saves a launch in each step. kmint needs no schedule, and FlashAttention-3 can make its own."""
    return None if _took_a_layer else NotImplemented


def _why_backend_left(runner: Any) -> str | None:
    from sglang.srt.runtime_context import attention_backends, get_parallel, get_schedule, get_spec

    own = runner.is_draft_worker and runner.draft_attention_backend
    if others := ({own} if own else set(attention_backends())) - {"fa3"}:
        return f"the backend {others.pop()}"
    if (get_spec().speculative_eagle_topk or 0) > 1:
        return "draft trees"
    if get_parallel().attn_cp_size > 1 or get_parallel().dcp_enabled:
        return "context parallelism"
    if runner.model_config.is_local_attention_model:
        return "chunked local attention"
    if runner.kv_cache_dtype_str == "mxfp8":
        return "an MXFP8 cache"
    return "no cache" if get_schedule().prefill_only_disable_kv_cache else None


def _why_layer_left(layer: Any) -> str | None:
    if layer.is_cross_attention or layer.attn_type.name != "DECODER":
        return "not causal"
    if layer.out_dtype is not None or layer.window_anchor_at_start or layer.strided_lse:
        return "options of FlashAttention-4"
    return None


def adopt(runner: Any, survey: Survey, module: Any) -> None:
    global _took_a_layer
    if not is_a(module, "RadixAttention"):
        return
    widths, is_mla = (module.head_dim, module.v_head_dim), runner.model_config.attention_arch.name == "MLA"
    if is_mla and module.tp_k_head_num == module.tp_q_head_num and widths != MLA_WIDTHS:
        # An MLA layer has this second form for prefills, which the deterministic mode never calls.
        if not survey.choice.is_deterministic:
            survey.leave("attention", "MLA's unabsorbed prefill")
        return
    # SGLang widens MLA's FP8 cache before the call.
    heads = Heads(*widths, survey.dtype, survey.dtype if is_mla else runner.kv_cache_dtype, module.logit_cap)
    reason = survey.choice.why_left("attention") or _why_backend_left(runner)
    if reason := reason or _why_layer_left(module) or heads.why_left(survey.choice, is_mla):
        survey.leave("attention", reason)
    elif survey.take("attention", heads.entry()):
        _took_a_layer = True
        if survey.choice.is_deterministic or "attention" in survey.choice.named:
            module.kmint_attention = "all"
        else:
            module.kmint_attention = "decode"
            survey.choice.notes.add("prefills keep FlashAttention-3, which is faster for long ones")
