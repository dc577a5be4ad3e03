"""A packed weight gives the bits of its expansion, in linear and in moe."""

import pytest
import torch
from checks import randn, same_bits
from four_bit import KINDS, Quantized
from torch.nn import functional

import kmint

BF16, F16 = torch.bfloat16, torch.float16
CASES = [
    *((kind, BF16) for kind in KINDS),
    *((kind, F16) for kind in ("zeros-128", "int4-all", "mxfp4", "nvfp4")),
]


@pytest.mark.parametrize(("kind", "dtype"), CASES, ids=str)
def test_linear_has_the_bits_of_the_expansion(device, kind, dtype):
    k = {0: 1040, 16: 1040, 32: 1056, 64: 1088, 128: 1152}[KINDS[kind][1]]
    weight = Quantized.random(device, kind, 203, k, dtype=dtype)
    x, bias, packed = randn(device, 70, k, dtype=dtype), randn(device, 203, dtype=dtype), weight.packed()
    expected = kmint.linear(x, weight.expanded(dtype), bias)
    for rows in (3, 70):
        assert same_bits(kmint.linear(x[:rows], packed, bias), expected[:rows])
    assert same_bits(kmint.linear(functional.pad(x, (1, 2))[:, 1:-2], packed, bias), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "n", "k", "activation"),
    [
        ("int4-128", 4096, 4096, None),
        ("mxfp4", 5760, 2880, "gpt_oss"),
        ("zeros-128", 28672, 1024, "silu"),
        ("nvfp4", 1272, 8176, None),
        ("int4-all", 1024, 3952, None),
        ("int4-32", 1024, 4096, "gpt_oss"),
    ],
)
def test_a_token_has_the_same_bits_alone_and_among_4096(kind, n, k, activation):
    weight, x, bias = Quantized.random("cuda", kind, n, k), randn("cuda", 4096, k), randn("cuda", n)
    expected, packed = kmint.linear(x, weight.expanded(BF16), bias, act_and_mul=activation), weight.packed()
    for rows in (1, 16, 17, 64, 100, 256, 1000, 4096):
        assert same_bits(kmint.linear(x[-rows:], packed, bias, act_and_mul=activation), expected[-rows:]), (
            rows
        )


@pytest.mark.parametrize(("kind", "dtype"), CASES, ids=str)
def test_every_code_with_extreme_scales(device, kind, dtype):
    """Each row has one scale and one code. The inputs are the identity, so the results are the weights."""
    weight = Quantized.random(device, kind, 4096, 256, dtype=dtype)
    rows = torch.arange(4096, device=device).unsqueeze(1)
    weight.codes[:] = rows % 16
    if weight.format == "int4":
        bits = rows // 16 * 257 - 32768  # every exponent, with both signs
        weight.scales[:] = bits.to(torch.int16).view(dtype)
    else:
        weight.scales.view(torch.uint8)[:] = rows // 16
    x = torch.eye(256, device=device, dtype=dtype)[::37]
    found, expected = (kmint.linear(x, w) for w in (weight.packed(), weight.expanded(dtype)))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    assert expected.isfinite().sum() > expected.numel() / 2


def test_a_scale_for_all_of_k_cannot_overflow_past_its_end(device):
    weight = Quantized.random(device, "int4-all", 8, 80, dtype=F16)
    weight.codes[:], weight.scales[:] = 9, 60000
    x = torch.full((1, 80), 2**-10, device=device, dtype=F16)
    assert same_bits(kmint.linear(x, weight.packed()), kmint.linear(x, weight.expanded(F16)))


@pytest.mark.parametrize("activation", ["gelu", "clamped_silu", "gpt_oss"])
def test_the_gate_has_the_bits_of_its_parts(device, activation):
    packed, x = Quantized.random(device, "mxfp4", 208, 288).packed(), randn(device, 2, 20, 288)
    bias, limit = randn(device, 208), None if activation == "gelu" else 0.7
    expected = kmint.act_and_mul(kmint.linear(x, packed, bias), activation, limit=limit)
    assert same_bits(kmint.linear(x, packed, bias, act_and_mul=activation, limit=limit), expected)


@pytest.mark.parametrize("shape", [(), (1,), (72,)], ids=str)
def test_the_global_scale_multiplies_the_sum(device, shape):
    weight, x, bias = Quantized.random(device, "nvfp4", 72, 256), randn(device, 5, 256), randn(device, 72)
    factor = torch.rand(shape, device=device) + 0.5
    sums = kmint.linear(x, weight.expanded(BF16), out_dtype=torch.float32)
    found = kmint.linear(x, weight.packed(global_scale=factor), bias, out_dtype=torch.float32)
    if device == "cuda":
        assert same_bits(found, sums * factor + bias)
    torch.testing.assert_close(found, sums * factor + bias)


