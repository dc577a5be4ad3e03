"""Reductions, softmax and norms in batch-invariant mode."""

import pytest
import torch
from checks import assert_close, randn, same_bits
from torch.nn import functional

import kmint
from kmint._mode import softmax, sums

F32 = torch.float32

# Each works along the last dimension.
OPERATORS = {
    "sum": lambda x: x.sum(-1),
    "mean": lambda x: x.mean(-1),
    "var": lambda x: x.var(-1),
    "norm": lambda x: x.norm(dim=-1),
    "1-norm": lambda x: x.norm(1, dim=-1),
    "3-norm": lambda x: x.norm(3, dim=-1),
    "logsumexp": lambda x: x.logsumexp(-1),
    "cumsum": lambda x: x.cumsum(-1),
    "softmax": lambda x: x.softmax(-1),
    "log_softmax": lambda x: x.log_softmax(-1),
    "layer_norm": lambda x: functional.layer_norm(x, x.shape[-1:]),
    "rms_norm": lambda x: functional.rms_norm(x, x.shape[-1:], eps=1e-6),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize(("dtype", "columns"), [(F32, 8), (torch.bfloat16, 4096), (F32, 50257)], ids=str)
def test_a_rows_bits_depend_neither_on_the_batch_nor_on_the_layout(name, dtype, columns):
    operator, x = OPERATORS[name], randn("cuda", 300, columns, dtype=dtype) + 1
    with kmint.batch_invariant():
        whole = operator(x)
        for rows in (slice(1, 2), slice(3, 10), slice(100, 231)):
            assert same_bits(operator(x[rows]), whole[rows])
            assert same_bits(operator(x[rows].clone()), whole[rows])
        assert same_bits(operator(x.T.contiguous().T), whole)
    exact = operator(x.double())
    assert (whole - exact).norm() <= max(torch.finfo(dtype).eps, 1e-6) * exact.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sum", "var", "cumsum", "softmax", "log_softmax"])
@pytest.mark.parametrize("columns", [2, 4, 7])
def test_many_rows_of_few_columns(name, columns):
    x = randn("cuda", 9, columns, 1301, dtype=F32).mT
    with kmint.batch_invariant():
        result = OPERATORS[name](x.contiguous())
        assert same_bits(getattr(x.mT, name)(1), result.mT if result.dim() == 3 else result)
    assert_close(result, OPERATORS[name](x.double()))


@pytest.mark.gpu
def test_masked_columns_at_the_end_change_no_bit():
    x = randn("cuda", 5, 3001, dtype=F32)
    with kmint.batch_invariant():
        running = x.cumsum(-1)
        for columns in (1, 150, 513, 2999):
            row, extra = x[:, :columns], (0, 20000)
            assert same_bits(functional.pad(row, extra).sum(-1), row.sum(-1))
            assert same_bits(running[:, columns - 1], row.sum(-1))
            for masked in (-torch.inf, torch.finfo(F32).min):
                assert same_bits(
                    functional.pad(row, extra, value=masked).softmax(-1)[:, :columns], row.softmax(-1)
                )


@pytest.mark.parametrize("name", sorted(OPERATORS.keys() - {"rms_norm"}))
def test_rows_that_are_too_long_for_one_launch(device, monkeypatch, name):
    """With lower limits, so that short rows take the paths of long ones."""
    x = randn(device, 2, 3, 5000, dtype=F32)
    with kmint.batch_invariant():
        uncut = OPERATORS[name](x)
        monkeypatch.setattr(softmax, "MOST_COLUMNS", 1024)
        for limit, value in (("LONGEST_ROW", 2048), ("MOST_PER_BLOCK", 1024), ("LEAST_PER_BLOCK", 256)):
            monkeypatch.setattr(sums, limit, value)
        cut = OPERATORS[name](x)
    torch.testing.assert_close(cut.double(), OPERATORS[name](x.double()), rtol=1e-5, atol=1e-4)
    if device == "cuda" and name not in ("softmax", "log_softmax"):  # those have a formula for long rows
        assert same_bits(cut, uncut)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sum", "var"])
def test_slices_change_no_bit_of_a_very_long_row(monkeypatch, name):
    for x in (randn("cuda", 2, 13_000_001, dtype=F32), randn("cuda", 400_001, 40, dtype=F32).T):
        with kmint.batch_invariant(), monkeypatch.context() as patch:
            sliced = OPERATORS[name](x)
            patch.setattr(sums, "MOST_PER_BLOCK", 1 << 40)
            assert same_bits(OPERATORS[name](x), sliced)


@pytest.mark.gpu
def test_reductions_take_any_size():
    logits = randn("cuda", 111, 151936, dtype=F32)
    assert logits.numel() > 1 << 24

    def results(x):
        flat = x.flatten()
        loss = functional.mse_loss(x, x.flip(0))
        return (
            (x + 1).mean(),
            loss,
            x.var(),
            x.norm(),
            flat.softmax(0),
            flat.log_softmax(0),
            flat.abs().cumsum(0),
        )

    exact = results(logits.double())
    with kmint.batch_invariant():
        torch.testing.assert_close([x.double() for x in results(logits)], exact, rtol=1e-5, atol=0)
        ones = torch.ones(1, device="cuda", dtype=torch.bfloat16).expand((1 << 31) + (1 << 30))
        assert ones.sum(dtype=F32) == len(ones)
        assert ones.mean() == 1


def test_equal_values_have_a_variance_of_zero(device):
    with kmint.batch_invariant():
        assert not torch.full((3, 7), 0.1, device=device).std(-1).any()


def test_fp64_rewards_and_counts_are_left_to_pytorch(device, calls):
    rewards = randn(device, 4, 9, dtype=torch.float64)

    def results():
        return (
            rewards.mean(),
            rewards.std(1),
            rewards.log_softmax(1),
            (rewards > 0).sum(1),
            (rewards > 0).cumsum(1),
        )

    stock = results()
    with kmint.batch_invariant():
        assert all(map(same_bits, results(), stock))
    assert calls == []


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
    assert [op for op, _ in calls] == ["row_sum"] * 2
    assert result.dtype == (dtype or x.dtype)
    assert_close(result, x.double().mean(dim, keepdim))
    assert same_bits(out, result)


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), ()], ids=str)
def test_reductions_of_next_to_nothing(device, shape):
    x = randn(device, *shape, dtype=F32)
    with kmint.batch_invariant():
        results = x.mean(-1), x.mean(), x.log_softmax(-1)
    torch.testing.assert_close(results, (x.mean(-1), x.mean(), x.log_softmax(-1)), equal_nan=True)
