"""Each converter reads a weight back from its checkpoint's layout."""

from pathlib import Path

import pytest
import torch
from checks import same_bits
from four_bit import Quantized

import kmint
from kmint import checkpoints

BF16, F16, N, K = torch.bfloat16, torch.float16, 48, 256


def words(nibbles, dim, order=range(8)):
    """Each eight along `dim` as an int32, whose nibble i is the order[i]-th of them."""
    eights = nibbles.long().movedim(dim, -1).unflatten(-1, (-1, 8))
    packed = sum(eights[..., source] << 4 * i for i, source in enumerate(order))
    return packed.to(torch.int32).movedim(-1, dim).contiguous()


def assert_holds(packed, expected):
    assert packed.shape == expected.shape
    identity = torch.eye(K, device=expected.device, dtype=expected.dtype)
    assert torch.equal(kmint.linear(identity, packed).T, expected)


@pytest.mark.parametrize(("version", "stored_less"), [("gptq", 1), ("gptq_v2", 0)])
@pytest.mark.parametrize("kind", ["int4-128", "zeros-32", "zeros-all"])
def test_gptq(device, kind, version, stored_less):
    weight = Quantized.random(device, kind, N, K, dtype=F16)
    zeros = torch.full_like(weight.scales, 8).long() if weight.zeros is None else weight.zeros.long()
    g_idx = torch.arange(K, device=device) // (K // zeros.shape[1])
    tensors = words(weight.codes.T, 0), weight.scales.T, words((zeros.T - stored_less) % 16, 1), g_idx + 5
    packed = checkpoints.from_gptq(*tensors, checkpoint_format=version)
    assert packed.has_zeros == (weight.zeros is not None)
    assert_holds(packed, weight.expanded(F16))


def test_awq_in_a_bf16_model(device):
    weight, order = Quantized.random(device, "zeros-128", N, K, dtype=F16), [0, 2, 4, 6, 1, 3, 5, 7]
    tensors = words(weight.codes.T, 1, order), weight.scales.T, words(weight.zeros.T, 1, order)
    weight.scales = weight.scales.to(BF16)
    assert_holds(checkpoints.from_awq(*tensors, dtype=BF16), weight.expanded(BF16))


@pytest.mark.parametrize("kind", ["int4-32", "zeros-128", "mxfp4", "nvfp4"])
def test_compressed_tensors(device, kind):
    weight = Quantized.random(device, kind, N, K)
    codes = words(weight.codes, 1) if weight.format == "int4" else weight.bytes
    zeros = None if weight.zeros is None else words(weight.zeros, 0)
    divisor = torch.tensor([4.0], device=device) if kind == "nvfp4" else None
    packed = checkpoints.from_compressed_tensors(codes, weight.scales, zeros, divisor)
    assert_holds(packed, weight.expanded(BF16) / (1 if divisor is None else 4))


@pytest.mark.gpu
def test_experts_are_packed_as_each_would_be_alone():
    weight, order = Quantized.random("cuda", "zeros-32", 3, N, K), [0, 2, 4, 6, 1, 3, 5, 7]
    codes, scales, zeros = weight.codes.mT, weight.scales.mT, weight.zeros.mT
    for packed in (
        checkpoints.from_gptq(words(codes, 1), scales, words(zeros, 2), checkpoint_format="gptq_v2"),
        checkpoints.from_awq(words(codes, 2, order), scales, words(zeros, 2, order)),
        checkpoints.from_compressed_tensors(words(codes.mT, 2), scales.mT, words(zeros.mT, 1)),
    ):
        for i in range(3):
            alone = kmint.pack_weight(weight.bytes[i], weight.scales[i], format="int4", zeros=weight.zeros[i])
            assert same_bits(packed.data[i], alone.data)


def test_gpt_oss(device):
    weight = Quantized.random(device, "mxfp4", N, K)
    packed = checkpoints.from_gpt_oss(weight.bytes.view(N, K // 32, 16), weight.scales)
    assert_holds(packed, weight.expanded(BF16))


def from_modelopt(weight, weight_scale, weight_scale_2):
    return kmint.pack_weight(weight, weight_scale, format="nvfp4", global_scale=weight_scale_2)


LIBRARIES = {
    "auto-gptq": checkpoints.from_gptq,
    "autoawq": checkpoints.from_awq,
    "compressed-tensors int4": checkpoints.from_compressed_tensors,
    "compressed-tensors mxfp4": checkpoints.from_compressed_tensors,
    "compressed-tensors nvfp4": checkpoints.from_compressed_tensors,
    "modelopt": from_modelopt,
    "transformers gpt-oss": checkpoints.from_gpt_oss,
}


@pytest.mark.parametrize("library", LIBRARIES)
def test_what_a_formats_own_library_packed(device, library):
    """The file holds random weights, and what AutoGPTQ 0.7.1, AutoAWQ 0.2.9, compressed-tensors 0.21.0 and
    ModelOpt 0.49.0 packed them into. For gpt-oss, it holds what transformers 5.17.0 expanded."""
    saved = torch.load(Path(__file__).with_name("library_checkpoints.pt"), device, weights_only=True)
    tensors, weight = saved[library]
    assert_holds(LIBRARIES[library](*tensors), weight)


def test_act_order_and_cut_groups_are_refused(device):
    weight = Quantized.random(device, "int4-32", N, K)
    in_order = torch.arange(K, device=device) // 32
    with pytest.raises(NotImplementedError, match="act-order"):
        checkpoints.from_gptq(words(weight.codes.T, 0), weight.scales.T, g_idx=in_order.flip(0))
    with pytest.raises(NotImplementedError, match="act-order"):
        checkpoints.from_compressed_tensors(
            words(weight.codes, 1), weight.scales, weight_g_idx=in_order.roll(1)
        )
    with pytest.raises(ValueError, match="whole groups"):
        checkpoints.from_gptq(words(weight.codes.T[16:144], 0), weight.scales.T[:4], g_idx=in_order[16:144])
    with pytest.raises(ValueError, match="whole groups"):
        checkpoints.from_gptq(words(weight.codes.T[:80], 0), weight.scales.T[:3])
