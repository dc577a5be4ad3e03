"""The SGLang plug-in's survey of real models, built by the real SGLang. They need KMINT_ENGINES."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from pinned import dependencies, needs_sources, site_of

from kmint.engines.sglang import SGLANG

pytestmark = needs_sources

HERE = Path(__file__).parent
BENCHMARKS = runpy.run_path(str(HERE.parents[2] / "bench/engines/models.py"))
PLANNED = BENCHMARKS["MODELS"] | BENCHMARKS["SMALL_MODELS"]
for name in list(PLANNED):
    if re.search("awq|gptq|fp4", json.dumps(PLANNED[name]).lower()):  # packing their weights needs a GPU
        del PLANNED[name]
PLANNED["eagle3"] = PLANNED["llama"] | {
    "architectures": ["LlamaForCausalLMEagle3"],
    "num_hidden_layers": 1,
    "draft_vocab_size": 32000,
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """It has a folder with the config of each model in PLANNED."""
    parent = tmp_path_factory.mktemp("models")
    for name, config in PLANNED.items():
        (parent / name).mkdir()
        (parent / name / "config.json").write_text(json.dumps(config))
    return parent


@pytest.fixture(scope="module")
def surveys(folder):
    paths = os.environ.get("PYTHONPATH"), site_of(SGLANG), dependencies()
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
        "CUDA_VISIBLE_DEVICES": "-1",
    }
    command = sys.executable, HERE / "architectures.py", "surveys.json", *PLANNED
    subprocess.run(command, cwd=folder, env=variables, check=True)
    return json.loads((folder / "surveys.json").read_text())


def kernels_of(folder, *arguments):
    """The problem of each kernel, by its key. With an empty cache, `kmint check` lists them all."""
    options = "--target", "h100", "--json", "--cache", folder / "empty"
    done = subprocess.run(
        ["kmint", "check", *arguments, *options], capture_output=True, text=True, check=False
    )
    assert done.returncode == 1, done.stderr
    return {kernel["key"]: kernel["problem"] for kernel in json.loads(done.stdout)["missing"]}


def kernels_of_entries(folder, entries):
    (folder / "manifest.json").write_text(json.dumps({"problems": entries}))
    return kernels_of(folder, folder / "manifest.json")


def test_every_architecture_is_surveyed(surveys):
    assert len(surveys) >= 120
    for name, survey in surveys.items():
        assert survey["taken"]["linear"] > 0, name
        assert not [reason for reason in survey["left"] if "could not be surveyed" in reason], name


def test_sampling_scoring_and_verification_share_one_log_softmax(surveys):
    """SGLang calls PyTorch's operator for the last two, and so does the plug-in's sampler."""
    assert "log_softmax" in surveys["llama"]["operators"]


def test_every_entry_names_kernels(surveys, folder):
    entries = {json.dumps(entry): entry for survey in surveys.values() for entry in survey["entries"]}
    assert len(kernels_of_entries(folder, list(entries.values()))) > len(surveys)


@pytest.mark.parametrize("name", ["Qwen3_5MoeForCausalLM", "Qwen3NextForCausalLM", "NemotronHForCausalLM"])
def test_a_hybrid_models_convolutions_stay_sglangs(surveys, name):
    assert surveys[name]["left"]["linear (a convolution or a batched product)"] > 0


@pytest.mark.parametrize(
    ("name", "layers", "product"),
    [
        pytest.param("Gemma3ForCausalLM", 4 * 4 + 1, (262208, 2304, "torch.bfloat16"), id="a tied head"),
        pytest.param("Glm4MoeForCausalLM", 4 * 4 + 3 + 1, (128, 4096, "torch.float32"), id="an FP32 router"),
        pytest.param("eagle3", 4 + 2, (4096, 3 * 4096, "torch.bfloat16"), id="EAGLE-3's fc"),
    ],
)
def test_products_outside_sglangs_layers_are_counted_and_loaded(surveys, name, layers, product):
    products = [entry for entry in surveys[name]["entries"] if entry["op"] == "gemm"]
    assert product in [(entry["n"], entry["k"], entry["dtype"]) for entry in products]
    assert surveys[name]["taken"]["linear"] == layers


# A plan says that it leaves linear attention's products to the open-shape kernels.
@pytest.mark.parametrize("name", [name for name in PLANNED if name != "small-hybrid"])
def test_a_models_plan_has_every_kernel_that_the_plug_in_loads(surveys, folder, name):
    loaded = kernels_of_entries(folder, surveys[name]["entries"])
    planned = kernels_of(folder, "--model", folder / name)
    assert [problem for key, problem in loaded.items() if key not in planned] == []
