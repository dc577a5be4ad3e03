"""The hooks that make vLLM round as `patch_model` does, with plain objects in vLLM's part."""

import functools
import sys
from types import SimpleNamespace as Object

import pytest
import torch
from checks import randn, same_bits
from sglang_parts import instance

import kmint
from kmint.engines.choice import Choice
from kmint.engines.startup import Survey
from kmint.engines.vllm import VLLM, all_reduce, gate, linear, norms, rotary, routing, sampling

WIDTH = 64
ROTARY = {
    "head_size": WIDTH,
    "rotary_dim": WIDTH,
    "base": 10000,
    "is_neox_style": True,
    "max_position_embeddings": 16,
}


@pytest.fixture
def survey():
    return Survey(VLLM, Choice("all"), torch.bfloat16)


@pytest.fixture
def hooked(monkeypatch):
    """Makes a module of vLLM whose hook is installed. Its `forward` is that of a compiled `CustomOp`."""

    def new(hook, *names, **attributes):
        monkeypatch.setattr(hook, "installed", hook.replacement)
        module = instance(*names, "CustomOp", _forward_method=lambda *_: "Inductor's", **attributes)
        setattr(type(module), hook.name.rpartition(".")[2], hook.replacement)
        type(module).forward = lambda self, *arguments: self._forward_method(*arguments)
        return module

    return new


@pytest.mark.parametrize(
    ("hook", "offset"), [(norms._norm, 0.0), (norms._gemma, 1.0)], ids=["plain", "gemma"]
)
def test_a_norm_is_kmints_under_the_compiler_too(device, survey, hooked, hook, offset):
    weight, x, residual = randn(device, WIDTH), randn(device, 5, WIDTH), randn(device, 5, WIDTH)
    settings = {"variance_epsilon": 1e-5, "pass_weight": True, "pass_weight_add": True}
    norm = hooked(hook, "RMSNorm", weight=weight, variance_size_override=None, **settings)
    survey.visit(norm, norms.adopt)
    expected = kmint.rms_norm(x, weight, 1e-5, residual=residual, weight_offset=offset)
    assert all(map(same_bits, norm(x, residual), expected))
    assert same_bits(norm(expected[1]), expected[0])


def test_a_norm_of_part_of_a_row_stays_vllms(device, survey, hooked):
    norm = hooked(norms._norm, "RMSNorm", variance_size_override=32)
    survey.visit(norm, norms.adopt)
    assert (norm(None), norm.forward_cuda(None)) == ("Inductor's", NotImplemented)
    assert survey.left == {"rms_norm (another formula)": 1}


@pytest.mark.parametrize("ops", ["all", "linear"])
def test_gemma_3s_embeddings_are_rounded_once(device, ops):
    table, tokens = randn(device, 9, 1152), torch.tensor([8, 0, 3], device=device)
    rounded_scale = torch.tensor(1152**0.5, dtype=table.dtype, device=device)
    model = instance(
        "Gemma3Model",
        embed_tokens=table.__getitem__,
        normalizer=rounded_scale,
        config=Object(hidden_size=1152),
    )
    type(model).embed_input_ids = lambda _, input_ids: table[input_ids] * rounded_scale
    Survey(VLLM, Choice(ops), torch.bfloat16).visit(model, norms.adopt)
    rounded_once = (table[tokens].float() * 1152**0.5).to(table.dtype)
    assert same_bits(model.embed_input_ids(tokens), rounded_once) == (ops == "all")


@pytest.mark.parametrize(("is_traced", "has_bias"), [(True, False), (True, True), (False, False)])
def test_a_gate_is_fused_only_in_a_plain_mlp(device, survey, hooked, is_traced, has_bias):
    x, weight, bias = (
        randn(device, 5, WIDTH),
        randn(device, 128, WIDTH),
        randn(device, 128) if has_bias else None,
    )
    settings = {
        "quant_method": instance("UnquantizedLinearMethod"),
        "gather_output": False,
        "return_bias": False,
    }
    layer = instance("MergedColumnParallelLinear", "LinearBase", weight=weight, bias=bias, **settings)
    type(layer).forward = lambda _, x: kmint.linear(x, weight, bias)
    silu = hooked(gate._silu, "SiluAndMul")
    mlp = instance(
        "SomeMLP",
        gate_up_proj=layer,
        act_fn=instance("ActAndMulQuant", act=silu) if is_traced else silu,
        down_proj=instance("Layer", input_size_per_partition=64),
    )
    survey.visit(mlp, gate.adopt, linear.adopt)
    result = (mlp.act_fn.act if is_traced else mlp.act_fn)(layer(x))
    assert same_bits(result, kmint.act_and_mul(kmint.linear(x, weight, bias)))
    assert survey.taken == {"act_and_mul": 1, "linear": 1}
    with_gate = [(entry["op"], entry.get("columns")) for entry in survey.entries if "activation" in entry]
    assert with_gate == [("gemm", None) if is_traced and not has_bias else ("act_and_mul", 64)]


