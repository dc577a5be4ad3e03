"""What both plug-ins share: KMINT_OPS, the hooks' check and installation, and the start-up line."""

import importlib
import os
import subprocess
import sys

import pytest
import torch

import kmint_plugins
from kmint.engines import startup
from kmint.engines.choice import OPS, Choice
from kmint.engines.hooks import Engine, read_module, source_digest
from kmint.engines.startup import Survey

ALL = set(OPS) - {"linear_4bit", "moe_4bit", "all_reduce"}
SOURCE = """
def scale(x, factor=2, *, offset=0):
    return x * factor + offset

class Layer:
    def forward(self, x):
        return x + 1

    @property
    def ready(self):
        return False
"""


@pytest.fixture
def engine(tmp_path, monkeypatch):
    """An installed package `toy` 3.1, whose `toy.user` has imported a function from `toy.ops`."""
    files = {
        "toy/__init__.py": "",
        "toy/ops.py": SOURCE,
        "toy/user.py": "from toy.ops import scale as scaled",
        "toy-3.1.dist-info/METADATA": "Name: toy\nVersion: 3.1\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    yield Engine("Toy", "toy", pinned_version="3.0")
    for name in "toy", "toy.ops", "toy.user":
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("setting", "ops"),
    [("all", ALL), ("ALL,all_reduce", {*ALL, "all_reduce"}), (" moe, rms_norm,", ["moe", "rms_norm"])],
)
def test_a_list_picks_ops(setting, ops):
    assert Choice(setting).ops == set(ops)


