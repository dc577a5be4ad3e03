"""Repeated calls, which the extension replays without Python."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest
import standin
import torch
from checks import randn, same_bits
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import kmint
from kmint import _native
from kmint._mode import dispatch, replay, sums

FAKE_DRIVER = Path(_native.__file__).parents[2] / "tests/fake_cuda"

# Each function, with the shapes of its operands.
REPLAYED = {
    "sum": (lambda x: x.sum(1), [(5, 40, 3)]),
    "sliced mean": (lambda x: x.mean(), [(1 << 17,)]),
    "var_mean": (lambda x: torch.var_mean(x, 0, keepdim=True), [(30, 7)]),
    "norm": (lambda x: x[:, 1:].norm(dim=1), [(9, 50)]),
    "cumsum": (lambda x: x.cumsum(0), [(1 << 17,)]),
    "softmax": (lambda x: x.softmax(1), [(4, 21, 6)]),
    "long softmax": (lambda x: x.log_softmax(0), [(600, 3)]),
    "convolution": (functional.conv2d, [(2, 3, 9, 9), (8, 3, 3, 3), (8,)]),
    "layer_norm": (lambda x, w, b: functional.layer_norm(x, (64,), w, b), [(2, 3, 64), (64,), (64,)]),
    "rms_norm": (lambda x, w: functional.rms_norm(x, (64,), w), [(2, 3, 64), (64,)]),
    "linear": (functional.linear, [(2, 3, 64), (32, 64), (32,)]),
    "bmm": (torch.bmm, [(3, 16, 32), (3, 32, 8)]),
    "dot": (torch.dot, [(1 << 17,)] * 2),
    "attention": (functional.scaled_dot_product_attention, [(1, 2, 600, 64)] * 3),
}
NOT_REPLAYED = {
    "a copy": (lambda x: x.sum((0, 2)), [(5, 40, 3)]),
    "a conversion": (lambda x: x.sum(1, dtype=torch.float16), [(5, 40)]),
    "an operator in place": (lambda c, a, b: torch.addmm(c, a, b, alpha=2), [(8, 8)] * 3),
    "out": (lambda x: torch.softmax(x, 1, out=torch.empty_like(x)), [(5, 40)]),
    "handed back": (lambda x: x.norm(torch.inf, 1), [(5, 40)]),
}


@pytest.fixture
def python_calls(device, monkeypatch):
    """The ops that Python has launched."""
    seen = []
    for op, real in _native.OPS.items():
        monkeypatch.setitem(
            _native.OPS, op, lambda op=op, real=real, **given: seen.append(op) or real(**given)
        )
    return seen


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
@pytest.mark.parametrize("name", REPLAYED | NOT_REPLAYED)
def test_a_repeated_call_gives_the_first_calls_bits(device, python_calls, name):
    function, shapes = (REPLAYED | NOT_REPLAYED)[name]
    operands = [randn(device, *shape) for shape in shapes]
    with kmint.batch_invariant():
        standin.never_replay()
        expected = as_tuple(function(*operands))
        replay.prepare()
        # Operands of one shape are one tensor while the call is recorded.
        others = {shape: randn(device, *shape) for shape in shapes}
        for _ in range(replay.RECORDED_CALL):
            function(*(others[shape] for shape in shapes))
        python_calls.clear()
        results = as_tuple(function(*operands))
    assert name in NOT_REPLAYED or python_calls == []
    for result, wanted in zip(results, expected, strict=True):
        assert same_bits(result, wanted)
        assert result.stride() == wanted.stride()


@pytest.mark.gpu
def test_replays_follow_the_stream_the_graph_and_autograd():
    x, weight = randn("cuda", 8, 64), randn("cuda", 32, 64)

    def network():
        return functional.linear(x, weight).softmax(-1)

    with kmint.batch_invariant():
        for _ in range(replay.RECORDED_CALL):
            network()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            captured = network()
        x.normal_()
        graph.replay()
        with torch.inference_mode():
            assert same_bits(network(), captured)
        weight.requires_grad_()
        network()[:, 0].sum().backward()
    assert weight.grad.any()


def test_a_row_that_is_summed_in_parts_can_be_summed_again_and_again(device, monkeypatch):
    """The parts' sums go to `cat`, whose first argument is no tensor."""
    monkeypatch.setattr(sums, "LONGEST_ROW", 64)
    replay.prepare()
    x = randn(device, 3, 157)
    with kmint.batch_invariant(ops=["sum"], allow_compile=True):
        first = x.sum(1)
        assert all(same_bits(x.sum(1), first) for _ in range(replay.RECORDED_CALL))


