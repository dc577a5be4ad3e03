"""The SGLang plug-in's norms, and the launches that they save."""

from types import SimpleNamespace as Object

import pytest
import torch
from checks import assert_close, randn, same_bits
from sglang_parts import TOKENS, instance, linear_layer, run_linear

from kmint.engines.sglang import norms


def test_norms(device, new_norm):
    norm, (x, residual) = new_norm(128), randn(device, 2, TOKENS, 128)
    normed, total = norm.forward_cuda(x, residual)
    assert same_bits(total, x + residual)
    exact = total.double() * (total.double().square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    assert_close(normed, exact * norm.weight.double())
    # SGLang offers to take FP8 here, but a LoRA wrapper around the next layer would fail on it.
    static = Object(input_scale=torch.tensor(0.02, device=device))
    assert same_bits(norm.forward_cuda(x, residual, quant_linear=static)[0], normed)

    norm.cast_x_before_out_mul = True
    assert norm.forward_cuda(x) is NotImplemented


@pytest.mark.parametrize(("keys_at", "key_epsilon", "launches"), [(4, 1e-6, 1), (5, 1e-6, 2), (4, 0.1, 2)])
def test_norms_of_queries_and_keys(device, keys_at, key_epsilon, launches, new_norm, calls):
    q_norm, k_norm, qkv = new_norm(128), new_norm(128), randn(device, TOKENS, 7, 128)
    k_norm.variance_epsilon, expected = key_epsilon, qkv.clone()
    queries, keys = slice(4), slice(keys_at, keys_at + 2)
    for heads, norm in (queries, q_norm), (keys, k_norm):
        expected[:, heads] = norm.forward_cuda(qkv[:, heads])
    calls.clear()
    q, k = norms._queries_and_keys.replacement(
        qkv[:, queries].flatten(1), qkv[:, keys].flatten(1), q_norm, k_norm, 128
    )
    assert same_bits(qkv, expected)
    assert (q.data_ptr(), k.data_ptr(), len(calls)) == (qkv.data_ptr(), qkv[:, keys].data_ptr(), launches)


def test_a_norm_over_all_of_a_tokens_heads(device, new_norm):
    """As in InternVL's vision tower."""
    q_norm, k_norm, (q, k) = new_norm(256), new_norm(256), randn(device, TOKENS, 2, 4, 64).unbind(1)
    expected = [norm.forward_cuda(x.flatten(1)).view(x.shape) for norm, x in ((q_norm, q), (k_norm, k))]
    assert all(map(same_bits, norms._queries_and_keys.replacement(q, k, q_norm, k_norm, 256), expected))


@pytest.mark.parametrize("kind", ["block", "channel", "tensor", "static"])
def test_a_norm_quantises_for_the_next_layer(device, kind, new_norm, survey, calls):
    (reader, _), norm = linear_layer(device, 512, 256, kind), new_norm(256)
    (x, residual), bias = randn(device, 2, TOKENS, 256), randn(device, 512)
    expected = norm.forward_cuda(x, residual)
    product = run_linear(reader, expected[0], bias)

    layer = instance("LlamaDecoderLayer", input_layernorm=norm, self_attn=instance(qkv_proj=reader))
    for part in layer.modules():
        norms.adopt(survey, part)
    assert [entry["scales"] for entry in survey.entries] == [kind if kind in ("block", "static") else "row"]
    calls.clear()
    normed, total = norm.forward_cuda(x, residual)
    assert (same_bits(normed, expected[0]), same_bits(total, expected[1])) == (True, True)
    assert same_bits(run_linear(reader, normed[3:], bias), product[3:])  # as a rank's slice
    assert same_bits(run_linear(reader, normed, bias), product)
    assert [op for op, _ in calls] == ["rms_norm", "linear", "gemm"]
    normed.neg_()  # the codes serve only once
    assert same_bits(run_linear(reader, normed), run_linear(reader, normed.clone()))

    other, _ = linear_layer(device, 512, 256, "channel" if kind == "block" else "block")
    normed = norm.forward_cuda(x)
    assert same_bits(run_linear(other, normed), run_linear(other, normed.clone()))


@pytest.mark.parametrize(
    ("name", "kind"),
    [("UnknownDecoderLayer", "block"), ("LlamaDecoderLayer", "bf16")],
)
def test_other_norms_make_no_codes(device, name, kind, new_norm, survey):
    (reader, _), norm = linear_layer(device, 256, 256, kind), new_norm(256)
    norms.adopt(survey, instance(name, input_layernorm=norm, self_attn=instance(qkv_proj=reader)))
    assert not vars(norm.forward_cuda(randn(device, 2, 256)))
