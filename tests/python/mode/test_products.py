"""Dense products in batch-invariant mode."""

import pytest
import torch
from checks import assert_product, randn, same_bits
from torch.nn import functional

import kmint
from kmint._mode import products
from kmint._mode.shapes import ShapeBudget

M, N, K = 6, 40, 72
F32 = torch.float32


def operands(device, op):
    batch = (2,) if "bmm" in op else ()
    return randn(device, *batch, M, K), randn(device, *batch, K, N)


def in_every_form(op, *args, **keywords):
    """Calls aten's plain, out, dtype and dtype_out overloads, and returns a BF16 and an FP32 result."""
    overloads = getattr(torch.ops.aten, op)
    with kmint.batch_invariant():
        plain, wide = overloads.default(*args, **keywords), overloads.dtype(*args, F32, **keywords)
        out, wide_out = plain.new_empty(0), torch.empty_like(wide)
        overloads.out(*args, out=out, **keywords)
        overloads.dtype_out(*args, F32, out=wide_out, **keywords)
    assert (plain.dtype, wide.dtype) == (torch.bfloat16, F32)
    assert same_bits(out, plain)
    assert same_bits(wide_out, wide)
    return plain, wide


@pytest.mark.parametrize("op", ["mm", "bmm"])
def test_products(device, calls, op):
    a, b = operands(device, op)
    for result in in_every_form(op, a, b):
        assert_product(result, a, b)
    assert calls == [("gemm", op == "bmm")] * 4


@pytest.mark.parametrize("op", ["addmm", "baddbmm"])
@pytest.mark.parametrize("term_shape", [(N,), (M, N), (M, 1), ()], ids=str)
@pytest.mark.parametrize(("alpha", "beta"), [(1, 1), (0.5, -2), (3, 0)])
def test_sums(device, calls, op, term_shape, alpha, beta):
    (a, b), term = operands(device, op), randn(device, *term_shape)
    given = term if beta else torch.full_like(term, torch.nan)
    results = in_every_form(op, given, a, b, alpha=alpha, beta=beta)
    for result in results:
        assert_product(result, a.double() * alpha, b, term.double() * beta)
    updated = given.expand_as(results[0]).clone()
    with kmint.batch_invariant():
        getattr(updated, f"{op}_")(a, b, alpha=alpha, beta=beta)
    assert same_bits(updated, results[0])
    assert len(calls) == 5


def test_vectors(device, calls):
    a, vector, term = randn(device, M, K), randn(device, K), randn(device, M)
    with kmint.batch_invariant():
        column, number, total = a @ vector, a[0] @ vector, torch.addmv(term, a, vector, beta=2)
        in_place = term.clone().addmv_(a, vector, beta=2)
    assert len(calls) == 4
    assert_product(column, a, vector)
    assert same_bits(number, column[0])
    assert_product(total, a, vector, 2 * term)
    assert same_bits(in_place, total)


def test_a_long_dot_is_a_sum(device, calls):
    a, b = randn(device, 2, 2 * 70001, dtype=torch.float32)[:, ::2]
    with kmint.batch_invariant():
        number = a @ b
        assert same_bits(torch.dot(a.clone(), b.clone()), number)
    assert {op for op, _ in calls} == {"row_sum"}
    assert_product(number, a, b, c=20 * 2**-24)  # a tree of 17 levels


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_a_bias_rounds_once_whatever_the_inputs_layout(device, context):
    hidden, weight, bias = randn(device, 4, 3, K), randn(device, N, K), randn(device, N)
    with context(), kmint.batch_invariant():
        together = functional.linear(hidden[:, -1:], weight, bias)
        alone = functional.linear(hidden[:1, -1:], weight, bias)
    assert same_bits(together[:1], alone)
    assert same_bits(together, kmint.linear(hidden[:, -1:], weight, bias))


def test_backward_passes_use_open_shapes(device, calls):
    layer, x = torch.nn.Linear(K, N, device=device), randn(device, M, K, dtype=F32).requires_grad_()
    inputs = [x, *layer.parameters()]
    expected = torch.autograd.grad(layer(x).log_softmax(-1).mean(), inputs)
    with kmint.batch_invariant():
        result = torch.autograd.grad(layer(x).log_softmax(-1).mean(), inputs)
    torch.testing.assert_close(result, expected)
    assert [is_open for op, is_open in calls if op == "gemm"] == [False, True, True]


def test_sizes_that_keep_changing_move_to_open_shapes(device, calls, monkeypatch):
    monkeypatch.setattr(products, "_LAYERS", ShapeBudget(2))
    with kmint.batch_invariant():
        for n in (N, 48, 56, 64, N):
            torch.mm(randn(device, M, K), randn(device, K, n))
    assert [is_open for _, is_open in calls] == [False, False, True, True, False]


def test_a_linear_layer_has_the_same_bits_with_and_without_gradients(device, calls):
    x, weight, bias = randn(device, 2, 3, 4, K), randn(device, N, K), randn(device, N)
    with kmint.batch_invariant():
        for term in (None, bias):
            served = functional.linear(x, weight, term)
            trained = functional.linear(x.clone().requires_grad_(), weight, term)
            assert trained.requires_grad
            assert same_bits(served, trained)
    assert len(calls) == 4


