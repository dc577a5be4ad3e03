"""matmul, linear and bmm: shapes, views, errors and gradients."""

import pytest
import torch
from checks import assert_product, randn, same_bits
from torch.autograd import forward_ad

import kmint

K, N = 72, 40

BROADCASTS = [
    ((5, K), (K, N)),
    ((K,), (K, N)),
    ((5, K), (K,)),
    ((K,), (K,)),
    ((2, 5, K), (K, N)),
    ((2, 3, 5, K), (K, N)),
    ((2, 5, K), (K,)),
    ((K,), (2, K, N)),
    ((5, K), (2, K, N)),
    ((1, 5, K), (2, K, N)),
    ((2, 5, K), (1, K, N)),
    ((2, 3, 5, K), (2, 3, K, N)),
    ((2, 1, 5, K), (3, K, N)),
    ((5, K), (2, 3, K, N)),
    ((0, K), (K, N)),
    ((2, 0, K), (K, N)),
    ((1, 5, K), (0, K, N)),
    ((5, K), (K, 0)),
    ((2, 5, 0), (0, N)),
]


@pytest.mark.parametrize(("a_shape", "b_shape"), BROADCASTS, ids=str)
def test_matmul_broadcasts_as_pytorch_does(device, a_shape, b_shape):
    a, b = randn(device, *a_shape), randn(device, *b_shape)
    result = kmint.matmul(a, b)
    assert result.dtype == torch.bfloat16
    assert_product(result, a, b)

    # Every other element of a buffer, with its dimensions in reverse order.
    buffer = torch.full((*result.shape[::-1], 2), 7.0, device=device, dtype=torch.bfloat16)
    out = buffer[..., 0].permute(tuple(range(result.dim()))[::-1])
    assert kmint.matmul(a, b, out=out) is out
    assert same_bits(out, result)
    assert (buffer[..., 1] == 7).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("out_dtype", [None, torch.float32], ids=str)
def test_linear_adds_its_bias_in_fp32(device, dtype, out_dtype):
    x, weight, bias = (randn(device, *shape, dtype=dtype) for shape in ((2, 3, K), (N, K), (N,)))
    result = kmint.linear(x, weight, bias, out_dtype=out_dtype)
    assert result.dtype == (out_dtype or dtype)
    assert_product(result, x, weight.T, bias)
    assert same_bits(kmint.matmul(x, weight.T, bias, out_dtype), result)


def test_linear_takes_the_odd_forms_that_pytorch_does(device):
    x, weight, scalar = randn(device, 3, K), randn(device, N, K), randn(device)
    assert_product(kmint.linear(x[0], weight), x[0], weight.T)
    assert_product(kmint.linear(x, weight[0]), x, weight[0])
    assert_product(kmint.linear(x, weight, scalar), x, weight.T, scalar)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, -1:],
        lambda x: x[:, 1:3],
        lambda x: x.transpose(0, 1),
        lambda x: x[0, :1].expand(4, K),
        lambda x: x[0].T.contiguous().T,
        lambda x: x.view(-1)[1 : 1 + 3 * K].view(3, K),
        lambda x: x._neg_view(),
    ],
    ids=["last", "slice", "transposed", "expanded", "column-major", "unaligned", "lazily negated"],
)
def test_a_view_gives_the_bits_of_its_packed_copy(device, view):
    x, weight = view(randn(device, 3, 8, K)), randn(device, N, K)
    assert same_bits(kmint.linear(x, weight), kmint.linear(x.resolve_neg().contiguous(), weight))


def test_a_row_keeps_its_bits_in_any_batch_and_with_open_shapes(device):
    x, weight = randn(device, 300, K), randn(device, N, K)
    whole = kmint.linear(x, weight)
    assert same_bits(kmint.linear(x[:1], weight), whole[:1])
    assert same_bits(kmint.linear(x, weight, open_shape=True), whole)


@pytest.mark.gpu
def test_open_shapes_load_a_bounded_number_of_kernels():
    before = kmint.stats()["loaded"]
    for size in range(8, 1608, 8):
        kmint.linear(randn("cuda", 16, size), randn("cuda", size + 8, size), open_shape=True)
    assert kmint.stats()["loaded"] - before <= 12


