"""`torch.compile` in batch-invariant mode."""

import warnings

import pytest
import torch
from checks import randn, same_bits
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import kmint
from kmint._mode import compiler, dispatch


@pytest.fixture(autouse=True)
def _nothing_compiled_or_said(monkeypatch):
    torch._dynamo.reset()
    monkeypatch.setattr(dispatch, "_warned", set())


def test_it_says_once_that_compiled_functions_run_eagerly(device):
    first, second = torch.compile(lambda x: x @ x.T), torch.compile(lambda x: x.T @ x)
    x = randn(device, 8, 16)
    with kmint.batch_invariant(), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        assert same_bits(first(x), kmint.linear(x, x))
        second(x)
        with torch._dynamo.config.patch(error_on_recompile=True):
            first(x)
    assert sum("run their operators eagerly" in str(warning.message) for warning in seen) == 1


def test_compiled_code_calls_a_decorated_function(device, calls):
    @kmint.batch_invariant()
    def score(x):
        return x @ x.T

    x = randn(device, 8, 16)
    result = torch.compile(lambda x: score(x * 2) + 1, backend="aot_eager")(x)
    assert [op for op, _ in calls] == ["gemm"]
    assert same_bits(result, score(x * 2) + 1)
    assert kmint.batch_invariant_ops() == set()


def test_flex_attention_stays_compiled_and_the_rest_is_routed(device, calls, monkeypatch):
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    monkeypatch.setattr(compiler, "FLEX_BACKEND", counter)
    tokens = 4096 if device == "cuda" else 128
    x, weight = randn(device, 1, 8, tokens, 64), randn(device, 64, 64) / 8
    x.requires_grad_(device == "cuda")  # PyTorch has no backward pass for the CPU
    first_key = torch.zeros((), device=device)
    mask = create_block_mask(lambda b, h, q, k: (k <= q) & (k >= first_key), 1, 1, tokens, tokens, device)

    def layer(x, attend):
        return attend(x @ weight, x * 2, x) @ weight

    def flex(*operands):
        return flex_attention(*operands, block_mask=mask)

    compiled = torch.compile(layer)
    with kmint.batch_invariant():
        with pytest.warns(UserWarning, match="compiled flex_attention is left to PyTorch"):
            result = compiled(x, flex)
        assert counter.frame_count == 1
        # On the CPU, the backend runs flex_attention as PyTorch's operators, between these two.
        assert [op for op, _ in (calls if device == "cuda" else (calls[0], calls[-1]))] == ["gemm", "gemm"]
        wanted = layer(x, lambda *operands: kmint.attention(*operands, causal=True))
    assert (result - wanted).float().norm() < 0.02 * wanted.float().norm()
    if device == "cuda":
        found, exact = (torch.autograd.grad(y.sum(), x)[0].float() for y in (result, wanted))
        assert (found - exact).norm() < 0.03 * exact.norm()
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        with kmint.batch_invariant():
            compiled(x, flex)
        assert torch.cuda.max_memory_allocated() - before < 8 * x.nbytes


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_uncompiled_flex_attention_stays_so(device, calls):
    x = randn(device, 1, 2, 16, 8)
    with kmint.batch_invariant():
        flex_attention(x, x * 2, x * 3)
    assert "gemm" in {op for op, _ in calls}
