"""Switching batch-invariant mode on and off."""

import asyncio
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checks import randn, same_bits

import kmint
from kmint._mode import dispatch

M, N, K = 6, 40, 72
RELEASED = {"mm", "addmm", "bmm", "log_softmax", "mean"}
ALL = RELEASED | {
    "convolution",
    "grouped_mm",
    "scaled_mm",
    "attention",
    "softmax",
    "layer_norm",
    "rms_norm",
    "sum",
    "var",
    "norm",
    "cumsum",
}


def operands(device):
    return randn(device, M, K), randn(device, K, N)


def test_it_nests_and_restores_after_an_exception(device, calls):
    a, b = operands(device)

    def routed():
        calls.clear()
        torch.mm(a, b), a.mean(-1)
        return [op for op, _ in calls]

    with kmint.batch_invariant():
        with kmint.batch_invariant(ops=["mean"]):
            assert routed() == ["row_sum"]
        with pytest.raises(KeyError), kmint.batch_invariant(False):
            raise KeyError(routed())
        assert calls == []
        assert routed() == ["gemm", "row_sum"]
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
    a, b = operands(device)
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


def test_a_call_inside_a_block_ends_with_the_block(device):
    with kmint.batch_invariant(ops="mm"):
        kmint.batch_invariant(False)
        assert kmint.batch_invariant_ops() == set()
        kmint.batch_invariant()
        assert kmint.batch_invariant_ops() == ALL
    assert kmint.batch_invariant_ops() == set()


@pytest.mark.parametrize("made_first", [False, True])
def test_blocks_overlap_across_threads(device, made_first):
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        one = first.submit(kmint.batch_invariant, ops=["mm", "sum"]).result()
        if made_first:  # both threads have made their objects before either enters its block
            two = second.submit(kmint.batch_invariant, ops=["mm", "mean"]).result()
        first.submit(one.__enter__).result()
        if not made_first:
            two = second.submit(kmint.batch_invariant, ops=["mm", "mean"]).result()
        second.submit(two.__enter__).result()
        assert kmint.batch_invariant_ops() == {"mm", "sum", "mean"}
        with kmint.batch_invariant(False):  # a third thread cannot take the mode from them
            assert kmint.batch_invariant_ops() == {"mm", "sum", "mean"}
        first.submit(one.__exit__).result()
        assert kmint.batch_invariant_ops() == {"mm", "mean"}
        second.submit(two.__exit__).result()
    assert kmint.batch_invariant_ops() == set()


def test_threads_switch_it_while_others_compute(device):
    x, start = torch.ones(4, 4, device=device), threading.Barrier(4)

    def work(switches):
        start.wait()
        for _ in range(100):
            if switches:
                with kmint.batch_invariant(ops="sum"):
                    assert "sum" in kmint.batch_invariant_ops()
            assert x.sum() == 16

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, [True, True, False, False]))
    assert kmint.batch_invariant_ops() == set()


def test_it_decorates_functions_generators_and_coroutines(device):
    @kmint.batch_invariant()
    def function(fail):
        """Its own text."""
        if fail:
            raise KeyError
        return kmint.batch_invariant_ops()

    @kmint.batch_invariant(ops="mm")
    def generator():
        yield kmint.batch_invariant_ops()
        yield kmint.batch_invariant_ops()

    @kmint.batch_invariant(ops="sum")
    async def coroutine(turns):
        for _ in range(turns):
            await asyncio.sleep(0)
        return kmint.batch_invariant_ops()

    async def overlapping():
        return await asyncio.gather(coroutine(1), coroutine(3))

    assert kmint.batch_invariant_ops() == set()
    assert (function(False), function.__doc__) == (ALL, "Its own text.")
    with pytest.raises(KeyError):
        function(True)
    assert list(generator()) == [{"mm"}, {"mm"}]
    assert asyncio.run(overlapping()) == [{"sum"}, {"sum"}]
    with pytest.raises(TypeError, match="cannot be decorated"):
        kmint.batch_invariant()(dict)
    assert kmint.batch_invariant_ops() == set()


def test_pytorch_2_8_keeps_the_ops_that_need_no_hand_back(device, monkeypatch):
    monkeypatch.setattr(dispatch, "CAN_HAND_BACK", False)
    a, b = operands(device)
    with pytest.raises(RuntimeError, match=r"\['sum'\] needs 2\.9"):
        kmint.batch_invariant(ops=["mm", "sum"])
    with pytest.warns(UserWarning, match="needs 2.9"):
        mode = kmint.batch_invariant()
    with mode:
        assert kmint.batch_invariant_ops() == RELEASED
        assert same_bits(a @ b, kmint.matmul(a, b))
        with pytest.raises(NotImplementedError, match=r"float64.*2\.9"):
            a.double().mean()


def test_it_says_once_that_tf32_is_ignored(device, monkeypatch):
    monkeypatch.setattr(dispatch, "_warned", set())
    x = randn(device, M, K, dtype=torch.float32)
    with kmint.batch_invariant(), warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        exact = x @ x.T
        torch.set_float32_matmul_precision("high")
        try:
            assert same_bits(x @ x.T, exact)
            assert same_bits(torch.nn.functional.linear(x, x), exact)
        finally:
            torch.set_float32_matmul_precision("highest")
    assert sum("TF32 is ignored" in str(warning.message) for warning in seen) == 1
