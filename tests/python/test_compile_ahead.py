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


@pytest.mark.gpu
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs a spare core")
def test_workers_graphs_and_exit_do_not_notice_the_background(tmp_path):
    variables = {**os.environ, "KMINT_COMPILE": "ahead", "KMINT_CACHE": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", PROGRAM], env=variables, timeout=120, check=True)
