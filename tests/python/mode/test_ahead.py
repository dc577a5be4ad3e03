"""Which layers the mode has compiled ahead. tests/promises/background.c shows that they are."""

import pytest
import torch
from torch import nn

import kmint
from kmint import _native
from kmint._mode import products
from kmint._mode.shapes import ShapeBudget

FLOAT32, BFLOAT16 = _native.DTYPES["float32"], _native.DTYPES["bfloat16"]


class Quantised(nn.Linear):
    def forward(self, x):
        return x


@pytest.fixture
def expected(monkeypatch):
    """The arguments of each call of `expect_layers`, in a process that has had to compile."""
    seen, real = [], _native.expect_layers

    def watched(*arguments):
        seen.append(arguments)
        real(*arguments)

    monkeypatch.setattr(products, "_LAYERS", ShapeBudget(32))
    monkeypatch.setattr(_native, "has_compiled_ahead", lambda: True)
    monkeypatch.setattr(_native, "expect_layers", watched)
    return seen


def model_on(device):
    inner = nn.Sequential(nn.Linear(16, 24), nn.Linear(24, 16, bias=False))
    return nn.Sequential(inner, Quantised(16, 40), inner, nn.Linear(16, 8)).to(device)


@pytest.mark.parametrize("training", [False, True])
def test_each_new_layer_names_the_others_once(device, expected, training):
    model, x = model_on(device), torch.randn(3, 5, 16, device=device)
    with kmint.batch_invariant(), torch.set_grad_enabled(training):
        model(x)
        result = model(x)
        if training:
            result.sum().backward()
    assert expected == [
        (FLOAT32, 15, (16, 24), ((24, 16), (16, 8))),
        (FLOAT32, 15, (24, 16), ((16, 24), (16, 8))),
        (FLOAT32, 15, (16, 8), ((16, 24), (24, 16))),
    ]


def test_the_dtype_is_the_calls_and_not_the_weights(device, expected):
    with kmint.batch_invariant(), torch.autocast(device, torch.bfloat16):
        model_on(device)(torch.randn(3, 16, device=device))
    assert {arguments[0] for arguments in expected} == {BFLOAT16}


def test_a_product_that_is_no_layer_names_none(device, expected):
    model, x = nn.Identity(), torch.randn(3, 16, device=device)
    model.unused = nn.Linear(16, 8)
    model.register_forward_hook(lambda *_: x @ x.T)
    with kmint.batch_invariant():
        model(x)
        x.T @ x
    assert expected == []


def test_a_warm_process_does_not_look_for_the_model(device, expected, monkeypatch):
    model = model_on(device)
    monkeypatch.setattr(_native, "has_compiled_ahead", lambda: False)
    monkeypatch.delattr(nn.Module, "modules")
    with kmint.batch_invariant():
        model(torch.randn(3, 16, device=device))
    assert expected == []
