"""The SGLang plug-in's 4-bit layers, with the tensors that SGLang has loaded before it repacks them."""

from types import SimpleNamespace as Object

import pytest
import torch
from checks import randn, same_bits
from loaded_layers import BF16, GROUP, fp4, int4, layer_of
from sglang_parts import instance

import kmint
from kmint.engines.choice import Choice
from kmint.engines.sglang import SGLANG, four_bit, gate
from kmint.engines.startup import Survey

SYMMETRIC = {"weight_bits": 4, "is_sym": True, "desc_act": False}
MARLIN = Object(is_marlin=lambda: True)
MODELOPT = {"quant_config": Object(is_awq=False), "_moe_runner_backend": MARLIN}


@pytest.fixture
def survey(module):
    backend = Object(is_auto=lambda: True, is_none=lambda: True, value="auto")
    module("layers.moe", get_moe_a2a_backend=lambda: backend, get_moe_runner_backend=lambda: backend)
    module(
        "runtime_context",
        get_lora=lambda: Object(enable_lora=False),
        get_forward=lambda: Object(sp_active=False),
    )
    module("layers.moe.moe_runner.marlin", _fused_unpack_packed_topk=None)
    module("layers.moe.token_dispatcher.standard", StandardCombineInput=Object)
    module("layers.quantization.fp4_utils", get_fp4_gemm_runner_backend=lambda: MARLIN)
    return Survey(SGLANG, Choice("all,linear_4bit,moe_4bit"), BF16)


def load(kind, layer, **attributes):
    """Returns what the class's hook returns, and the function that then runs the layer."""
    process, apply = (hook.replacement for hook in SGLANG.hooks if hook.name.startswith(kind + "."))
    kernel = type(kind, (Object,), {})(**attributes)
    return process(kernel, layer), lambda *arguments: apply(kernel, layer, *arguments)


def runner_config(**changes):
    off = "gemm1_alpha gemm1_clamp_limit swiglu_limit no_combine apply_router_weight_on_input"
    usual = {"activation": "silu", "is_gated": True, "gate_up_interleaved": True, "num_experts": 4}
    return Object(**dict.fromkeys([*off.split(), "routed_scaling_factor"]) | usual | changes)


def dispatch(device, hidden):
    weights, experts = kmint.route(torch.randn(9, 4, device=device), 2, renormalize=True)
    return Object(
        hidden_states=randn(device, 9, hidden), topk_output=Object(topk_weights=weights, topk_ids=experts)
    )


def expected_of(batch, gate_up, down, **options):
    chosen = batch.topk_output
    return kmint.moe(batch.hidden_states, gate_up, down, chosen.topk_weights, chosen.topk_ids, **options)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("AWQLinearKernel", "awq"),
        ("AWQMarlinLinearKernel", "awq"),
        ("GPTQMarlinLinearKernel", "gptq"),
        ("CompressedTensorsWNA16", "compressed"),
    ],
)
def test_a_dense_layer_has_its_expansions_bits_and_frees_its_weight(device, survey, kind, layout):
    (tensors, weight), x, bias = int4(device, layout, 64, 128), randn(device, 5, 128), randn(device, 64)
    layer = layer_of(tensors | {"bias": bias})
    scheme = {"quant_config": Object(**SYMMETRIC), "pack_factor": 8, "has_g_idx": False, "symmetric": True}
    result, apply = load(kind, layer, **scheme)
    assert result is None
    assert same_bits(apply(x, layer.bias), kmint.linear(x, weight, bias))
    assert [name for name, parameter in layer.named_parameters() if parameter.numel()] == ["bias"]
    survey.visit(layer, four_bit.adopt)
    name = "int4_zeros" if layout == "awq" else "int4"
    assert survey.entries == [
        {"op": "linear", "n": 64, "k": 128, "dtype": str(BF16), "weight_format": name, "group": GROUP}
    ]