def test_a_product_with_one_column_has_the_bits_of_a_wider_one(device):
    a, b = operands(device, "bmm")
    with kmint.batch_invariant():
        column, whole = torch.bmm(a, b[..., :1]), torch.bmm(a, b)
    assert column.is_contiguous()
    assert same_bits(column, whole[..., :1])


def test_an_alpha_of_zero_ignores_the_product_as_pytorch_does(device):
    a, b, term = (
        torch.full((M, K), torch.nan, device=device),
        torch.ones(K, N, device=device),
        torch.ones(1, device=device),
    )

    def results():
        return [
            torch.addmm(term, a, b, alpha=0, beta=2),
            torch.baddbmm(term, a[None], b[None], alpha=0, beta=2),
            torch.addmv(term, a, b[:, 0], alpha=0, beta=2),
        ]

    stock = results()
    with kmint.batch_invariant():
        torch.testing.assert_close(results(), stock, equal_nan=True)


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_negated_views(device, context):
    values = torch.randn(K, K, dtype=torch.complex64, device=device)

    def results(x, out):
        products = (
            x @ x,
            x[None] @ x[None],
            x @ x[0],
            x[0] @ x[1],
            torch.addmm(x[0], x, x),
            torch.mm(x, x, out=out),
        )
        return *products, functional.linear(x, x, x[0]), x.mean(-1), x.sum(0), x.log_softmax(-1)

    with context(), kmint.batch_invariant():
        negated = values.conj().imag
        assert negated.is_neg()
        found = results(negated, torch.empty_like(values).conj().imag)
        wanted = results(-values.imag, torch.empty_like(values.imag))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def test_out_may_be_an_input(device):
    a, b = randn(device, K, K), randn(device, K, K)
    wanted = kmint.matmul(a, b)
    with kmint.batch_invariant():
        assert same_bits(torch.mm(a, b, out=a), wanted)


def test_sparse_weights_and_fp64_are_left_to_pytorch(device, calls):
    x, weight = randn(device, M, K, dtype=F32), randn(device, N, K, dtype=F32)
    wanted = functional.linear(x.double(), weight.double())
    with kmint.batch_invariant():
        assert same_bits(functional.linear(x.double(), weight.double()), wanted)
        sparse = functional.linear(x, weight.to_sparse())
    assert calls == []
    torch.testing.assert_close(sparse, wanted.float(), rtol=1e-4, atol=1e-4)


BAD_CALLS = {
    "ranks": lambda a, b: torch.mm(a[None], b),
    "inner sizes": lambda a, b: torch.mm(a, a),
    "batches": lambda a, b: torch.bmm(a[None], b.expand(2, K, N)),
    "dtypes": lambda a, b: torch.mm(a, b.float()),
    "FP64 second": lambda a, b: torch.mm(a, b.double()),
    "out's dtype": lambda a, b: torch.mm(a, b, out=a.new_empty(M, N, dtype=F32)),
    "term's shape": lambda a, b: torch.addmm(a[0], a, b),
    "in place": lambda a, b: b[0].clone().addmm_(a, b),
    "linear's sizes": lambda a, b: functional.linear(a, b),
    "linear's dtypes": lambda a, b: functional.linear(a, b.T.float()),
    "linear's bias": lambda a, b: functional.linear(a, b.T, a[0]),
    "dimension": lambda a, b: a.mean(2),
    "dimension twice": lambda a, b: a.sum((1, -1)),
    "softmax's dimension": lambda a, b: a.softmax(-3),
    "cumsum's dimension": lambda a, b: a.cumsum(2),
    "mean of integers": lambda a, b: a.long().mean(-1),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_call_raises_what_pytorch_raises(device, name):
    a, b = operands(device, "mm")
    with pytest.raises((RuntimeError, IndexError)) as stock:
        BAD_CALLS[name](a, b)
    with kmint.batch_invariant(), pytest.raises(stock.type) as routed:
        BAD_CALLS[name](a, b)
    assert routed.type is stock.type


def test_a_call_that_only_kmint_refuses_never_falls_back(device, monkeypatch):
    def refuse(**_):
        raise ValueError("a bad setting")

    monkeypatch.setitem(kmint._native.OPS, "gemm", refuse)
    with kmint.batch_invariant(), pytest.raises(ValueError, match="a bad setting"):
        torch.mm(*operands(device, "mm"))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(("m", "k", "n"), [(4, 4, 4), (16, 16, 16), (7, 3, 3), (20, 31, 29)])
def test_many_tiny_products_have_the_bits_of_a_few(dtype, m, k, n):
    """The two take different kernels, and on Hopper different instructions."""
    a, b = (
        (
            torch.randn(5000, *shape, device="cuda")
            * 2.0 ** torch.randint(-20, 4, (5000, *shape), device="cuda")
        ).to(dtype)
        for shape in ((m, k), (k, n))
    )
    bias = randn("cuda", n, dtype=dtype)
    with kmint.batch_invariant():
        for product in (
            lambda a, b: torch.bmm(a, b, torch.float32) if dtype != torch.float32 else torch.bmm(a, b),
            lambda a, _: torch.nn.functional.linear(a, b[0].T, bias),
        ):
            few = [product(*parts) for parts in zip(a.split(200), b.split(200), strict=True)]
            assert same_bits(product(a, b), torch.cat(few))
