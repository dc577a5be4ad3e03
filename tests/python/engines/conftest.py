"""Fixtures for the tests of the SGLang plug-in."""

import sys
from types import SimpleNamespace as Object

import pytest
import torch
from checks import randn
from sglang_parts import instance

from kmint.engines.choice import Choice
from kmint.engines.sglang import SGLANG, norms
from kmint.engines.startup import Survey


@pytest.fixture
def module(monkeypatch):
    """Supplies names that a hook imports from SGLang."""
    return lambda name, **names: monkeypatch.setitem(sys.modules, f"sglang.srt.{name}", Object(**names))


@pytest.fixture
def survey():
    return Survey(SGLANG, Choice("all"), torch.bfloat16)


@pytest.fixture
def new_norm(device, monkeypatch):
    """Makes an `RMSNorm` of some width, whose hook is installed."""
    monkeypatch.setattr(norms._norm, "installed", norms._norm.replacement)
    off = "cast_x_before_out_mul", "fp32_residual", "override_orig_dtype", "variance_size_override"

    def new(width):
        options = {"variance_epsilon": 1e-6, "has_weight": True, **dict.fromkeys(off)}
        norm = instance("RMSNorm", "BaseFusedOp", weight=randn(device, width), **options)
        type(norm).forward_cuda = norms._norm.replacement
        return norm

    return new
