"""The extension itself: reading tensors, devices and errors, and compiling under the fake driver."""

import ctypes
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import standin
import torch

import kmint
from kmint import _bridge, _native

BUILD = Path(_native.__file__).parents[2]


@pytest.fixture
def reattach():
    yield
    _bridge.attach()


def test_cpu_tensors_are_refused():
    x = torch.ones(4, 4)
    for call in (kmint.matmul, kmint.linear, lambda x, _: kmint.argmax(x), lambda x, _: kmint.topk(x, 1)):
        with pytest.raises(ValueError, match="is on cpu; it must be on a GPU"):
            call(x, x)
    with pytest.raises(TypeError, match="b is a list; it must be a tensor"):
        _bridge.describe("gemm", "b", [1.0])


@pytest.mark.usefixtures("reattach")
def test_a_call_moves_to_its_tensors_device_and_back():
    a, b, elsewhere = torch.ones(2, 3), torch.ones(4, 5), torch.ones(3, 5)
    events = []

    def describe(op, name, tensor):
        address, _, *rest = standin.describe(op, name, tensor)
        return address, 2 if tensor is elsewhere else 1, *rest

    def hook(name, result):
        return lambda device: events.append((name, device)) or result

    _native.attach(
        torch.Tensor, None, describe, hook("set", 3), hook("restore", None), hook("stream", 0), None
    )
    with pytest.raises(ValueError, match="inner sizes"):
        kmint.matmul(a, b)
    assert events == [("stream", 1), ("set", 1), ("restore", 3)]
    with pytest.raises(ValueError, match="a is on cuda:1 but b is on cuda:2"):
        kmint.matmul(a, elsewhere)


@pytest.mark.usefixtures("reattach")
def test_leading_dimensions_fold_only_where_one_stride_walks_them():
    standin.attach()
    a, b = torch.ones(2, 1, 3, 8), torch.ones(8, 5)
    overlapping = torch.ones(99).as_strided((2, 1, 3, 5), (6, 77, 2, 1))
    with pytest.raises(ValueError, match=r"out is \[6, 5\] with strides \[2, 1\]"):
        _native.OPS["gemm"](a=a, b=b, out=overlapping, fold=True)
    with pytest.raises(ValueError, match="a's rows are unevenly spaced"):
        _native.OPS["gemm"](a=a[:, :, :2], b=b, out=overlapping, fold=True)


