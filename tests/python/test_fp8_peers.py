"""FP8 products have the bits of cuBLASLt's and DeepGEMM's, and the documented worst case."""

import pytest
import torch
from checks import randn, same_bits

import kmint

E4M3 = torch.float8_e4m3fn
SHAPES = [(64, 512, 128), (200, 1024, 1536), (16, 2112, 7168), (4096, 2048, 2048)]

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _hopper_only():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("these are facts about Hopper's accumulator")


def scales(*shape):
    return torch.rand(shape, device="cuda") + 0.5


@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_per_tensor_has_the_bits_of_cublaslt(m, n, k, dtype):
    a, b = randn("cuda", m, k, dtype=E4M3), randn("cuda", n, k, dtype=E4M3).T
    for a_scale, b_scale in ((scales(), scales()), (torch.ones((), device="cuda"),) * 2):
        peer = torch._scaled_mm(a, b, a_scale, b_scale, out_dtype=dtype, use_fast_accum=False)
        ours = kmint.bmm_fp8(a, b, a_scale, b_scale, dtype)
        assert same_bits(ours, peer), f"{(ours != peer).float().mean():.2%} differ with {a_scale:.3f}"


@pytest.mark.parametrize(("m", "n", "k"), SHAPES[1:])
def test_block_scales_have_the_bits_of_deepgemm(m, n, k):
    deep_gemm = pytest.importorskip("deep_gemm")
    a, weight = randn("cuda", m, k, dtype=E4M3), randn("cuda", n, k, dtype=E4M3)
    a_scale, b_scale = scales(k // 128, m).T, scales(-(-n // 128), k // 128)
    peer = torch.empty(m, n, device="cuda", dtype=torch.bfloat16)
    deep_gemm.fp8_gemm_nt((a, a_scale), (weight, b_scale), peer)
    assert same_bits(kmint.bmm_fp8(a, weight.T, a_scale, b_scale, peer.dtype), peer)


def test_the_worst_case_is_nearly_reached_and_not_passed():
    # In each block of 128, one product of 2^14 makes the accumulator drop all that is below 2.
    a, weight = torch.full((8, 4096), 1.875, device="cuda"), torch.ones(16, 4096, device="cuda")
    a[:, ::128], weight[:, ::128] = 256, 64
    one = torch.ones((), device="cuda")
    found = kmint.bmm_fp8(a.to(E4M3), weight.to(E4M3).T, one, one, torch.float32)
    exact = a.double() @ weight.double().T
    c = ((found - exact).abs() / exact).max().item()
    assert 1.4e-2 < c < 136 * 2**-13
