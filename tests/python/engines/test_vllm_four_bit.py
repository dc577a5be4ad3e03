"""The vLLM plug-in's 4-bit layers, with the tensors that vLLM has loaded before it repacks them."""

import sys
from types import SimpleNamespace as Object

import pytest
import torch
from checks import randn, same_bits
from experts import choices
from loaded_layers import BF16, fp4, int4, layer_of

import kmint
from kmint.engines.choice import Choice
from kmint.engines.startup import Survey
from kmint.engines.vllm import VLLM, four_bit

SETTINGS = Object(weight_bits=4, zero_point=True, is_sym=True, desc_act=False)
EXPERTS, HIDDEN, WIDTH = 4, 128, 64


@pytest.fixture
def survey(monkeypatch):
    for name, names in {
        "layers.fused_moe.config": Object(FUSED_MOE_UNQUANTIZED_CONFIG="no scales"),
        "utils": Object(is_weights_pre_processed=lambda: False),
    }.items():
        monkeypatch.setitem(sys.modules, f"vllm.model_executor.{name}", names)
    return Survey(VLLM, Choice("linear_4bit,moe_4bit"), BF16)


def loaded(device, layout, *shape, parts=2):
    """The tensors by name, and a weight with the same bits."""
    if layout in ("awq", "gptq", "compressed"):
        tensors, weight = int4(device, layout, *shape)
        is_transposed = layout == "compressed" and len(shape) == 3  # as only SGLang holds them
        return {name: x.mT if is_transposed else x for name, x in tensors.items()}, weight
    tensors, weight = fp4(device, "mxfp4" if layout == "gpt_oss" else layout, *shape, parts=parts)
    if layout == "gpt_oss":
        tensors["weight"] = tensors.pop("weight_packed")
    return tensors, weight


def method_of(kind, **attributes):
    usual = {"quant_config": SETTINGS, "num_bits": 4, "symmetric": True, "has_unpadded_output": False}
    return type(kind, (Object,), {})(**usual | attributes)


def hooked(name):
    return next(hook.replacement for hook in VLLM.hooks if hook.name.startswith(name))


def load(method, layer):
    kind = type(method).__name__.replace("AutoAWQLinearMethod", "QuantizeMethodBase")
    return hooked(f"{kind}.process_weights_after_loading")(method, layer)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("AutoAWQLinearMethod", "awq"),
        ("AutoAWQMarlinLinearMethod", "awq"),
        ("AutoGPTQLinearMethod", "gptq"),
        ("CompressedTensorsWNA16", "compressed"),
        ("CompressedTensorsW4A4Mxfp4", "mxfp4"),
        ("CompressedTensorsW4A4Fp4", "nvfp4"),
        ("ModelOptLinearMethod", "modelopt"),
    ],
)
def test_a_dense_layer_has_its_weights_bits_and_frees_it(device, survey, kind, layout):
    (tensors, weight), x, bias = loaded(device, layout, 64, 128), randn(device, 5, 128), randn(device, 64)
    layer, method = layer_of(tensors | {"bias": bias}, logical_widths=[32, 32]), method_of(kind)
    assert load(method, layer) is None
    assert same_bits(hooked(f"{kind}.apply")(method, layer, x, bias), kmint.linear(x, weight, bias))
    assert [name for name, parameter in layer.named_parameters() if parameter.numel()] == ["bias"]
    survey.visit(layer, four_bit.adopt)
    assert survey.taken == {"linear_4bit": 1}


@pytest.mark.parametrize("kind", ["QuantizeMethodBase", "ModelOptLinearMethod"])
def test_other_formats_that_reach_a_hook_are_left_alone(kind, survey):
    layer = layer_of({"weight": torch.ones(4, 4)})
    assert load(method_of(kind), layer) is NotImplemented
    survey.visit(layer, four_bit.adopt)
    assert (layer.weight.shape, survey.left, survey.taken) == ((4, 4), {}, {})


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "layout"), [("AutoGPTQLinearMethod", "gptq"), ("ModelOptLinearMethod", "modelopt")]
)
def test_a_weight_update_reaches_a_captured_graph(survey, kind, layout):
    (first, _), (second, weight) = (loaded("cuda", layout, 64, 128) for _ in range(2))
    layer, method, x = layer_of(first, logical_widths=[32, 32]), method_of(kind), randn("cuda", 5, 128)
    load(method, layer)
    expected, graph = kmint.linear(x, weight), torch.cuda.CUDAGraph()
    assert not same_bits(hooked(f"{kind}.apply")(method, layer, x), expected)
    with torch.cuda.graph(graph):
        result = hooked(f"{kind}.apply")(method, layer, x)
    for name, parameter in layer_of(second).named_parameters():
        setattr(layer, name, parameter)
    load(method, layer)
    graph.replay()
    assert same_bits(result, expected)
    assert not any(parameter.numel() for parameter in layer.parameters())


