"""The SGLang plug-in's hooks, called with the arguments, shapes and strides that SGLang gives them.

Plain objects play SGLang's part. bench/engines/ runs the hooks in the engine itself.
"""

from types import SimpleNamespace as Object

import pytest
import torch
from checks import assert_close, assert_product, randn, same_bits
from sglang_parts import E4M3, HEADS, TOKENS, instance, linear_layer, run_linear

import kmint
from kmint.engines.sglang import all_reduce, experts, gate, linear, mla, sampling


@pytest.mark.parametrize("kind", ["bf16", "block", "channel", "tensor", "static"])
def test_linear_layers_and_their_fused_gate(device, kind, module, survey, monkeypatch):
    layer, exact = linear_layer(device, 512, 256, kind)
    x, bias = randn(device, TOKENS, 256), randn(device, 512)
    result = run_linear(layer, x, bias)
    assert_product(result, x, exact.T, bias, c=None if kind == "bf16" else 2**-5)  # x is rounded to E4M3
    if kind != "bf16":  # without that rounding, only the FP8 accumulator's error remains
        options = {"group_size": 128} if kind == "block" else {"scale": layer.input_scale}
        codes, scales = kmint.quantize_fp8(x, **options)
        rounded = codes.double() * (scales.repeat_interleave(128, 1) if kind == "block" else scales)
        assert_product(result, rounded, exact.T, bias, c=2**-8)
    assert same_bits(run_linear(layer, x[5:6], bias), result[5:6])
    assert run_linear(layer, x[:0]).shape == (0, 512)  # an idle rank

    module("runtime_context", get_forward=lambda: Object(sp_active=False))
    mlp = instance(
        "LlamaMLP", gate_up_proj=layer, down_proj=lambda x: (x, None), act_fn=instance("SiluAndMul")
    )
    type(mlp).forward, type(mlp.act_fn).forward_cuda = gate._llama.replacement, gate._silu.replacement
    for hook in gate._llama, gate._silu:
        monkeypatch.setattr(hook, "installed", hook.replacement)
    assert mlp(x) is NotImplemented
    survey.visit(mlp, gate.adopt, linear.adopt)
    assert same_bits(mlp(x), mlp.act_fn.forward_cuda(run_linear(layer, x)))
    assert [entry["activation"] for entry in survey.entries] == ["silu"]


def test_a_block_scaled_input_that_sglang_has_quantised(device):
    layer, _ = linear_layer(device, 256, 256, "block")  # square scales, whose layout only the hook knows
    x = randn(device, TOKENS, 256)
    codes, scales = kmint.quantize_fp8(x, group_size=128)
    by_column = torch.empty(2, TOKENS + 3, device=device).T[:TOKENS].copy_(scales)
    result = linear._block_fp8.replacement(codes, layer.weight, [128, 128], layer.weight_scale_inv, by_column)
    assert same_bits(result, run_linear(layer, x))


def test_other_weights_stay_sglangs(device, survey):
    four_bits = instance("LinearBase", quant_method=instance("AWQLinearMethod"))
    small_blocks, _ = linear_layer(device, 256, 256, "block")
    small_blocks.quant_method.weight_block_size = [32, 32]
    for layer in four_bits, small_blocks:
        linear.adopt(survey, layer)
    assert survey.left == {"linear (AWQLinearMethod)": 1, "linear (Fp8LinearMethod)": 1}
    assert small_blocks.quant_method.w8a8_block_fp8_linear is print