@pytest.mark.parametrize(
    ("kind", "dtype", "hidden", "intermediate", "activation"),
    [
        ("mxfp4", BF16, 2880, 96, "gpt_oss"),
        ("int4-32", BF16, 512, 256, "silu"),
        ("zeros-128", F16, 256, 128, "clamped_silu"),
        ("int4-all", BF16, 208, 128, "silu"),
        ("nvfp4", BF16, 272, 80, "gelu_tanh"),
    ],
    ids=str,
)
def test_moe_has_the_bits_of_the_expansion(device, kind, dtype, hidden, intermediate, activation):
    shapes = (6, 2 * intermediate, hidden), (6, hidden, intermediate)
    weights = [Quantized.random(device, kind, *shape, dtype=dtype) for shape in shapes]
    # Powers of two, so that the expanded weights can hold them.
    factors = 2.0 ** torch.arange(-3, 3, device=device) if kind == "nvfp4" else None
    packed = [weight.packed(global_scale=factors) for weight in weights]
    expanded = [weight.expanded(dtype) for weight in weights]
    if factors is not None:
        expanded = [weight * factors.to(dtype)[:, None, None] for weight in expanded]
    tokens = 700 if device == "cuda" else 5
    x, shares = randn(device, tokens, hidden, dtype=dtype), torch.rand(tokens, 2, device=device)
    experts = (torch.rand(tokens, 2, device=device) ** 2 * 7).int()  # skewed, and some on another rank
    biases = {"gate_up_bias": randn(device, *shapes[0][:2]), "down_bias": randn(device, *shapes[1][:2])}
    expected = kmint.moe(x, *expanded, shares, experts, activation=activation, **biases)
    for rows in (1, 60, tokens):
        found = kmint.moe(x[:rows], *packed, shares[:rows], experts[:rows], activation=activation, **biases)
        assert same_bits(found, expected[:rows]), rows


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("k", [128, 256, 384, 2176, 4096])
def test_packing_takes_at_most_a_twentieth_more(device, kind, k):
    weight = Quantized.random(device, kind, 16, k)
    stored = (
        weight.bytes.nbytes + weight.scales.nbytes + (0 if weight.zeros is None else weight.zeros.numel() / 2)
    )
    assert weight.packed().nbytes <= 1.05 * stored


def test_a_compiled_function_takes_a_packed_weight(device):
    packed, x = Quantized.random(device, "int4-32", 64, 128).packed(), randn(device, 3, 128)
    compiled = torch.compile(lambda x: kmint.linear(x, packed), fullgraph=True, backend="aot_eager")
    assert same_bits(compiled(x), kmint.linear(x, packed))


def test_a_gradient_is_refused(device):
    packed, x = Quantized.random(device, "int4-32", 64, 128).packed(), randn(device, 3, 128).requires_grad_()
    with pytest.raises(NotImplementedError, match="linear: a backward pass reached its result"):
        kmint.linear(x, packed).sum().backward()


def test_bad_weights_are_refused_with_the_rule(device):
    weight = Quantized.random(device, "int4-32", 24, 384)
    codes, scales = weight.bytes, weight.scales
    for message, arguments, options in [
        ("must hold whole groups", (codes, scales[:, :5]), {}),
        ("a group is 96 of K.*whole groups", (codes, scales[:, :4]), {}),
        ("multiple of 16", (codes[:, :20], scales[:, :1]), {}),
        ("must be \\[N, K / 2\\]", (codes, scales.T), {}),
        ("for int4 it must be bf16 or f16", (codes, scales.float()), {}),
        ("from 0 to 15", (codes, scales), {"zeros": torch.full_like(scales, 16)}),
        ("they must match", (codes, scales), {"zeros": torch.zeros_like(scales)[:, :2]}),
        ("int4 has none", (codes, scales), {"global_scale": 2.0}),
        ("must be float8_e8m0fnu or uint8", (codes, scales), {"format": "mxfp4"}),
        ("in nvfp4 it must be 16", (codes, codes[:, :12]), {"format": "nvfp4"}),
        (
            "must be \\[\\] or \\[24\\]",
            (codes, codes[:, :24]),
            {"format": "nvfp4", "global_scale": scales[0]},
        ),
        ("must be one of", (codes, scales), {"format": "nf4"}),
    ]:
        with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
            kmint.pack_weight(*arguments, **{"format": "int4", **options})


def test_bad_calls_are_refused_with_the_rule(device):
    packed, x = Quantized.random(device, "int4-32", 24, 96).packed(), randn(device, 3, 96)
    with pytest.raises(NotImplementedError, match="scales of weight are bf16 but the input is f16"):
        kmint.linear(x.half(), packed)
    with pytest.raises(ValueError, match="x is \\[3, 128\\]"):
        kmint.linear(randn(device, 3, 128), packed)
    with pytest.raises(ValueError, match="multiple of 16"):
        kmint.linear(x, packed, act_and_mul="silu")
    with pytest.raises(ValueError, match="holds its own scales"):
        kmint.linear(x, packed, weight_scale=1.0)

    gate_up, down = (Quantized.random(device, "int4-32", 2, *shape) for shape in ((128, 96), (96, 64)))
    choices = torch.ones(3, 1, device=device), torch.zeros(3, 1, device=device, dtype=torch.int32)
    for message, other in [
        ("both or neither", down.expanded(BF16)),
        ("differ in format", Quantized.random(device, "zeros-32", 2, 96, 64).packed()),
        ("differ in format", Quantized.random(device, "int4-all", 2, 96, 64).packed()),
        ("\\[E, h, I\\]", Quantized.random(device, "int4-32", 2, 96, 32).packed()),
    ]:
        with pytest.raises(ValueError, match=message):
            kmint.moe(x, gate_up.packed(), other, *choices)
