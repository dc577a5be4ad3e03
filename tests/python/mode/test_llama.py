"""An unmodified transformers model in batch-invariant mode. `pytest -s` shows stock PyTorch's result too."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.gpu
def test_logits_do_not_depend_on_the_batch_and_a_second_run_compiles_nothing(tmp_path):
    def run():
        command = [sys.executable, Path(__file__).with_name("llama.py")]
        printed = subprocess.check_output(command, env=os.environ | {"KMINT_CACHE": str(tmp_path)}, text=True)
        print(printed)
        return json.loads(printed)

    first, second = run(), run()
    assert first["kmint"] == second["kmint"] == {"2": 0, "7": 0, "64": 0}
    assert first["relative_error"] < 0.02
    assert first["stats"]["compiled"] == second["stats"]["cache_hits"] > 0
    assert second["stats"]["compiled"] == 0
