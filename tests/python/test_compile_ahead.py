"""Compiling ahead under the real driver and PyTorch. tests/promises/background.c has the harder trials."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import time, torch, kmint

weight = torch.randn(1536, 1024, dtype=torch.bfloat16, device="cuda")
rows = torch.randn(4096, 1024, dtype=torch.bfloat16, device="cuda")
first = kmint.linear(rows[:1], weight)

loader = torch.utils.data.DataLoader(range(8), num_workers=4, multiprocessing_context="fork")
assert sum(batch.item() for batch in loader) == 28
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    captured = kmint.linear(rows, weight)
graph.replay()
assert torch.equal(captured[:1], first)

while kmint.stats()["compiled"] <= kmint.stats()["misses_absent"]:  # until one has been compiled ahead
    time.sleep(0.05)
kmint.linear(rows[:1], weight[:512])  # the background is busy at exit
"""

MODEL = """
import time, torch, kmint

class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(256, 512), torch.nn.Linear(512, 128)

    def forward(self, x):
        x = self.first(x)
        while kmint.stats()["compiled"] < 3:  # argmax, the first layer, and the first in the queue
            time.sleep(0.05)
        misses = kmint.stats()["misses_absent"]
        self.second(x)
        assert kmint.stats()["misses_absent"] == misses

x = torch.randn(40, 256, dtype=torch.bfloat16, device="cuda")
kmint.argmax(x)
with kmint.batch_invariant(), torch.no_grad():
    Model().to(x)(x)
"""

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs a spare core"),
]


def run_cold(program, folder):
    variables = {**os.environ, "KMINT_COMPILE": "ahead", "KMINT_CACHE": str(folder / "cache")}
    subprocess.run([sys.executable, "-c", program], env=variables, timeout=120, check=True)


def test_workers_graphs_and_exit_do_not_notice_the_background(tmp_path):
    run_cold(PROGRAM, tmp_path)


def test_a_models_later_layer_is_compiled_before_it_is_called(tmp_path):
    run_cold(MODEL, tmp_path)
