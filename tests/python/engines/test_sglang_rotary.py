"""The SGLang plug-in's rotary embeddings, whose tables must be those that a config gives a trainer."""

import math
from types import SimpleNamespace as Object

import pytest
import torch
from checks import randn, same_bits
from sglang_parts import instance

import kmint
from kmint.engines.sglang import rotary

WIDTH, LENGTH, BASE = 64, 50, 10000
ORIGINAL = {"factor": 8.0, "original_max_position_embeddings": 32}


def embedding(device, *kinds, **attributes):
    sizes = {
        "head_size": WIDTH,
        "rotary_dim": WIDTH,
        "base": BASE,
        "position_start": 0,
        "is_neox_style": True,
    }
    table = torch.zeros(LENGTH, WIDTH, device=device)
    return instance(*kinds, "RotaryEmbedding", cos_sin_cache=table, **sizes | attributes)


@pytest.mark.parametrize(
    ("kinds", "attributes", "scaling"),
    [
        ((), {"is_neox_style": False}, None),
        (["LinearScalingRotaryEmbedding"], {"scaling_factors": [8.0]}, {"rope_type": "linear", "factor": 8}),
        (
            ["Llama3RotaryEmbedding"],
            {"scaling_factor": 8.0, "orig_max_position": 32, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
            {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
        ),
        (
            ["YaRNScalingRotaryEmbedding"],
            {"scaling_factor": 8.0, "max_position_embeddings": 32, "mscale": 0.1 * math.log(8) + 1}
            | {"beta_fast": 32, "beta_slow": 1, "truncate": False, "extrapolation_factor": 1},
            {"rope_type": "yarn", "truncate": False, **ORIGINAL},
        ),
    ],
    ids=["default", "linear", "llama3", "yarn"],
)
def test_queries_and_keys_turn_in_place_and_reach_the_cache(device, kinds, attributes, scaling, survey):
    module, positions = embedding(device, *kinds, **attributes), torch.tensor([49, 0, 7], device=device)
    query, key, value = randn(device, 3, 6 * WIDTH).split([4 * WIDTH, WIDTH, WIDTH], -1)
    table = kmint.rotary_table(WIDTH, LENGTH, BASE, scaling, device=device)
    heads = (x.unflatten(-1, (-1, WIDTH)) for x in (query, key))
    expected = [
        x.flatten(1) for x in kmint.rotary(*heads, positions, table, interleaved=not module.is_neox_style)
    ]

    assert rotary._rotate.replacement(module, positions, query, key) is NotImplemented
    rotary.adopt(survey, module)
    keys, values = cached = torch.zeros(2, 6, WIDTH, dtype=key.dtype, device=device)
    slots = torch.tensor([5, 1, 2], device=device)
    cache = Object(value=value, k_buffer=keys, v_buffer=values, cache_loc=slots)
    rotary._rotate.replacement(module, positions, query, key, fused_set_kv_buffer_arg=cache)
    assert all(map(same_bits, [query, key, keys[slots], values[slots]], [*expected, expected[1], value]))
    assert not cached[:, [0, 3, 4]].any()


@pytest.mark.parametrize("kind", ["linear", "dynamic"])
def test_gemma3s_layers_get_the_models_scaling(device, kind, survey):
    scaling = {"rope_type": kind, "factor": 8.0}
    layers = [instance("Gemma3Attention", is_sliding=x, rotary_emb=embedding(device)) for x in (True, False)]
    own = Object(rope_type=kind, config=Object(rope_parameters=scaling))
    survey.visit(
        instance("Gemma3TextModel", rotary_emb=own, layers=torch.nn.ModuleList(layers)), rotary.adopt
    )
    if kind == "dynamic":
        assert survey.left == {"rotary (another table)": 2}
        assert rotary._gemma3.replacement(layers[0], *[None] * 4) is NotImplemented
        return
    for layer, wanted in zip(layers, (None, scaling), strict=True):
        assert same_bits(
            layer.rotary_emb.kmint_table, kmint.rotary_table(WIDTH, LENGTH, BASE, wanted, device=device)
        )


def test_other_tables_stay_sglangs(device, survey):
    module = embedding(device, "DeepseekScalingRotaryEmbedding")
    rotary.adopt(survey, module)
    assert (survey.left, module.cos_sin_cache.any().item()) == ({"rotary (another table)": 1}, False)


@pytest.mark.parametrize(
    ("pool", "layout", "k_scale", "is_fused"),
    [
        ("MHATokenToKVPool", "nhd", None, True),
        ("MHATokenToKVPool", "hnd", None, False),
        ("MHATokenToKVPool", "nhd", 0.5, False),
        ("PageMajorMHATokenToKVPool", "nhd", None, False),
    ],
)
def test_llamas_rotation_writes_only_a_plain_cache(pool, layout, k_scale, is_fused, module):
    pool = instance(pool, kv_cache_layout=layout)
    module("model_executor.forward_context", get_token_to_kv_pool=lambda: pool)
    ropes, attention = [], instance("RadixAttention", kmint_attention="all", k_scale=k_scale)
    attention.set_rope = ropes.append
    attention.forward = lambda q, k, v, batch, positions: [len(q), len(k), len(v), positions]
    layer = instance(
        "LlamaAttention", attn=attention, rotary_emb=Object(kmint_table=None), q_size=4, kv_size=2
    )
    layer.qkv_proj = layer.o_proj = lambda x: (x, None)
    result = rotary._llama.replacement(layer, "positions", torch.zeros(8), None)
    assert result == ([4, 2, 2, "positions"] if is_fused else NotImplemented)
    assert ropes == [layer.rotary_emb] * is_fused