@pytest.mark.parametrize(
    ("kind", "layout"),
    [("AWQMoEKernel", "awq"), ("GPTQMarlinMoEKernel", "gptq"), ("CompressedTensorsWNA16MoE", "compressed")],
)
def test_int4_experts(device, survey, kind, layout):
    (first, gate_up), (second, down) = int4(device, layout, 4, 128, 128), int4(device, layout, 4, 128, 64)
    tensors = {f"{w}_{name}": x for w, own in (("w13", first), ("w2", second)) for name, x in own.items()}
    layer, batch = (
        layer_of(tensors, moe_runner_config=runner_config(routed_scaling_factor=2.5)),
        dispatch(device, 128),
    )
    _, apply = load(kind, layer, quant_config=Object(**SYMMETRIC), num_bits=4, sym=True, actorder=None)
    assert same_bits(apply(batch).hidden_states, expected_of(batch, gate_up, down, scale=2.5))
    survey.visit(layer, four_bit.adopt)
    assert survey.taken == {"moe_4bit": 1}


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("ModelOptFp4LinearMethod", "modelopt"),
        ("ModelOptNvFp4A16LinearMethod", "modelopt"),
        ("CompressedTensorsW4A16Fp4", "nvfp4"),
        ("CompressedTensorsW4A16Mxfp4", "mxfp4"),
    ],
)
def test_fp4_layers_and_their_fused_gate(device, survey, kind, layout, monkeypatch):
    (tensors, weight), x = fp4(device, layout, 64, 128), randn(device, 5, 128)
    layer = layer_of(
        tensors, "MergedColumnParallelLinear", logical_widths=[32, 32], bias=None, gather_output=False
    )
    _, apply = load(kind, layer, **MODELOPT)
    assert same_bits(apply(x), kmint.linear(x, weight))
    assert not any(parameter.numel() for parameter in layer.parameters())

    mlp = instance(
        "LlamaMLP", gate_up_proj=layer, down_proj=lambda x: (x, None), act_fn=instance("SiluAndMul")
    )
    type(mlp).forward, type(mlp.act_fn).forward_cuda = gate._llama.replacement, gate._silu.replacement
    for hook in gate._llama, gate._silu:
        monkeypatch.setattr(hook, "installed", hook.replacement)
    survey.visit(mlp, gate.adopt, four_bit.adopt)
    assert same_bits(mlp(x), kmint.act_and_mul(apply(x), "silu"))
    assert [entry["activation"] for entry in survey.entries] == ["silu"]


@pytest.mark.parametrize(
    ("kind", "layout", "scale"),
    [
        ("ModelOptNvFp4FusedMoEMethod", "modelopt", 2.5),
        ("CompressedTensorsW4A16Nvfp4MoE", "nvfp4", 2.5),
        # Marlin leaves the routed scaling factor to the model for these.
        ("CompressedTensorsW4A16Mxfp4MoE", "mxfp4", 1.0),
        ("Mxfp4MarlinMoEMethod", "deepseek", 1.0),
    ],
)
def test_fp4_experts(device, survey, kind, layout, scale):
    first, gate_up = fp4(device, layout, 4, 128, 128)
    second, down = fp4(device, layout, 4, 128, 64, parts=1)
    tensors = {f"{w}_{name}": x for w, own in (("w13", first), ("w2", second)) for name, x in own.items()}
    config, batch = runner_config(routed_scaling_factor=2.5, swiglu_limit=0.5), dispatch(device, 128)
    layer = layer_of(tensors, moe_runner_config=config, hidden_size=128, intermediate_size_per_partition=64)
    _, apply = load(kind, layer, **MODELOPT)
    expected = expected_of(batch, gate_up, down, scale=scale, activation="clamped_silu", limit=0.5)
    assert same_bits(apply(batch).hidden_states, expected)
    survey.visit(layer, four_bit.adopt)
    assert survey.taken == {"moe_4bit": 1}


def test_gpt_oss_without_marlins_padding(device, survey):
    hidden, width, tensors, packed, biases = 96, 64, {}, [], []
    for name, n, k in ("w13_weight", 2 * width, hidden), ("w2_weight", hidden, width):
        codes = torch.randint(256, (4, 256, 128), device=device, dtype=torch.uint8)
        scales, bias = torch.randint_like(codes[..., :8], 120, 123), randn(device, 4, 256)
        tensors |= {name: codes, f"{name}_scale": scales, f"{name}_bias": bias}
        packed.append(kmint.pack_weight(codes[:, :n, : k // 2], scales[:, :n, : k // 32], format="mxfp4"))
        biases.append(bias[:, :n].clone())
    config, batch = runner_config(gemm1_alpha=1.702, gemm1_clamp_limit=0.7), dispatch(device, hidden)
    # A rank's share is rounded up to whole groups.
    layer = layer_of(
        tensors, moe_runner_config=config, hidden_size=hidden, intermediate_size_per_partition=48
    )
    _, apply = load("Mxfp4MoEMethod", layer)
    options = {"gate_up_bias": biases[0], "down_bias": biases[1], "activation": "gpt_oss", "limit": 0.7}
    assert same_bits(apply(batch).hidden_states, expected_of(batch, *packed, **options))


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"desc_act": True}, "zero points or act-order"), ({"weight_bits": 8}, "8-bit weights")],
)
def test_other_weights_stay_marlins(device, survey, change, reason):
    layer = layer_of(int4(device, "gptq", 64, 128)[0])
    result, apply = load("GPTQMarlinLinearKernel", layer, quant_config=Object(**SYMMETRIC | change))
    assert (result, apply(None), layer.qweight.shape) == (NotImplemented, NotImplemented, (16, 64))
    survey.visit(layer, four_bit.adopt)
    assert survey.left == {f"linear_4bit ({reason})": 1}
