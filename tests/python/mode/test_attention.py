"""`scaled_dot_product_attention` in batch-invariant mode."""

import warnings

import pytest
import torch
from checks import randn, same_bits
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

import kmint
from kmint._mode import dispatch


def operands(device, head_size=64, tokens=37):
    return [randn(device, 2, heads, tokens, head_size) for heads in (4, 2, 2)]


def causal(query, key, value, **options):
    return scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True, **options)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_it_is_kmints_attention(device, context):
    with context(), kmint.batch_invariant():
        inputs = operands(device)
        assert same_bits(causal(*inputs, scale=0.3), kmint.attention(*inputs, causal=True, scale=0.3))


def test_autocast_and_checkpointing(device):
    inputs = operands(device)
    wide = [x.float().requires_grad_() for x in inputs]
    with kmint.batch_invariant(), torch.autocast(device, torch.bfloat16):
        result = checkpoint(causal, *wide, use_reentrant=False)
        result.sum().backward()
    assert same_bits(result, kmint.attention(*inputs, causal=True))
    assert all(x.grad.shape == x.shape for x in wide)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [150, 3000])
def test_it_is_as_accurate_as_pytorchs(tokens):
    inputs = operands("cuda", 128, tokens)
    exact, stock = causal(*(x.double() for x in inputs)), causal(*inputs)
    with kmint.batch_invariant():
        result = causal(*inputs)
    assert (result - exact).norm() <= 1.05 * (stock - exact).norm()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda device: causal(*operands(device), dropout_p=0.5), "dropout"),
        (lambda device: causal(*operands(device, 264)), "head size"),
    ],
)
def test_what_kmint_lacks_is_pytorchs_after_one_warning(device, monkeypatch, call, words):
    monkeypatch.setattr(dispatch, "_warned", set())
    stock = call(device)
    with kmint.batch_invariant(ops="attention"), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            torch.manual_seed(0)
            assert same_bits(call(device), stock)
    assert [words in str(warning.message) for warning in seen] == [True]


def test_grouped_heads_must_be_asked_for(device):
    with kmint.batch_invariant(), pytest.raises(RuntimeError):
        scaled_dot_product_attention(*operands(device))


def test_causal_lower_right_has_the_bits_of_the_whole_sequence(device):
    query, key, value = operands(device, tokens=150)
    with kmint.batch_invariant():
        mask = causal_lower_right(21, 150)
        result = scaled_dot_product_attention(query[:, :, -21:], key, value, attn_mask=mask, enable_gqa=True)
    assert same_bits(result, kmint.attention(query, key, value, causal=True)[:, :, -21:])


@pytest.mark.parametrize("module", ["encoder", "attention", "attention with weights"])
@torch.no_grad()
def test_pytorchs_own_modules_ignore_padding(device, calls, module):
    layer = torch.nn.TransformerEncoderLayer(128, 2, 256, batch_first=True)
    encoder = torch.nn.TransformerEncoder(layer, 2).to(device, torch.bfloat16).eval()

    def run(x, padding):
        if module == "encoder":
            return encoder(x, src_key_padding_mask=padding)
        return encoder.layers[0].self_attn(x, x, x, padding, need_weights=module != "attention")[0]

    x = randn(device, 3, 150, 128)
    padding = torch.arange(150, device=device) >= torch.tensor([[150], [37], [99]], device=device)
    with kmint.batch_invariant():
        assert same_bits(run(x, padding)[1, :37], run(x[1:2, :37], None)[0])
    assert ("softmax" if module == "attention with weights" else "attention") in {op for op, _ in calls}
    assert torch.backends.mha.get_fastpath_enabled()
