"""Both plug-ins' attention, called with the keywords, shapes and strides that the engines use."""

from types import SimpleNamespace as Object

import pytest
import torch
from checks import randn, same_bits
from sglang_parts import E4M3, instance

from kmint.engines.choice import Choice
from kmint.engines.layers import Heads
from kmint.engines.sglang import SGLANG
from kmint.engines.sglang import attention as sglang
from kmint.engines.startup import Survey
from kmint.engines.vllm import VLLM
from kmint.engines.vllm import attention as vllm

QUERIES, LENGTHS, SCALE = (5, 1), (40, 23), 0.11


def int32(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def page_table(device, page_size):
    """Two requests, whose pages are shuffled among 96 slots."""
    return torch.randperm(96 // page_size, device=device).int().view(2, -1)


def assert_attention(result, query, keys, values, table, earlier_keys=None, sinks=None):
    """`keys` and `values` are `[pages, page size, KV heads, width]`, and already scaled."""
    for request, own in enumerate(query.double().split(QUERIES)):
        length, first = LENGTHS[request], sum(QUERIES[:request])
        k, v = (x.double()[table[request]].flatten(0, 1)[:length] for x in (keys, values))
        k, v = (x.repeat_interleave(own.shape[1] // x.shape[1], 1) for x in (k, v))
        positions = torch.arange(length, device=query.device)
        behind = positions[-len(own) :, None] - positions
        hidden = (behind < 0) | (behind > (earlier_keys or length))
        scores = (SCALE * torch.einsum("qhd,khd->hqk", own, k)).masked_fill(hidden, -torch.inf)
        total = scores.exp().sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
        exact = torch.einsum("hqk,khd->qhd", scores.exp() / total, v)
        torch.testing.assert_close(result[first : first + len(own)].double(), exact, rtol=0.02, atol=0.02)


def call_sglang(device, layer, **keywords):
    backend = Object(use_mla="qv" in keywords, kv_cache_dtype=keywords["k_cache"].dtype)
    options = {"logical_batch_size": 2, "kv_head_num": 2, "is_prefill": True, "ver": 3}
    prepared = sglang._prepare.replacement(backend, keywords["q"], None, None, layer, **options)
    if prepared is not NotImplemented:
        keywords |= {"q": prepared[0], "k_descale": prepared[3], "v_descale": prepared[4]}
    batch = {
        "cu_seqlens_q": int32(device, 0, 5, 6),
        "cache_seqlens": int32(device, *LENGTHS),
        "max_seqlen_q": 5,
    }
    usual = {"softmax_scale": SCALE, "causal": True, "softcap": 0.0, "num_splits": 1}
    return sglang._attend.replacement(backend, ver=3, **batch | usual | keywords)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("earlier_keys", [None, 3])
def test_sglangs_layer_with_a_window_sinks_and_an_fp8_cache(device, earlier_keys, fp8):
    query, sinks, table = randn(device, 6, 8, 64), randn(device, 8), page_table(device, 1)
    keys, values = randn(device, 2, 96, 1, 2, 64, dtype=E4M3 if fp8 else torch.bfloat16)
    # A checkpoint's scales apply only to an FP8 cache.
    layer = Object(
        kmint_attention="all", k_scale=torch.tensor(0.5).to(device), v_scale=torch.tensor(2.0).to(device)
    )
    cache = {"k_cache": keys, "v_cache": values, "page_table": table}
    window, out = (earlier_keys, 0) if earlier_keys else (-1, -1), torch.empty_like(query)
    assert call_sglang(device, layer, q=query, **cache, window_size=window, sinks=sinks, out=out) is out
    scaled = (keys.double() / 2, values.double() * 2) if fp8 else (keys, values)
    assert_attention(out, query, *scaled, table, earlier_keys, sinks.double())


def test_sglang_does_not_copy_the_query_out_of_its_projection():
    query = torch.randn(6, 12 * 64)[:, : 8 * 64]
    backend, layer = Object(), Object(kmint_attention="all", k_scale=None)
    options = {"logical_batch_size": 2, "kv_head_num": 2, "is_prefill": True, "ver": 3}
    prepared, *_ = sglang._prepare.replacement(backend, query, None, None, layer, **options)
    heads = prepared.contiguous().view(-1, 8, 64)
    assert (type(heads), heads.data_ptr(), heads.stride()) == (torch.Tensor, query.data_ptr(), (768, 64, 1))
    assert type(prepared.view(-1, 8, 64)) is torch.Tensor


def test_in_the_normal_mode_sglangs_prefills_keep_flash_attention_without_the_copy(monkeypatch):
    monkeypatch.setattr(sglang._prepare, "original", lambda backend, query, *_, **__: (query,))
    query = torch.randn(6, 12 * 64)[:, : 8 * 64]
    backend, layer = Object(), Object(kmint_attention="decode", k_scale=None)
    for is_prefill in False, True:
        options = {"logical_batch_size": 2, "kv_head_num": 2, "is_prefill": is_prefill, "ver": 3}
        prepared, *_ = sglang._prepare.replacement(backend, query, None, None, layer, **options)
        assert (backend.kmint_attends, prepared.contiguous().data_ptr()) == (not is_prefill, query.data_ptr())


def test_sglangs_mla(device):
    query, latent, table = randn(device, 6, 4, 576) / 4, randn(device, 96, 1, 1, 576), page_table(device, 1)
    parts = {"q": query[..., 512:], "qv": query[..., :512].contiguous()}
    cache = {"k_cache": latent[..., 512:], "v_cache": latent[..., :512], "page_table": table}
    result = call_sglang(device, Object(kmint_attention="all", k_scale=None), **parts, **cache)
    assert_attention(result, query, latent, latent[..., :512], table)


@pytest.mark.parametrize("more", [{"return_softmax_lse": True}, {"causal": False}, {"a_later_keyword": 1}])
def test_what_kmint_cannot_honour_goes_to_flash_attention(device, more, monkeypatch):
    monkeypatch.setattr(sglang._attend, "original", lambda backend, **keywords: keywords["q"].dtype)
    cache = randn(device, 96, 1, 2, 64, dtype=E4M3)
    keywords = {"q": randn(device, 6, 8, 64), "k_cache": cache, "v_cache": cache}
    assert call_sglang(device, Object(kmint_attention="all", k_scale=None), **keywords, **more) == E4M3
    assert call_sglang(device, Object(), **keywords) is NotImplemented


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({}, None),
        ({"backends": ("fa3", "triton")}, "the backend triton"),
        ({"speculative_eagle_topk": 4}, "draft trees"),
        ({"dcp_enabled": True}, "context parallelism"),
        ({"is_cross_attention": True}, "not causal"),
        ({"head_dim": 512}, "heads of 512"),
    ],
)
def test_sglangs_layers_are_decided_at_the_start(change, reason, module, monkeypatch):
    off = (
        "speculative_eagle_topk dcp_enabled prefill_only_disable_kv_cache is_local_attention_model out_dtype"
    )
    off += " is_cross_attention window_anchor_at_start strided_lse is_draft_worker logit_cap"
    fields = dict.fromkeys(off.split()) | {"attn_cp_size": 1, "backends": ("fa3", "fa3")}
    fields |= {"attention_arch": Object(name="MHA"), "attn_type": Object(name="DECODER")}
    fields |= {"kv_cache_dtype": E4M3, "kv_cache_dtype_str": "fp8_e4m3", "head_dim": 128, "v_head_dim": 128}
    settings = Object(**fields | change)
    getters = dict.fromkeys(("get_parallel", "get_schedule", "get_spec"), lambda: settings)
    module("runtime_context", attention_backends=lambda: settings.backends, **getters)
    monkeypatch.setattr(sglang, "_took_a_layer", False)

    layer, survey = (
        instance("RadixAttention", **vars(settings)),
        Survey(SGLANG, Choice("attention"), torch.bfloat16),
    )
    sglang.adopt(Object(**vars(settings), model_config=settings), survey, layer)
    assert list(survey.left) == ([f"attention ({reason})"] if reason else [])
    assert getattr(layer, "kmint_attention", None) == (None if reason else "all")
    assert sglang._schedule.replacement(None, 1, 1, None, None) is (NotImplemented if reason else None)


@pytest.mark.parametrize(
    ("setting", "is_deterministic"), [("all", False), ("all", True), ("all,attention", False)]
)
def test_in_the_normal_mode_all_leaves_heads_that_would_be_slower(setting, is_deterministic):
    choice = Choice(setting)
    choice.is_deterministic = is_deterministic
    assert Heads(128, 128, torch.bfloat16, torch.bfloat16, None).why_left(choice) is None
    is_taken = Heads(128, 128, torch.bfloat16, E4M3, None).why_left(choice) is None
    assert is_taken == (is_deterministic or setting != "all")


@pytest.mark.parametrize("fp8", [False, True])
def test_vllms_layer_in_a_padded_batch(device, fp8):
    kernel = type("FlashAttentionImpl", (Object,), {})(
        head_size=64, scale=SCALE, sliding_window=(7, 0), logits_soft_cap=0, attn_type="decoder"
    )
    vars(kernel).update(
        sinks=None, alibi_slopes=None, dcp_world_size=1, kv_cache_dtype="fp8" if fp8 else "auto"
    )
    scales = {"_k_scale": torch.tensor(0.5).to(device), "_v_scale": torch.tensor(2.0).to(device)}
    stored = torch.uint8 if fp8 else torch.bfloat16
    layer = instance("Attention", "AttentionLayerBase", impl=kernel, kv_cache_torch_dtype=stored, **scales)
    layer.use_mm_prefix, layer.query_quant = False, print
    config = Object(model_config=Object(is_diffusion=False), attention_config=Object(use_non_causal=False))

    query, table = randn(device, 8, 8, 64), page_table(device, 16)
    cache = randn(device, 6, 2, 16, 128, dtype=E4M3 if fp8 else torch.bfloat16)
    batch = Object(causal=True, num_actual_tokens=6, max_query_len=5, block_table=table)
    batch.query_start_loc, batch.seq_lens = int32(device, 0, 5, 6), int32(device, *LENGTHS)
    output = torch.zeros_like(query)

    def forward(batch):
        return vllm._attend.replacement(kernel, layer, query, None, None, cache.view(stored), batch, output)

    survey = Survey(VLLM, Choice("attention"), torch.bfloat16)
    vllm.adopt(config, True, survey, layer)
    assert (forward(batch), survey.left) == (NotImplemented, {"attention (a draft)": 1})
    vllm.adopt(config, False, survey, layer)
    assert (forward(None), layer.query_quant) == (NotImplemented, None)
    assert forward(batch) is output
    keys, values = cache.double().transpose(1, 2).chunk(2, -1)
    assert_attention(output, query[:6], *((keys / 2, values * 2) if fp8 else (keys, values)), table, 7)
    assert same_bits(output[6:], torch.zeros_like(output[6:]))