def test_keys_tell_apart_all_that_a_launch_may_depend_on(device):
    replay.prepare()
    x = torch.ones(64, 64, device=device)
    views = [x, x.T, x[1:], x[:-1, 1:], x[:-1, :-1], x.view(torch.int32), x[None]]
    options = [0, 1, False, 0.0, -0.0, None, [], [0], [0, 0], "0", torch.float16, torch.bfloat16, [x]]
    keys = [_native.call_key(view) for view in views] + [_native.call_key(x, option) for option in options]
    keys += [_native.call_key(x, dim=0), _native.call_key(x, "dim", 0), _native.call_key(x, [0], [])]
    assert None not in keys
    assert len(set(keys)) == len(keys)
    assert _native.call_key(x.clone()) == _native.call_key(x)

    class Subclass(torch.Tensor):
        pass

    for refused in (x.double(), x.as_subclass(Subclass), 1j, 1 << 64, [[0]], [0] * 999, [x] * 99):
        assert _native.call_key(x, refused) is None
    with FlopCounterMode(display=False):
        assert _native.call_key(x) is None


@pytest.mark.skipif(not FAKE_DRIVER.is_dir(), reason="needs the fake driver of a build with KMINT_TESTS=ON")
def test_a_replay_launches_what_python_does_under_the_fake_driver():
    libraries = os.pathsep.join(filter(None, [str(FAKE_DRIVER), os.getenv("LD_LIBRARY_PATH")]))
    variables = {"LD_LIBRARY_PATH": libraries, "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, __file__], env=os.environ | variables, check=True)


class FakeDriver(ctypes.Structure):
    """The start of km_fake_cuda, in tests/support/fake_cuda/state.h."""

    _fields_ = (
        ("settings", ctypes.c_int * 9),
        ("argument_bytes", ctypes.c_size_t),
        ("loads", ctypes.c_int * 3),
        ("launches", ctypes.c_int),
        ("other_records", ctypes.c_int * 3),
        ("last_launch", ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_uint64 * 64))),
    )


def compare_launches(names):
    """CPU tensors pass for a GPU's. A call's last launch must have the same argument, but for addresses."""
    driver = FakeDriver.in_dll(ctypes.CDLL(FAKE_DRIVER / "libcuda.so.1"), "km_fake_cuda_state")
    driver.argument_bytes = 64 * 8 - 304  # what follows the other members of km_fake_launch
    allocated = []
    standin.attach()
    replay.prepare(
        lambda *layout: allocated.append(layout) or torch.empty_strided(*layout[:2], dtype=layout[2])
    )
    dispatch.BACKEND = "CPU"
    kmint.batch_invariant(allow_compile=True, ops=["sum", "mean", "layer_norm", "norm"])

    def launched(function, operands):
        before, tensors = driver.launches, [*operands, *as_tuple(function(*operands))]
        words = list(driver.last_launch().contents)
        places = [
            [(i, word - x.data_ptr()) for i, word in enumerate(words) if 0 <= word - x.data_ptr() < x.nbytes]
            for x in tensors
        ]
        assert places[len(operands)]
        return driver.launches - before, places, [(x.shape, x.stride(), x.dtype) for x in tensors]

    for name in names:
        function, shapes = (REPLAYED | NOT_REPLAYED)[name]
        shared = {shape: randn("cpu", *shape) for shape in shapes}
        first = launched(function, [randn("cpu", *shape) for shape in shapes])
        for _ in range(replay.RECORDED_CALL - 1):
            function(*(shared[shape] for shape in shapes))
        allocated.clear()
        assert launched(function, [randn("cpu", *shape) for shape in shapes]) == first, name
        assert bool(allocated) == (name in REPLAYED), name


if __name__ == "__main__":
    compare_launches(["sum", "norm", "layer_norm", "a copy"])