def test_bad_arguments_raise_the_librarys_message(device):
    a, b = randn(device, 64, K), randn(device, 80, N)
    with pytest.raises(ValueError, match=r"a is \[64, 72\] but b is \[80, 40\]; the inner sizes must match"):
        kmint.matmul(a, b)
    with pytest.raises(ValueError, match=r"bias is \[72\]"):
        kmint.matmul(a, b[:K], a[0])
    with pytest.raises(NotImplementedError, match="f16"):
        kmint.matmul(a, b[:K].half())
    with pytest.raises(NotImplementedError, match=r"a is torch\.float64"):
        kmint.matmul(a.double(), b[:K].double())
    with pytest.raises(ValueError, match="overlaps"):
        kmint.matmul(a, b[:K], out=a[:, :N])
    with pytest.raises(ValueError, match="batches must match"):
        kmint.bmm(a.view(2, 32, K), b[:K].expand(3, K, N))


def test_bad_shapes_that_folding_would_hide_are_refused(device):
    x, weight = randn(device, 2, 3, K), randn(device, N, K)
    with pytest.raises(ValueError, match=r"is \[3, 2, 40\]; it must be \[2, 3, 40\]"):
        kmint.linear(x, weight, out=randn(device, 3, 2, N))
    with pytest.raises(ValueError, match=r"must be torch\.float32"):
        kmint.linear(x, weight, out_dtype=torch.float32, out=randn(device, 2, 3, N))
    with pytest.raises(ValueError, match="batches must match"):
        kmint.matmul(x[None], weight.T.expand(3, K, N))
    with pytest.raises(ValueError, match="each needs a dimension"):
        kmint.matmul(x[0, 0, 0], weight)
    with pytest.raises(ValueError, match=r"must be \[N, K\]"):
        kmint.linear(x, weight[None])
    with pytest.raises(ValueError, match="3 dimensions"):
        kmint.bmm(x, weight.T)


@pytest.mark.parametrize(("a_shape", "b_shape"), BROADCASTS[:15], ids=str)
def test_gradients_are_pytorchs(device, a_shape, b_shape):
    shapes = a_shape, b_shape, b_shape[-1:] if len(b_shape) > 1 else ()
    a, b, bias = inputs = [randn(device, *shape, dtype=torch.float32).requires_grad_() for shape in shapes]
    result = kmint.matmul(a, b, bias)
    grad = torch.randn_like(result)
    expected = torch.autograd.grad(a.double() @ b.double() + bias.double(), inputs, grad.double())
    torch.testing.assert_close(torch.autograd.grad(result, inputs, grad), expected, rtol=1e-4, atol=1e-4)


def test_linears_weight_gradient_uses_an_open_shape(device, calls):
    x, weight, bias = (randn(device, *shape).requires_grad_() for shape in ((2, 8, K), (N, K), (N,)))
    grad = randn(device, 16, N)
    kmint.linear(x, weight, bias, out_dtype=torch.float32).backward(grad.view(2, 8, N).float())
    assert calls == [("gemm", False), ("gemm", False), ("gemm", True)]
    assert_product(x.grad.view(16, K), grad, weight)
    assert_product(weight.grad, grad.T, x.view(16, K))
    assert_product(bias.grad, torch.ones(16, device=device), grad)


def test_second_derivatives(device):
    x, weight = (randn(device, size, K, dtype=torch.float32).requires_grad_() for size in (8, N))

    def second(linear):
        (grad,) = torch.autograd.grad(linear(x, weight).square().sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().mean(), weight)[0]

    torch.testing.assert_close(second(kmint.linear), second(torch.nn.functional.linear), rtol=1e-4, atol=1e-2)


def test_out_never_corrupts_a_gradient_silently(device):
    x, weight, out = randn(device, 8, K), randn(device, N, K), randn(device, 8, N)
    scale = torch.ones((), device=device, requires_grad=True)
    loss = (out * scale).sum()
    kmint.linear(x, weight, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(ValueError, match="out= cannot be differentiated"):
        kmint.linear(x, weight.requires_grad_(), out=out)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*deprecated")
def test_forward_mode_is_refused(device):
    x = randn(device, 8, K)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        kmint.linear(forward_ad.make_dual(x, x), x)


def test_inference_mode(device):
    weight = torch.nn.Parameter(randn(device, N, K))
    with torch.inference_mode():
        x, out = randn(device, 8, K), randn(device, 8, N)
        assert_product(kmint.linear(x, weight, out=out), x, weight.T)