def test_mlas_products(device, monkeypatch):
    query = randn(device, TOKENS, HEADS, 192)[..., :128].transpose(0, 1)
    weight = randn(device, HEADS, 512, 128).mT
    buffer = torch.zeros(TOKENS, HEADS, 576, device=device, dtype=torch.bfloat16)
    assert mla.TORCH_BMM.replacement(query, weight) is NotImplemented
    monkeypatch.setattr(mla, "_weights", {(HEADS, 128, 512)})
    assert_product(
        mla.TORCH_BMM.replacement(query, weight, out=buffer[..., :512].transpose(0, 1)), query, weight
    )
    assert not buffer[..., 512:].any()

    def in_fp8(query):
        codes, scales = mla._quantize.replacement(query, torch.zeros(1, device=device))
        return mla._bmm_fp8.replacement(codes, weight.to(E4M3), scales, scale, torch.bfloat16)

    scale = torch.rand((), device=device)
    assert_product(in_fp8(query), query, weight.to(E4M3).double() * scale, c=2**-4)
    assert same_bits(in_fp8(query[:, 7:8]), in_fp8(query)[:, 7:8])


def test_deepseeks_routing_and_experts_with_the_shared_one_among_them(device, module):
    recorded = []
    module("eplb.expert_location_dispatch", transform_select_experts_inputs=lambda *inputs: inputs[:2])
    recorder = Object(on_select_experts=lambda topk_ids: recorded.append(topk_ids))
    module("eplb.expert_distribution", get_global_expert_distribution_recorder=lambda: recorder)
    nothing = "_post_process_topk_ids", "_resolve_dp_real_rows", "capture_routed_experts_if_allowed"
    nothing += "has_per_rank_fused_shared_slots", "routing_simulation_enabled"
    module(
        "layers.moe.topk",
        StandardTopKOutput=lambda *parts: parts,
        fused_shared_expert_weight=lambda routed_scaling_factor, fused_in_topk: 1 / routed_scaling_factor,
        **dict.fromkeys(nothing, lambda *_: None),
    )
    x, logits, bias = randn(device, 5, 64), torch.randn(5, 16, device=device), torch.rand(16, device=device)
    off = "custom_routing_function", "fused_gate_packed_ids", "apply_routed_scaling_factor_on_output"
    off += "fused_shared_experts_scaling_factor", "gemm1_alpha", "gemm1_clamp_limit", "swiglu_limit"
    config = Object(**dict.fromkeys((*off, "no_combine", "apply_router_weight_on_input")))
    vars(config).update(top_k=4, num_shared_topk_slots=1, renormalize=True, routed_scaling_factor=2.5)
    vars(config).update(use_grouped_topk=True, num_expert_group=4, topk_group=2, correction_bias=bias)
    vars(config).update(
        scoring_func="softmax", activation="silu", gate_up_interleaved=True, inplace=True, num_experts=17
    )

    chosen = experts._select.replacement(x, logits, config)
    weights, ids = kmint.route(
        logits, 3, scoring="sigmoid", bias=bias, groups=4, top_groups=2, renormalize=True
    )
    assert same_bits(recorded[0], ids)

    gate_up, down = randn(device, 17, 64, 64) / 8, randn(device, 17, 64, 32) / 8
    shared = kmint.linear(kmint.linear(x, gate_up[16], act_and_mul="silu"), down[16])
    expected = 2.5 * kmint.moe(x, gate_up, down, weights, ids).double() + shared
    assert experts._layer.replacement(x, gate_up, down, chosen, config) is x
    torch.testing.assert_close(x.double(), expected, rtol=0.02, atol=0.03)

    for change in {"activation": "relu2"}, {"gemm1_alpha": 1.7}, {"no_combine": True}:
        assert (
            experts._layer.replacement(x, gate_up, down, chosen, Object(**vars(config) | change))
            is NotImplemented
        )
    clamps = {
        "gpt_oss": {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 0.5},
        "clamped_silu": {"swiglu_limit": 0.5},
    }
    for activation, change in clamps.items():
        bias = torch.randn(17, 64, device=device)
        options = {"activation": activation, "limit": 0.5, "scale": 2.5, "gate_up_bias": bias}
        expected = kmint.moe(x, gate_up, down, *chosen[:2], **options)
        clamped = Object(**vars(config) | change)
        assert same_bits(
            experts._layer.replacement(x.clone(), gate_up, down, chosen, clamped, bias), expected
        )
    four_bits = gate_up.view(torch.uint8), down.view(torch.uint8)
    assert experts._layer.replacement(x, *four_bits, chosen, config) is NotImplemented


