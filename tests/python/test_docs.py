"""Runs the examples in the manual's pages, each in order."""

import functools
import re
from pathlib import Path

import pytest
import torch

MANUAL = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["python.md", "layers.md", "batch-invariant.md"])
def test_the_examples_run(device, monkeypatch, page):
    examples = re.findall(r"^```python\n(.*?)^```", (MANUAL / page).read_text(), re.DOTALL | re.MULTILINE)
    if device == "cpu":
        examples = [example for example in examples if not re.search(r"kmint\.(preload|Kernel)", example)]
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    assert len(examples) >= 4
    names = {}
    for example in examples:
        exec(example.replace('"cuda"', f'"{device}"'), names)