@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (10, 0)])
def test_off_hopper_products_are_taken_only_by_name(capability, engine, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    choice = Choice("all,moe")
    choice.respect_gpu()
    survey = Survey(engine, choice, torch.bfloat16)
    on_hopper = capability == (9, 0)
    taken = [survey.take(op) for op in ("linear", "linear_fp8", "moe", "rms_norm")]
    assert taken == [on_hopper, on_hopper, True, True]
    assert ("1 linear (tuned only for Hopper" in survey.line()) != on_hopper
    assert ("not tuned for this GPU" in survey.line()) != on_hopper


@pytest.mark.parametrize(
    ("setting", "backend", "reason"),
    [("all", "auto", None), ("all", "cutlass", "--moe-backend cutlass"), ("all,moe", "cutlass", None)],
)
def test_all_leaves_a_backend_that_the_user_chose(setting, backend, reason):
    choice = Choice(setting)
    choice.respect_backend("moe", "--moe-backend", backend)
    assert choice.why_left("moe") == reason


@pytest.mark.parametrize("entry_point", [kmint_plugins.sglang, kmint_plugins.vllm])
@pytest.mark.parametrize("setting", ["moe,norm", "1", ","])
def test_an_unknown_op_stops_the_start(entry_point, setting, monkeypatch):
    monkeypatch.setenv("KMINT_OPS", setting)
    with pytest.raises(SystemExit, match=f"KMINT_OPS is '{setting}'; it must be all, or .* rms_norm"):
        entry_point()


def test_nothing_is_imported_without_kmint_ops():
    program = (
        "import sys, kmint_plugins as p; p.sglang(); p.vllm(); print({'kmint', 'torch'} & set(sys.modules))"
    )
    variables = {**os.environ, "KMINT_OPS": ""}
    assert subprocess.check_output([sys.executable, "-c", program], env=variables, text=True) == "set()\n"


def test_a_hook_reaches_importers_and_can_hand_a_call_back(engine):
    user = importlib.import_module("toy.user")

    @engine.hook("linear", "ops:scale")
    def scale(x, factor=2, *, offset=0):
        return NotImplemented if offset else "ours"

    engine.hook("moe", "ops:Layer.forward")(lambda self, x: "not chosen")
    engine.hook("linear", "ops:Layer.ready")(lambda self: True)
    for _ in range(2):  # as for a target model and then its draft
        engine.check({"linear"})
        engine.install({"linear"})
    layer = sys.modules["toy.ops"].Layer()
    assert (user.scaled(5), user.scaled(5, offset=1), layer.forward(1), layer.ready) == ("ours", 11, 2, True)
    assert scale.original(5) == 10


def test_a_models_hook_waits_for_its_module_and_knows_overriding_classes(engine):
    hook = engine.hook("linear", "ops:Layer.forward", if_imported=True)(lambda self, x: "ours")
    engine.install(OPS)
    assert "toy.ops" not in sys.modules
    base = importlib.import_module("toy.ops").Layer
    engine.install(OPS)
    assert hook.serves(type("Inherits", (base,), {})())
    assert not hook.serves(type("Overrides", (base,), {"forward": lambda self, x: x})())


@pytest.mark.parametrize(
    ("target", "replacement", "reason"),
    [
        ("gone:scale", lambda x: x, "toy.gone.scale is missing"),
        ("ops:Layer.scale", lambda x: x, "toy.ops.Layer.scale is missing"),
        ("ops:scale", lambda x, factor=2: x, r"takes \(x, factor, offset\), not \(x, factor\)"),
        ("ops:scale", lambda x, factor=3, *, offset=0: x, "has the default factor=2"),
    ],
)
def test_a_hook_that_does_not_fit_is_refused_with_both_versions(engine, target, replacement, reason):
    engine.hook("moe", target)(replacement)
    engine.check({"linear"})
    with pytest.raises(RuntimeError, match=rf"Toy 3\.1: .*{reason}.* written for Toy 3\.0"):
        engine.check({"moe"})
    assert "toy.ops" not in sys.modules


@pytest.mark.parametrize("changed", [False, True])
def test_a_body_is_replaced_only_if_it_is_the_tested_one(engine, tmp_path, changed):
    source, (function, _) = read_module(tmp_path, "toy.ops")
    register = engine.hook("sample", "ops:scale", tested_source=source_digest(source, function))
    hook = register(lambda x, factor=2, *, offset=0: "ours")
    if changed:
        (tmp_path / "toy/ops.py").write_text(SOURCE.replace("+ offset", "+ offset + 100"))
    engine.check(OPS)
    engine.install(OPS)
    assert importlib.import_module("toy.ops").scale(1) == (102 if changed else "ours")
    survey = Survey(engine, Choice("all"), torch.bfloat16)
    assert survey.take("sample", through=hook) != changed
    assert list(survey.left) == (["sample (another version of scale)"] if changed else [])


def test_a_detached_hook_leaves_its_target_in_place(engine):
    hook = engine.hook("linear", "ops:scale", detached=True)(lambda x, factor=2, *, offset=0: "ours")
    engine.install(OPS)
    assert (sys.modules["toy.ops"].scale(1), hook.installed(1)) == (2, "ours")


def test_a_hook_that_cannot_be_installed_is_refused_too(engine):
    engine.hook("moe", "ops:Gone.forward")(lambda self: None)
    with pytest.raises(RuntimeError, match=r"Toy 3\.1: toy\.ops\.Gone\.forward: AttributeError"):
        engine.install({"moe"})


def test_the_start_up_line_and_the_kernels_to_load(engine):
    survey = Survey(engine, Choice("linear"), torch.bfloat16)
    entry = {"op": "gemm", "n": 8, "k": 16, "dtype": torch.bfloat16, "activation": None}
    assert [survey.take(op, entry) for op in ("linear", "linear", "moe")] == [True, True, False]
    survey.leave("linear", "AWQLinearMethod")
    assert survey.line() == (
        "kmint in Toy 3.1 (tested with 3.0) took 2 linear; "
        "left 1 linear (AWQLinearMethod), 1 moe (not chosen)"
    )
    assert survey.entries == [{"op": "gemm", "n": 8, "k": 16, "dtype": "torch.bfloat16"}]


def test_a_module_that_cannot_be_surveyed_does_not_stop_the_start(engine):
    survey = Survey(engine, Choice("all"), torch.bfloat16)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    survey.visit(model, lambda survey, module: survey.take("linear", {"n": len(module.weight)}))
    assert (survey.taken, survey.left) == ({"linear": 1}, {"Sequential (could not be surveyed)": 1})


@pytest.mark.parametrize("missing", [False, True])
def test_kernels_load_in_one_call_and_a_missing_product_gets_the_open_shape(
    engine, missing, monkeypatch, caplog
):
    def preload(manifest):
        loads.append(manifest["problems"])
        if missing and product in manifest["problems"]:
            raise RuntimeError("not in the pack")

    loads, product, norm = [], {"op": "gemm", "n": 8, "k": 16}, {"op": "rms_norm", "columns": 16}
    monkeypatch.setattr(startup, "preload", preload)
    survey = Survey(engine, Choice("all"), torch.bfloat16)
    survey.take("linear", product, norm)
    survey.finish()
    one_by_one = [[product], [{"op": "gemm", "open_shape": True}], [norm]]
    assert loads == [[product, norm], *(one_by_one if missing else [])]
    assert ("not in the pack" in caplog.text) == missing
