"""Batch-invariant mode: what it routes, and how it switches."""

import pytest
import torch
from checks import assert_close, assert_product, randn, same_bits
from torch.nn import functional

import kmint

M, N, K = 6, 40, 72
ALL = {"mm", "addmm", "bmm", "log_softmax", "mean"}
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


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
def test_a_bias_rounds_once_whatever_the_inputs_layout(device, context):
    hidden, weight, bias = randn(device, 4, 3, K), randn(device, N, K), randn(device, N)
    with context(), kmint.batch_invariant():
        together = functional.linear(hidden[:, -1:], weight, bias)
        alone = functional.linear(hidden[:1, -1:], weight, bias)
    assert same_bits(together[:1], alone)
    assert same_bits(together, kmint.linear(hidden[:, -1:], weight, bias))


@pytest.mark.parametrize(("shape", "dim"), [((3, 50), -1), ((2, 50, 3), 1), ((50, 2), 0), ((), 0)], ids=str)
def test_log_softmax(device, calls, shape, dim):
    x = randn(device, *shape, dtype=torch.float16)
    with kmint.batch_invariant():
        result, wide = x.log_softmax(dim), torch._log_softmax(x, dim, True)
        out = torch._log_softmax(x, dim, False, out=x.new_empty(0))
    assert [op for op, _ in calls] == ["log_softmax"] * 3
    assert (result.dtype, wide.dtype, result.is_contiguous()) == (torch.float16, F32, True)
    assert_close(result, x.double().log_softmax(dim))
    assert_close(wide, x.double().log_softmax(dim))
    assert same_bits(out, result)


@pytest.mark.parametrize("dim", [-1, 0, (0, 2), (-1, 1), None], ids=str)
@pytest.mark.parametrize(("keepdim", "dtype"), [(False, None), (True, F32)], ids=str)
def test_mean(device, calls, dim, keepdim, dtype):
    x = randn(device, 3, 4, 50)
    with kmint.batch_invariant():
        result = x.mean(dim, keepdim, dtype=dtype)
        out = torch.mean(x, dim, keepdim, dtype=dtype, out=result.new_empty(0))
    assert [op for op, _ in calls] == ["row_mean"] * 2
    assert result.dtype == (dtype or x.dtype)
    assert_close(result, x.double().mean(dim, keepdim))
    assert same_bits(out, result)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), ()], ids=str)
def test_reductions_of_next_to_nothing(device, shape):
    x = randn(device, *shape, dtype=F32)
    with kmint.batch_invariant():
        results = x.mean(-1), x.mean(), x.log_softmax(-1)
    torch.testing.assert_close(results, (x.mean(-1), x.mean(), x.log_softmax(-1)), equal_nan=True)


def test_backward_passes_use_open_shapes(device, calls):
    layer, x = torch.nn.Linear(K, N, device=device), randn(device, M, K, dtype=F32).requires_grad_()
    inputs = [x, *layer.parameters()]
    expected = torch.autograd.grad(layer(x).log_softmax(-1).mean(), inputs)
    with kmint.batch_invariant():
        result = torch.autograd.grad(layer(x).log_softmax(-1).mean(), inputs)
    torch.testing.assert_close(result, expected)
    assert [is_open for op, is_open in calls if op == "gemm"] == [False, True, True]


def test_sizes_that_keep_changing_move_to_open_shapes(device, calls, monkeypatch):
    monkeypatch.setattr(kmint._aten, "_LAYERS", kmint._aten._Shapes(2))
    with kmint.batch_invariant():
        for n in (N, 48, 56, 64, N):
            torch.mm(randn(device, M, K), randn(device, K, n))
    assert [is_open for _, is_open in calls] == [False, False, True, True, False]


def test_what_kmint_cannot_compute_is_an_error(device):
    a, b = operands(device, "mm")
    with kmint.batch_invariant():
        for call in (lambda: a.double() @ b.double(), a.double().mean, lambda: a.double().log_softmax(-1)):
            with pytest.raises(NotImplementedError, match="float64"):
                call()
        with pytest.raises(RuntimeError, match="2 and 2 dimensions"):
            torch.mm(a[None], b)
        with pytest.raises(RuntimeError, match="same batch"):
            torch.bmm(a[None], b.expand(2, K, N))
        with pytest.raises(RuntimeError, match=r"out is torch\.float32"):
            torch.mm(a, b, out=torch.empty(M, N, device=device))
        with pytest.raises(RuntimeError, match="expanded size"):
            torch.addmm(a[0], a, b)
        with pytest.raises(IndexError, match="dim"):
            a.mean(2)


def test_it_nests_and_restores_after_an_exception(device, calls):
    a, b = operands(device, "mm")

    def routed():
        calls.clear()
        torch.mm(a, b), a.mean(-1)
        return [op for op, _ in calls]

    with kmint.batch_invariant():
        with kmint.batch_invariant(ops=["mean"]):
            assert routed() == ["row_mean"]
        with pytest.raises(KeyError), kmint.batch_invariant(False):
            raise KeyError(routed())
        assert calls == []
        assert routed() == ["gemm", "row_mean"]
    assert routed() == []


def test_it_is_a_switch_too(device):
    kmint.batch_invariant()
    with kmint.batch_invariant(ops="mm"):
        assert kmint.batch_invariant_ops() == {"mm"}
    assert kmint.batch_invariant_ops() == ALL
    kmint.batch_invariant(False)
    assert kmint.batch_invariant_ops() == set()

    mode = kmint.batch_invariant()
    for _ in range(2):
        with mode:
            assert kmint.batch_invariant_ops() == ALL
        assert kmint.batch_invariant_ops() == set()


def test_bad_arguments_leave_it_off():
    with pytest.raises(ValueError, match="'matmul'"):
        kmint.batch_invariant(ops=["mm", "matmul"])
    with pytest.raises(TypeError, match="True or False"):
        kmint.batch_invariant(["mm"])
    assert kmint.batch_invariant_ops() == set()


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
def test_an_engines_own_kernel_comes_back(device):
    a, b = operands(device, "mm")
    engine = torch.library.Library("aten", "IMPL")
    engine.impl("mm", lambda a, b: a.new_zeros(M, N), device.upper())
    try:
        with kmint.batch_invariant(ops=ALL - {"mm"}):
            assert not torch.mm(a, b).any()
        with kmint.batch_invariant():
            assert same_bits(torch.mm(a, b), kmint.matmul(a, b))
        assert not torch.mm(a, b).any()
    finally:
        engine._destroy()
