"""bmm_fp8 and quantize_fp8."""

import pytest
import torch
from checks import assert_product, randn, same_bits

import kmint

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
M, N, K = 5, 200, 272


def scales(device, *shape):
    return torch.rand(shape, device=device) + 0.5


@pytest.mark.parametrize(("a_dtype", "out_dtype"), [(E4M3, torch.bfloat16), (E5M2, torch.float32)], ids=str)
@pytest.mark.parametrize(("a_shape", "b_shape"), [((), (1,)), ((2, M, 1), (1, N))], ids=["tensor", "row"])
def test_scales_per_tensor_and_row(device, a_dtype, out_dtype, a_shape, b_shape):
    a, b = randn(device, 2, M, K, dtype=a_dtype), randn(device, 2, N, K, dtype=E4M3).mT
    a_scale, b_scale = scales(device, *a_shape), scales(device, *b_shape)
    result = kmint.bmm_fp8(a, b, a_scale, b_scale, out_dtype)
    assert result.dtype == out_dtype
    assert_product(result, a.double() * a_scale, b.double() * b_scale, c=1e-3)


def test_a_block_scaled_linear_layer(device):
    x, weight, bias = randn(device, M, K), randn(device, N, K, dtype=E4M3), randn(device, N)
    weight_scale = scales(device, 2, 3)
    codes, scale = kmint.quantize_fp8(x, group_size=128)
    out = torch.empty(M, N + 8, device=device)[:, :N]
    assert kmint.bmm_fp8(codes, weight.T, scale, weight_scale, torch.float32, out, bias=bias) is out
    a = codes.double() * scale.repeat_interleave(128, 1)[:, :K]
    b = weight.double() * weight_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[:N, :K]
    assert_product(out, a, b.T, bias, c=1e-3)


def test_transposed_block_scales_of_a_square_layer_are_refused_unless_named(device):
    a, weight = randn(device, M, 512, dtype=E4M3), randn(device, 512, 512, dtype=E4M3)
    a_scale, weight_scale = scales(device, M, 4), scales(device, 4, 4)
    expected = kmint.bmm_fp8(a, weight.T, a_scale, weight_scale, torch.float32)
    wide = weight.double() * weight_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
    assert_product(expected, a.double() * a_scale.repeat_interleave(128, 1), wide.T, c=1e-3)
    with pytest.raises(ValueError, match="set b_scale_layout"):
        kmint.bmm_fp8(a, weight.T, a_scale, weight_scale.T, torch.float32)
    for layout, scale in (("kn", weight_scale.T), ("nk", weight_scale.T.contiguous().T)):
        assert same_bits(
            kmint.bmm_fp8(a, weight.T, a_scale, scale, torch.float32, b_scale_layout=layout), expected
        )


def test_a_checkpoints_bf16_scales_per_channel(device):
    a, weight = randn(device, M, K, dtype=E4M3), randn(device, N, K, dtype=E4M3)
    a_scale, weight_scale = scales(device, M, 1), scales(device, N, 1).bfloat16()
    result = kmint.bmm_fp8(a, weight.T, a_scale, weight_scale, torch.float32)
    assert_product(result, a.double() * a_scale, (weight.double() * weight_scale.double()).T, c=1e-3)


@pytest.mark.parametrize("shape", [(K,), (M, K), (2, M, K), (2, 2, M, K)], ids=str)
@pytest.mark.parametrize(("group_size", "dtype"), [(None, None), (128, E5M2)], ids=["row", "group"])
def test_quantize(device, shape, group_size, dtype):
    x = randn(device, *shape[::-1]).permute(tuple(range(len(shape)))[::-1])
    codes, scale = kmint.quantize_fp8(x, group_size=group_size, dtype=dtype)
    assert codes.dtype == (dtype or E4M3)
    groups = x.cpu().float().split(group_size or K, -1)
    expected = [group.abs().amax(-1, keepdim=True) / torch.finfo(codes.dtype).max for group in groups]
    assert same_bits(scale.cpu(), torch.cat(expected, -1))
    divided = [group / divisor for group, divisor in zip(groups, expected, strict=True)]
    assert same_bits(codes.cpu(), torch.cat(divided, -1).to(codes.dtype))

    out = torch.empty_like(x, dtype=codes.dtype), torch.empty_like(scale)
    kmint.quantize_fp8(x, group_size=group_size, out=out)
    assert same_bits(out[0], codes)
    assert same_bits(out[1], scale)


def test_bad_arguments(device):
    a, b = randn(device, M, K, dtype=E4M3), randn(device, K, N, dtype=E4M3)
    one = scales(device)
    with pytest.raises(ValueError, match=r"a_scale is \[7\].*per tensor.*per row.*per block"):
        kmint.bmm_fp8(a, b, scales(device, 7), one, torch.bfloat16)
    with pytest.raises(ValueError, match="2 or 3 dimensions"):
        kmint.bmm_fp8(a[0], b, one, one, torch.bfloat16)
    with pytest.raises(ValueError, match="group_size is 64"):
        kmint.quantize_fp8(randn(device, M, K), group_size=64)