@pytest.mark.parametrize("compiled", [False, True])
def test_vllms_rotary_embedding_turns_in_place_unless_compiled(device, survey, hooked, compiled):
    theirs = torch.zeros(50, WIDTH, device=device, dtype=torch.bfloat16)
    module = hooked(rotary._rotate, "RotaryEmbedding", cos_sin_cache=theirs, **ROTARY)
    query, key, _ = randn(device, 3, 6 * WIDTH).split([4 * WIDTH, WIDTH, WIDTH], -1)
    positions, table = (
        torch.tensor([49, 0, 7], device=device),
        kmint.rotary_table(WIDTH, 50, 10000, device=device),
    )
    expected = kmint.rotary(*(x.unflatten(-1, (-1, WIDTH)) for x in (query, key)), positions, table)

    survey.visit(module, functools.partial(rotary.adopt, 50))
    rotate = torch.compile(module, fullgraph=True, backend="eager") if compiled else module
    assert all(
        same_bits(ours, turned.flatten(1))
        for ours, turned in zip(rotate(positions, query, key), expected, strict=True)
    )
    assert same_bits(query, expected[0].flatten(1)) != compiled
    assert module.cos_sin_cache is theirs


def test_a_linearly_scaled_table_ends_with_the_longest_request(device, survey, hooked):
    settings = ROTARY | {"cos_sin_cache": torch.zeros(128, WIDTH, device=device), "scaling_factors": [8.0]}
    module = hooked(rotary._rotate, "LinearScalingRotaryEmbedding", "RotaryEmbedding", **settings)
    survey.visit(module, functools.partial(rotary.adopt, 50))
    expected = kmint.rotary_table(WIDTH, 50, 10000, {"rope_type": "linear", "factor": 8}, device=device)
    assert same_bits(module.kmint_table, expected)


def test_the_rotary_embedding_of_a_transformers_model(device, survey, monkeypatch):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    monkeypatch.setattr(llama, "apply_rotary_pos_emb", llama.apply_rotary_pos_emb)
    rotary._hook_transformers.cache_clear()
    scaling = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
    config = llama.LlamaConfig(head_dim=WIDTH, max_position_embeddings=16, rope_parameters=scaling)
    ours, stock = (llama.LlamaRotaryEmbedding(config).to(device) for _ in range(2))
    query, key = randn(device, 1, 3, 4, WIDTH), randn(device, 1, 3, 2, WIDTH)
    positions = torch.tensor([[49, 0, 7]], device=device)

    def turned(module):
        heads_first = query.transpose(1, 2), key.transpose(1, 2)
        return [
            x.transpose(1, 2) for x in llama.apply_rotary_pos_emb(*heads_first, *module(query, positions))
        ]

    before = turned(stock)
    survey.visit(ours, functools.partial(rotary.adopt, 50))
    table = kmint.rotary_table(WIDTH, 50, 500.0, scaling, device=device)
    assert all(map(same_bits, turned(ours), kmint.rotary(query, key, positions, table)))
    assert all(map(same_bits, turned(stock), before))
    torch.testing.assert_close(turned(ours), before, atol=0.05, rtol=0.02)


def test_padding_tokens_choose_no_expert(device, monkeypatch):
    is_padding = torch.arange(5, device=device) >= 3
    name = "vllm.model_executor.layers.fused_moe.router.base_router"
    monkeypatch.setitem(sys.modules, name, Object(get_moe_padding_mask=lambda _: is_padding))
    router, logits = Object(top_k=2, scoring_func="softmax", renormalize=True), randn(device, 5, 8)
    weights, experts = routing._select.replacement(router, None, logits, None)
    expected = kmint.route(logits, 2, renormalize=True)
    assert same_bits(weights, expected[0])
    assert experts.tolist() == [*expected[1][:3].tolist(), [-1, -1], [-1, -1]]
    router.scoring_func = "sqrtsoftplus"
    assert routing._select.replacement(router, None, logits, None) is NotImplemented


def test_log_probabilities_are_those_of_the_recipe(device):
    rows = sampling._ROWS + 3
    logits, tokens = (
        randn(device, rows, 1000),
        torch.randint(1000, (rows, 2), device=device, dtype=torch.int32),
    )
    temperatures, requests = (
        torch.tensor([0.7, 0.0, 1.3], device=device),
        torch.arange(rows, device=device) % 3,
    )
    with kmint.batch_invariant():
        divisors = torch.tensor([0.7, 1.0, 1.3], device=device)[requests, None]
        expected = (logits.float() / divisors).log_softmax(-1).gather(1, tokens.long())

    processed = logits.float()
    sampling._divide.replacement(processed, requests, temperatures)
    assert same_bits(sampling._log_probabilities.replacement(processed, tokens), expected)
    assert same_bits(sampling._log_probabilities.replacement(logits, tokens)[1::3], expected[1::3])
    assert temperatures[1] == 0


def test_ranks_are_added_in_order_and_rounded_once():
    parts = torch.tensor([[256.0], [1.0], [1.0]], dtype=torch.bfloat16)
    communicator = Object(all_gather=lambda own, dim: torch.cat([own, parts[1:]], dim))
    assert all_reduce._all_reduce.replacement(communicator, parts[0]).tolist() == [258]
    assert all_reduce._all_reduce.replacement(communicator, parts[0].float()) is NotImplemented
