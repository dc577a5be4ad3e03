"""Runs the examples in the manual's pages, each in order, and follows its links."""

import functools
import re
from pathlib import Path

import pytest
import torch

MANUAL = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    "page", ["python.md", "layers.md", "four-bit.md", "batch-invariant.md", "paged-attention.md"]
)
def test_the_examples_run(device, monkeypatch, page):
    examples = re.findall(r"^```python\n(.*?)^```", (MANUAL / page).read_text(), re.DOTALL | re.MULTILINE)
    if device == "cpu":
        examples = [example for example in examples if not re.search(r"kmint\.(preload|Kernel)", example)]
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    assert len(examples) >= 4
    names = {}
    for example in examples:
        exec(example.replace('"cuda"', f'"{device}"'), names)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in [*MANUAL.glob("*.md"), *MANUAL.parent.glob("*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
