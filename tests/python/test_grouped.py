"""grouped_matmul against the dense product, bit for bit, and its gradients against FP64."""

import itertools

import pytest
import torch
from checks import same_bits
from experts import dense, item, quantized, weight_and_scale

import kmint

KINDS = [torch.bfloat16, torch.float16, "tensor", "row", "block"]
# Empty groups at both ends and between, one row, and counts on both sides of every tile's height.
COUNTS = [0, 1, 7, 0, 0, 16, 17, 33, 64, 65, 129, 161, 193, 700, 2, 0]


def ints(values, device="cuda"):
    return torch.tensor(values, dtype=torch.int32, device=device)


def expect_dense_bits(
    kind, counts, n, k, *, masked=False, layout=None, activation=None, dtype=None, **options
):
    """Runs one grouped product into a buffer of NaN, which must stay wherever no group has a row."""
    half = kind if isinstance(kind, torch.dtype) else torch.bfloat16
    dtype, experts = dtype or half, len(counts)
    weight, scale = weight_and_scale(experts, n, k, kind, "cuda")
    bias = torch.randn(experts, n, device="cuda").to(half)
    shape = (experts, max(counts) + 3) if masked else (sum(counts) + 3,)
    a, a_scale = quantized(torch.randn(*shape, k, device="cuda").to(half), kind)
    ends = list(itertools.accumulate(counts))
    spans = [
        (e, slice(count)) if masked else slice(ends[e] - count, ends[e]) for e, count in enumerate(counts)
    ]

    wanted = torch.full((*shape, n // 2 if activation else n), torch.nan, dtype=dtype, device="cuda")
    out = wanted.clone()
    for e, span in enumerate(spans):
        product = dense(a[span], item(a_scale, span), weight[e], item(scale, e), bias[e], dtype)
        wanted[span] = kmint.act_and_mul(product, activation) if activation else product
    a, b, out = layout(a, weight.mT, out) if layout else (a, weight.mT, out)
    rows = {"counts": ints(counts)} if masked else {"offsets": ints(ends)}
    kmint.grouped_matmul(
        a, b, bias=bias, a_scale=a_scale, b_scale=scale, out=out, act_and_mul=activation, **rows, **options
    )
    assert same_bits(out, wanted), (
        f"{(out != wanted).logical_xor(wanted.isnan()).nonzero()[:4].tolist()} differ"
    )


@pytest.mark.gpu
@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_kernel_has_the_dense_bits(kind, activation):
    # The hint picks the kernel, and must not matter to the result.
    for hint in (8, 16, 64, 256, 512, 1024, 2048, 8192):
        expect_dense_bits(
            kind, COUNTS, 1280, 400, masked=hint > 1024, activation=activation, expected_rows=hint
        )
        expect_dense_bits(
            kind, COUNTS, 1280, 400, masked=hint <= 1024, activation=activation, expected_rows=hint
        )


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [torch.bfloat16, "row", "block"])
@pytest.mark.parametrize(("n", "k"), [(1000, 128), (200, 1024), (77, 272)])
def test_tails_and_few_rows(kind, n, k):
    expect_dense_bits(kind, COUNTS, n, k, dtype=torch.float32)
    expect_dense_bits(kind, [0, 2, 1], n, k)


def shifted(x):
    """The same values from an odd address, with an odd row stride."""
    return x.new_empty(*x.shape[:-1], x.shape[-1] + 1)[..., 1:].copy_(x)


LAYOUTS = {
    "odd a": lambda a, b, out: (shifted(a), b, out),
    "odd out": lambda a, b, out: (a, b, shifted(out)),
    "column-major a": lambda a, b, out: (a.mT.contiguous().mT, b, out),
    "row-major b": lambda a, b, out: (a, b.contiguous(), out),
}


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", [torch.bfloat16, "block"])
def test_layouts(kind, layout):
    expect_dense_bits(kind, COUNTS, 512, 384, layout=LAYOUTS[layout])
    expect_dense_bits(kind, COUNTS, 512, 384, layout=LAYOUTS[layout], expected_rows=8)
    expect_dense_bits(kind, COUNTS, 512, 384, layout=LAYOUTS[layout], masked=True, activation="gelu_tanh")
    expect_dense_bits(kind, COUNTS, 512, 384, layout=LAYOUTS[layout], activation="gpt_oss")


@pytest.mark.gpu
def test_many_experts_and_a_group_of_several_bands():
    expect_dense_bits(torch.bfloat16, [index % 5 for index in range(1024)], 64, 64)
    for masked in False, True:  # the unaligned kernel reads the counts 256 at a time
        counts = [index % 5 for index in range(600)]
        expect_dense_bits(torch.bfloat16, counts, 64, 64, layout=LAYOUTS["odd a"], masked=masked)
    expect_dense_bits(torch.bfloat16, [3, 9001, 5], 520, 64)


def test_counts_out_of_range_are_clamped(device):
    a, b = torch.randn(40, 64, device=device).bfloat16(), torch.randn(5, 64, 32, device=device).bfloat16()
    wild = kmint.grouped_matmul(a, b, offsets=ints([-7, 20, 5, 2**31 - 1, 30], device))
    assert same_bits(wild, kmint.grouped_matmul(a, b, offsets=ints([0, 20, 20, 40, 40], device)))

    wider = torch.tensor([-(2**40) + 9, 20, 5, 2**32, 30], device=device)
    assert same_bits(wild, kmint.grouped_matmul(a, b, offsets=wider))

    def masked(counts):
        out = a.new_zeros(5, 8, 32)
        return kmint.grouped_matmul(a.view(5, 8, 64), b, counts=ints(counts, device), out=out)

    assert same_bits(masked([-1, 9, 3, 2**31 - 1, -(2**31)]), masked([0, 8, 3, 8, 0]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("masked", [False, True])
def test_gradients(device, dtype, masked):
    counts, n, k = [5, 0, 21, 9], 44, 72
    ends = list(itertools.accumulate(counts))
    spans = [
        (e, slice(count)) if masked else slice(ends[e] - count, ends[e]) for e, count in enumerate(counts)
    ]
    a = torch.full((4, 24, k) if masked else (38, k), torch.nan, device=device, dtype=dtype)
    for span in spans:
        a[span] = torch.randn_like(a[span])
    inputs = [a, *(torch.randn(shape, device=device).to(dtype) for shape in ((4, k, n), (4, n)))]
    a, b, bias = (tensor.requires_grad_() for tensor in inputs)
    wide_a, wide_b, wide_bias = wide = [tensor.detach().double().requires_grad_() for tensor in inputs]

    rows = {"counts": ints(counts, device)} if masked else {"offsets": ints(ends, device)}
    out = kmint.grouped_matmul(a, b, bias=bias, **rows)
    grad = torch.full_like(out, torch.nan)
    for e, span in enumerate(spans):
        grad[span] = torch.randn_like(grad[span])
        (wide_a[span] @ wide_b[e] + wide_bias[e]).backward(grad[span].double())
    out.backward(grad)
    for found, exact in zip(inputs, wide, strict=True):
        torch.testing.assert_close(found.grad.double(), exact.grad, rtol=torch.finfo(dtype).eps, atol=1e-4)


def test_refusals(device):
    a, b = torch.zeros(8, 256, device=device).bfloat16(), torch.zeros(2, 256, 256, device=device).bfloat16()
    offsets = ints([4, 8], device)
    with pytest.raises(ValueError, match="both missing"):
        kmint.grouped_matmul(a, b)
    with pytest.raises(ValueError, match=r"with counts, a must be \[E, M, K\]"):
        kmint.grouped_matmul(a, b, counts=offsets)
    with pytest.raises(ValueError, match=r"offsets is \[1\].*it must be \[2\]"):
        kmint.grouped_matmul(a, b, offsets=offsets[:1])
    with pytest.raises(NotImplementedError, match="offsets is f32"):
        kmint.grouped_matmul(a, b, offsets=offsets.float())
    a8, b8 = a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn).mT
    a_scale, b_scale = torch.ones(8, 2, device=device), torch.ones(2, 2, 2, device=device)
    with pytest.raises(ValueError, match="or that transposed"):
        kmint.grouped_matmul(a8, b8, offsets=offsets, a_scale=a_scale, b_scale=b_scale.mT)
    with pytest.raises(ValueError, match=r"last size of ceil\(K / 128\)"):
        kmint.grouped_matmul(a8, b8, offsets=offsets, a_scale=a_scale[:, :1], b_scale=b_scale)
