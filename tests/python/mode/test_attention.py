"""`scaled_dot_product_attention` in batch-invariant mode."""

import warnings

import pytest
import torch
from checks import randn, same_bits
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
