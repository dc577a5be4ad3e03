"""A test that takes `device` runs on the GPU. Without one that run is skipped, and the test runs on the CPU
with a stand-in for the kernels instead. A test marked `gpu` has no such second form."""

import os
import shutil
import tempfile

import pytest
import standin
import torch

import kmint
from kmint._mode import replay

HAS_GPU = torch.cuda.is_available()


def pytest_configure(config):
    # Tests count compiles, so none happens in the background unless a test asks for it.
    os.environ.setdefault("KMINT_COMPILE", "on-miss")
    if "KMINT_CACHE" not in os.environ:
        folder = os.environ["KMINT_CACHE"] = tempfile.mkdtemp(prefix="kmint-test-")
        config.add_cleanup(lambda: shutil.rmtree(folder))
    if not HAS_GPU:
        # A GPU that this PyTorch cannot use must not get the stand-in's host pointers.
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        if os.environ.get("KMINT_REQUIRE_GPU") == "1":
            pytest.fail("KMINT_REQUIRE_GPU is set, but PyTorch finds no GPU", pytrace=False)
        pytest.skip("needs a GPU")


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.gpu), *([] if HAS_GPU else ["cpu"])])
def device(request, monkeypatch):
    if request.param == "cuda":
        yield "cuda"
    else:
        with standin.installed(monkeypatch):
            yield "cpu"


@pytest.fixture
def calls(device, monkeypatch):
    """Each call that reaches the extension, as (op, whether it asked for an open-shape kernel)."""
    seen = []

    def watch(op):
        real = kmint._native.OPS[op]

        def watched(**arguments):
            seen.append((op, bool(arguments.get("open_shape"))))
            real(**arguments)

        monkeypatch.setitem(kmint._native.OPS, op, watched)

    for op in kmint._native.OPS:
        watch(op)
    standin.never_replay()
    return seen


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    yield
    kmint.batch_invariant(False)
    replay.prepare()
