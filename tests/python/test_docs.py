"""Runs the examples in docs/python.md, in order."""

import functools
import re
from pathlib import Path

import torch

MANUAL = Path(__file__).parents[2] / "docs/python.md"


def test_the_examples_run(device, monkeypatch):
    examples = re.findall(r"^```python\n(.*?)^```", MANUAL.read_text(), re.DOTALL | re.MULTILINE)
    if device == "cpu":
        examples = [example for example in examples if not re.search(r"kmint\.(preload|Kernel)", example)]
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    assert len(examples) >= 4
    names = {}
    for example in examples:
        exec(example.replace('"cuda"', f'"{device}"'), names)
