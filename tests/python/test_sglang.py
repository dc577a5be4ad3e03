"""kmint called as SGLang's three call sites call it, in the forms that docs/sglang.md gives."""

import pytest
import torch
from checks import assert_close, assert_product, randn, same_bits

import kmint

HEADS, TOKENS = 16, 33
E4M3 = torch.float8_e4m3fn


def test_the_batch_invariant_matmul(device):
    def matmul_persistent(a, b, bias=None, out_dtype=None):
        return kmint.matmul(a, b, bias, out_dtype)

    hidden, weight, bias = randn(device, TOKENS, 2880), randn(device, 128, 2880), randn(device, 128)
    result = matmul_persistent(hidden, weight.t(), bias=bias)
    assert_product(result, hidden, weight.t(), bias)
    assert same_bits(matmul_persistent(hidden[5:6], weight.t(), bias=bias), result[5:6])
    assert same_bits(matmul_persistent(hidden, weight.t(), bias, torch.float32).bfloat16(), result)
    assert matmul_persistent(hidden[:0], weight.t()).shape == (0, 128)  # an idle rank


@pytest.fixture
def mla(device):
    """DeepSeek's queries without their rotary part, and its key weight with that weight's scale."""
    q_nope = randn(device, TOKENS, HEADS, 192)[..., :128]
    return q_nope, randn(device, HEADS, 512, 128, dtype=E4M3).transpose(1, 2), torch.rand((), device=device)


def test_bmm_fp8_with_sglangs_own_scale(device, mla):
    q_nope, w_kc, w_scale = mla
    q_nope_scale = torch.zeros(4, device=device)[1:2]  # its allocator hands out single floats
    q_nope_scale.copy_(q_nope.abs().max().float() / 448)
    q_nope_val = (q_nope.transpose(0, 1) / q_nope_scale).to(E4M3)
    buffer = torch.zeros(TOKENS, HEADS, 576, device=device, dtype=torch.bfloat16)
    out = buffer[..., :512].transpose(0, 1)
    kmint.bmm_fp8(q_nope_val, w_kc, q_nope_scale, w_scale, torch.bfloat16, out=out)
    assert_product(out, q_nope_val.double() * q_nope_scale, w_kc.double() * w_scale, c=1e-3)
    assert not buffer[..., 512:].any()


def test_bmm_fp8_with_a_scale_per_row_is_batch_invariant(mla):
    q_nope, w_kc, w_scale = mla

    def absorb(q_nope):
        q_nope_val, q_nope_scale = kmint.quantize_fp8(q_nope.transpose(0, 1))
        return kmint.bmm_fp8(q_nope_val, w_kc, q_nope_scale, w_scale, torch.bfloat16)

    result = absorb(q_nope)
    assert_product(result, q_nope.transpose(0, 1), w_kc.double() * w_scale, c=2**-4)  # E4M3's rounding
    assert same_bits(absorb(q_nope[7:8]), result[:, 7:8])


@pytest.mark.parametrize("k", [1, 4])
def test_eagles_draft_tokens(device, k):
    next_token_logits = randn(device, 3, 32064).float()[:, :32000]
    topk_p, topk_index = kmint.softmax_topk(next_token_logits, k)
    expected = torch.softmax(next_token_logits.double(), dim=-1).sort(dim=-1, descending=True, stable=True)
    assert same_bits(topk_index, expected.indices[:, :k])
    torch.testing.assert_close(topk_p.double(), expected.values[:, :k], rtol=1e-5, atol=0)

    # The draft tree then ranks the products along its paths.
    expand_scores = (topk_p[:, :, None] * topk_p[:, None, :]).flatten(1)
    assert_close(kmint.topk(expand_scores, k)[0], expand_scores.topk(k).values)
