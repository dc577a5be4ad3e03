"""The vLLM plug-in's hooks, with plain objects in vLLM's part. bench/engines/ runs them in the engine."""

import importlib
import sys
from types import SimpleNamespace as Object

import pytest
import torch
from checks import assert_product, randn, same_bits
from experts import choices, weight_and_scale

import kmint
from kmint.engines.vllm import experts, linear


@pytest.mark.parametrize("compiled", [False, True])
def test_a_hooked_linear_layer_is_traced_whole(device, compiled, monkeypatch, tmp_path):
    (tmp_path / "toy_linear.py").write_text("def apply(self, layer, x, bias=None):\n    return -x\n")
    monkeypatch.syspath_prepend(tmp_path)
    hook = type(linear._layer)("linear", "toy_linear", "apply", linear._layer.replacement)
    hook.install("toy_linear")
    apply = torch.compile(hook.installed, fullgraph=True, backend="eager") if compiled else hook.installed

    layer, x, bias = Object(weight=randn(device, 96, 64)), randn(device, 7, 64), randn(device, 96)
    assert_product(apply(None, layer, x, bias), x, layer.weight.T, bias)
    assert same_bits(apply(None, Object(weight=layer.weight.float()), x.float()), -x.float())


@pytest.mark.parametrize("kind", [torch.bfloat16, "block"])
def test_the_experts_of_one_expert_parallel_rank(device, kind):
    (gate_up, gate_up_scale), (down, down_scale) = (
        weight_and_scale(8, n, k, kind, device) for n, k in ((256, 256), (256, 128))
    )
    x, (weights, ids) = randn(device, 9, 256), choices(9, 8, 2, device)
    ids[-1] = -1  # a padding token
    local = slice(4, 8)
    scales = {"gate_up_scale": gate_up_scale, "down_scale": down_scale}
    expected = kmint.moe(x, gate_up, down, weights, torch.where(ids < 4, -1, ids), **scales)

    kernel = type("TritonExperts", (Object,), {})(
        **dict.fromkeys(["_lora_context", "defer_finalize", "quant_dtype", "a1_scale", "a2_scale"]),
        **dict.fromkeys(["w1_bias", "w2_bias", "post_gemm2_hook"]),
        w1_scale=None if gate_up_scale is None else gate_up_scale[local],
        w2_scale=None if down_scale is None else down_scale[local],
        activation_config=Object(clamp_limit=None),
    )
    expert_map = torch.tensor([-1] * 4 + [0, 1, 2, 3], dtype=torch.int32, device=device)
    output = torch.full_like(x, float("nan"))

    def apply(activation):
        layer = x, gate_up[local], down[local], weights, ids, Object(value=activation)
        return experts._apply.replacement(kernel, output, *layer, 8, expert_map, *[None] * 5, False)

    assert apply("relu2") is NotImplemented
    assert apply("silu") is None
    assert same_bits(output, expected)


def test_experts_that_vllm_pairs_with_another_kernel_stay_its_own():
    fields = dict.fromkeys(
        ["_lora_context", "defer_finalize", "quant_dtype", "post_gemm2_hook", "block_shape"]
    )
    kernel = type("TritonExperts", (Object,), {})(
        **fields, activation_config=Object(clamp_limit=None), quant_config=Object(use_fp8_w8a8=True)
    )
    assert experts._quantizes_itself.replacement(kernel) is True
    assert experts._pair_of_kernels.replacement(None, Object(), kernel) is NotImplemented
    assert experts._quantizes_itself.replacement(kernel) is NotImplemented
    assert experts._why_kernel_left(kernel) == "FallbackExperts"


@pytest.mark.parametrize(
    ("scale_dtype", "is_bmm", "owner"),
    [(torch.float32, False, "kmint"), (torch.float8_e8m0fnu, False, "vllm"), (torch.float32, True, "vllm")],
)
def test_a_block_fp8_layer_that_kmint_does_not_fit_gets_vllms_kernel(scale_dtype, is_bmm, owner, monkeypatch):
    class Base:
        def __init__(self, config):
            self.config = config

        def _get_layer_params(self, layer):
            return layer

        def process_weights_after_loading(self, layer):
            layer.prepared_for = self.config.owner

    for name in "base", "block_base":
        classes = Object(Fp8LinearKernel=Base, Fp8BlockLinearKernel=Base)
        monkeypatch.setitem(sys.modules, f"vllm.model_executor.kernels.linear.fp8.{name}", classes)
    kernels = importlib.import_module("kmint.engines.vllm.fp8_kernels")
    del sys.modules[kernels.__name__]

    config = Object(owner="kmint", activation_scale_ue8m0=False)
    kernel = kernels.KmintFp8BlockLinearKernel(config, lambda: Base(Object(owner="vllm")))
    layer = Object(
        weight=torch.empty(256, 256), block_scale=torch.empty(2, 2, dtype=scale_dtype), is_bmm=is_bmm
    )
    kernel.process_weights_after_loading(layer)
    assert (layer.prepared_for, isinstance(kernel, kernels.KmintKernel)) == (owner, owner == "kmint")