def test_a_requests_token_and_log_probabilities_do_not_depend_on_its_neighbours(device, module, monkeypatch):
    def run(rows, masked=None):
        info = Object(
            **{name: values[rows] for name, values in settings.items()},
            facts=Object(all_greedy=rows == [0]),
            sampling_mask_batch_indices=masked,
        )
        output = Object(next_token_logits=logits[rows])
        tokens = sampling._sampler.replacement(
            sampler, output, info, True, [], [], torch.tensor(rows).to(device)
        )
        return tokens.tolist(), output.logs

    def compute_logprobs(logs, *_):
        return Object(write_output_to=lambda output: setattr(output, "logs", logs))

    module("layers.sampler", SGLANG_RETURN_ORIGINAL_LOGPROB=False)
    sampler = Object(output_logprob_processor=Object(compute_logprobs=compute_logprobs))
    sampler._sync_token_ids_across_tp = lambda *_: None
    logits = randn(device, 3, 1000).float()
    settings = {  # the first request is greedy
        "temperatures": torch.tensor([[1.0], [0.7], [2.0]], device=device),
        "top_ks": torch.tensor([1, 50, 2**30], dtype=torch.int32, device=device),
        "top_ps": torch.tensor([1.0, 0.9, 1.0], device=device),
        "min_ps": torch.zeros(3, device=device),
        "sampling_seeds": torch.arange(3, device=device),
    }
    tokens, logs = run([0, 1, 2])
    assert tokens[0] == logits[0].argmax()
    assert_close(logs, (logits.double() / settings["temperatures"]).log_softmax(-1))
    for row in range(3):
        assert run([row])[0] == [tokens[row]]
        assert same_bits(run([row])[1][0], logs[row])

    monkeypatch.setattr(sampling._sampler, "original", lambda *_: torch.full((3,), -7, device=device))
    assert run([0, 1, 2], masked=torch.tensor([1], device=device))[0] == [tokens[0], -7, tokens[2]]


@pytest.mark.parametrize("rejection_sampling", [False, True])
@pytest.mark.parametrize("k", [1, 4])
def test_eagles_draft_tokens(device, k, rejection_sampling):
    logits = randn(device, 3, 32064).float()[:, :32000]
    info = Object(temperatures=torch.tensor([[0.5], [1.0], [2.0]], device=device))
    pending = sampling._draft_softmax.replacement(logits, info, rejection_sampling)
    probabilities, tokens = sampling._draft_topk.replacement(pending, k, dim=-1)
    exact = (logits.double() / (info.temperatures if rejection_sampling else 1)).softmax(-1)
    exact = exact.sort(descending=True, stable=True)
    assert same_bits(tokens, exact.indices[:, :k])
    torch.testing.assert_close(probabilities.double(), exact.values[:, :k], rtol=1e-5, atol=0)
    assert sampling._draft_topk.replacement(probabilities, k, dim=-1) is NotImplemented


def test_an_all_reduce_adds_in_fp32_in_rank_order():
    # Another order would keep the 0.25, and a 16-bit sum would lose the ones after 256.
    parts = torch.tensor([[0.25, 256], [2**24, 1], [-(2**24), 1], [1, 0]], dtype=torch.bfloat16)
    group = Object(world_size=4, all_gather_into_tensor=lambda output, _: output.copy_(parts.flatten()))
    own = parts[2].clone()
    assert all_reduce._all_reduce.replacement(group, own) is own
    assert own.tolist() == [1, 258]
    assert all_reduce._all_reduce.replacement(group, own.int()) is NotImplemented