def moe_config(activation="silu", **changes):
    off = "swiglu_limit swiglu_alpha swiglu_beta is_lora_enabled use_deferred_moe_finalize"
    parallel = Object(use_all2all_kernels=False, enable_eplb=False)
    usual = {"activation": Object(value=activation), "moe_backend": "auto", "moe_parallel_config": parallel}
    return Object(**dict.fromkeys(off.split()) | usual | changes)


def expert_layer(device, layout):
    """Of the second of two expert-parallel ranks, with biases. Also its two weights."""
    (first, gate_up), (second, down) = (
        loaded(device, layout, EXPERTS, n, k, parts=parts)
        for n, k, parts in ((2 * WIDTH, HIDDEN, 2), (HIDDEN, WIDTH, 1))
    )
    first["bias"], second["bias"] = randn(device, EXPERTS, 2 * WIDTH), randn(device, EXPERTS, HIDDEN)
    layer = layer_of(
        {f"{w}_{name}": x for w, own in (("w13", first), ("w2", second)) for name, x in own.items()},
        "RoutedExperts",
        apply_router_weight_on_input=False,
        global_num_experts=2 * EXPERTS,
        expert_map=torch.arange(-EXPERTS, EXPERTS, device=device, dtype=torch.int32).clamp(min=-1),
        _loaded_expert_biases={"w2_bias"},
    )
    return layer, gate_up, down


@pytest.mark.parametrize(
    ("kind", "layout", "config", "gate"),
    [
        ("AutoAWQMoEMethod", "awq", moe_config(), {}),
        ("AutoGPTQMoEMethod", "gptq", moe_config(), {"gate_up_bias": None}),
        ("CompressedTensorsWNA16MoEMethod", "compressed", moe_config(), {}),
        ("GptOssMxfp4MoEMethod", "gpt_oss", moe_config("swigluoai"), {"activation": "gpt_oss"}),
        (
            "Mxfp4MoEMethod",
            "gpt_oss",
            moe_config(swiglu_limit=0.5),
            {"activation": "clamped_silu", "limit": 0.5},
        ),
        ("CompressedTensorsW4A4Nvfp4MoEMethod", "nvfp4", moe_config(), {}),
        ("ModelOptNvFp4FusedMoE", "modelopt", moe_config("gelu_tanh"), {"activation": "gelu_tanh"}),
    ],
)
def test_the_experts_of_one_rank(device, survey, kind, layout, config, gate):
    (layer, gate_up, down), x = expert_layer(device, layout), randn(device, 9, HIDDEN)
    weights, experts = choices(9, 2 * EXPERTS, 2, device)
    options = {"gate_up_bias": layer.w13_bias, "down_bias": layer.w2_bias} | gate
    expected = kmint.moe(x, gate_up, down, weights, experts - EXPERTS, **options)

    method = layer.quant_method = method_of(kind, moe=config, experts_cls="one that routes by itself")
    assert load(method, layer) is None
    assert same_bits(hooked(f"{kind}.apply")(method, layer, x, weights, experts, None, None), expected)
    assert not hasattr(method, "experts_cls")
    survey.visit(layer, four_bit.adopt)
    assert survey.taken == {"moe_4bit": 1}
    assert survey.entries[0]["activation"] == gate.get("activation", "silu")


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (moe_config(moe_backend="marlin"), "--moe-backend marlin"),
        (moe_config(is_lora_enabled=True), "LoRA, all-to-all dispatch or load balancing"),
        (moe_config(swiglu_alpha=1.5), "activation with another clamp"),
        (moe_config("swigluoai"), "activation swigluoai"),
    ],
)
def test_experts_that_kmint_cannot_run_keep_their_weights_and_their_padding(device, survey, config, reason):
    layer, *_ = expert_layer(device, "gpt_oss")
    method = layer.quant_method = method_of("Mxfp4MoEMethod", moe=config)
    assert four_bit._unpadded_sizes(method, 2880, 360, BF16, None) is NotImplemented
    assert load(method, layer) is NotImplemented
    assert hooked("Mxfp4MoEMethod.apply")(method, layer, *[None] * 5) is NotImplemented
    survey.visit(layer, four_bit.adopt)
    assert (survey.left, layer.w2_weight.shape) == (
        {f"moe_4bit ({reason})": 1},
        (EXPERTS, HIDDEN, WIDTH // 2),
    )


def test_compressed_tensors_mxfp4_experts_are_packed_by_their_base_class(device, survey):
    layer, *_ = expert_layer(device, "gpt_oss")
    method = layer.quant_method = method_of("PackedMxfp4MoEMethod", moe=moe_config())
    assert hooked("Mxfp4MoEMethod.process_weights_after_loading")(method, layer) is None
    survey.visit(layer, four_bit.adopt)
    assert survey.taken == {"moe_4bit": 1}


def test_mxfp4_experts_are_padded_only_to_whole_groups():
    method = method_of("GptOssMxfp4MoEMethod", moe=moe_config("swigluoai"))
    assert four_bit._unpadded_sizes(method, 2880, 360, BF16, None) == (2880, 384)