@pytest.mark.skipif(not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"), reason="needs a newer PyTorch")
@pytest.mark.parametrize("device_type", [2, 10], ids=["cuda", "rocm"])
@pytest.mark.usefixtures("reattach")
def test_dlpacks_exchange_table_reads_gpu_tensors(device_type):
    """PyTorch's own table describes CPU tensors, and this copy of it then changes their device's type."""
    name = b"dlpack_exchange_api"
    address, anything = ctypes.c_void_p, ctypes.py_object
    open_capsule = ctypes.PYFUNCTYPE(address, anything, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    new_capsule = ctypes.PYFUNCTYPE(anything, address, ctypes.c_char_p, address)(
        ("PyCapsule_New", ctypes.pythonapi)
    )
    real = (address * 7).from_address(open_capsule(torch.Tensor.__dlpack_c_exchange_api__, name))
    view_type = ctypes.PYFUNCTYPE(ctypes.c_int, address, ctypes.POINTER(ctypes.c_int32))

    @view_type
    def view(tensor, described):
        status = view_type(real[5])(tensor, described)
        described[2] = device_type
        return status

    table = (address * 7)(*real[:5], ctypes.cast(view, address), real[6])
    _native.attach(torch.Tensor, new_capsule(table, name, None), _bridge.describe, int, int, int, None)
    with pytest.raises(ValueError, match=r"a is \[2, 3\] but b is \[4, 5\]"):
        kmint.matmul(torch.ones(2, 3), torch.ones(4, 5))
    names = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "e4m3": "float8_e4m3fn"}
    names |= {"u8": "uint8", "bool": "bool"}
    names |= {name: f"float8_{name}" for name in ("e5m2", "e4m3fnuz", "e5m2fnuz")}
    for ours, theirs in names.items():
        indices = torch.empty(2, dtype=getattr(torch, theirs))
        with pytest.raises((ValueError, NotImplementedError), match=rf"indices is {ours}\b"):
            _native.OPS["argmax"](input=torch.ones(2, 3), indices=indices)


def test_versions_are_the_commands():
    report = subprocess.run(["kmint", "doctor", "--json"], capture_output=True, text=True, check=False).stdout
    assert json.loads(report)["version"] == kmint.__version__
    assert json.loads(report)["numerics_version"] == kmint.numerics_version()


@pytest.fixture
def run(tmp_path):
    """Runs Python code in a process that has the fake driver and no PyTorch, and returns what it prints."""
    fake_driver = BUILD / "tests/fake_cuda"
    if not fake_driver.is_dir():
        pytest.skip("needs the fake driver of a build with KMINT_TESTS=ON")

    def run(code, **variables):
        prologue = "import sys; sys.modules['torch'] = None; import kmint; from kmint import _native\n"
        libraries = os.pathsep.join(filter(None, [str(fake_driver), os.getenv("LD_LIBRARY_PATH")]))
        variables = {"LD_LIBRARY_PATH": libraries, "KMINT_CACHE": str(tmp_path / "cache"), **variables}
        command = [sys.executable, "-c", prologue + textwrap.dedent(code)]
        done = subprocess.run(
            command, env=os.environ | variables, capture_output=True, text=True, check=False
        )
        return done.stdout + done.stderr

    return run


KERNEL = {"op": "kernel", "name": "nothing", "source": 'extern "C" __global__ void nothing() {}'}


def test_without_pytorch_an_op_says_so(run):
    assert "kmint.matmul needs PyTorch" in run("kmint.matmul")


def test_preload_fills_the_cache_for_the_next_process(run, tmp_path):
    path = tmp_path / "kernels é.json"
    path.write_text(json.dumps({"problems": [KERNEL]}))
    report = "print(*(kmint.stats()[name] for name in ('loaded', 'compiled', 'cache_hits')))"
    by_path = f"import pathlib; kmint.preload(pathlib.Path({str(path)!r})); {report}"
    assert "RuntimeError" in run(by_path, KMINT_COMPILE="never")
    assert run(by_path) == "1 1 0\n"
    assert run(f"kmint.preload({{'problems': [{KERNEL}]}}); {report}", KMINT_COMPILE="never") == "1 0 1\n"


def test_bad_manifests_and_settings_are_exceptions(run):
    assert "absent.json" in run("kmint.preload('absent.json')").split("ValueError: ")[1]
    assert "sometimes" in run("kmint.stats()", KMINT_COMPILE="sometimes").split("ValueError: ")[1]


def test_a_compile_error_points_at_the_users_line(run):
    source = 'extern "C" __global__ void broken() {\n\n  missing = SIZE;\n}'
    message = run(f"_native.kernel_load('broken', {source!r}, (('SIZE', 1),), ())").split("RuntimeError: ")[1]
    assert '(3): error: identifier "missing" is undefined' in message


@pytest.mark.parametrize(
    "call",
    [
        f"kmint.preload({{'problems': [{KERNEL}]}})",
        f"_native.kernel_load('nothing', {KERNEL['source']!r}, (), ())",
        "_native.OPS['row_mean'](input=(256, 0, f32, (1, 8), (8, 1)), out=(512, 0, f32, (1,), (1,)))",
    ],
    ids=["preload", "kernel", "op"],
)
def test_other_threads_run_during_a_compile(run, call):
    code = f"""
        import threading
        f32 = _native.DTYPES["float32"]
        _native.attach(int, None, lambda op, name, parts: parts, int, int, int, None)
        sys.setswitchinterval(1000)  # so the other thread runs only if this one lets go of the GIL
        go, ran = threading.Event(), []
        threading.Thread(target=lambda: ran.append(go.wait())).start()
        go.set()
        {call}
        print(ran, kmint.stats()["compiled"])
    """
    assert run(code) == "[True] 1\n"
