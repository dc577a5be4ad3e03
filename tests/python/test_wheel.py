"""Installing as a user does. This builds the checkout's last commit, unless KMINT_WHEEL names a wheel."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
GIVEN = os.environ.get("KMINT_WHEEL")


@pytest.mark.skipif(not (GIVEN or (CHECKOUT / ".git").exists()), reason="needs a Git checkout")
def test_a_wheel_warms_and_checks_in_a_fresh_environment(tmp_path):
    hidden = ("PYTHONPATH", "LD_PRELOAD", "LD_LIBRARY_PATH")
    variables = {name: value for name, value in os.environ.items() if name not in hidden}

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=variables, text=True)

    if GIVEN:
        shutil.copy(GIVEN, tmp_path)
    else:  # without isolation, the build needs no network
        run(sys.executable, "-m", "pip", "wheel", "--no-build-isolation", f"git+file://{CHECKOUT}")
    (wheel,) = tmp_path.glob("kmint-*-cp310-abi3-*.whl")
    assert {"kmint/py.typed", "kmint/_native.pyi"} <= set(zipfile.ZipFile(wheel).namelist())
    run(sys.executable, "-m", "venv", "--without-pip", "fresh")
    run(sys.executable, "-m", "pip", "--python", "fresh/bin/python", "install", "--no-index", wheel)
    assert run("fresh/bin/python", "-c", "import kmint; print(kmint.stats()['compiled'])") == "0\n"
    for group in "sglang.srt.plugins", "vllm.general_plugins":
        program = f"import importlib.metadata as m; print(m.entry_points(group='{group}')['kmint'].load()())"
        assert run("fresh/bin/python", "-c", program) == "None\n"

    # The command must start without importing PyTorch, which takes seconds.
    (packages,) = tmp_path.glob("fresh/lib/python*/site-packages")
    (packages / "torch.py").write_text("raise SystemExit('PyTorch was imported')")
    (tmp_path / "manifest.json").write_text('{"problems": [{"op": "argmax", "columns": 1000}]}')
    arguments = "manifest.json", "--target", "h100", "--cache", "cache", "--json"
    warm, check = (json.loads(run("fresh/bin/kmint", command, *arguments)) for command in ("warm", "check"))
    assert warm["compiled"] == check["hits"] == check["kernels"] > 0
