"""`find_batch_dependence` names the first operator whose bits vary with the batch."""

import inspect

import pytest
import torch
from checks import randn

import kmint

from . import families


@torch.library.custom_op("kmint_test::leaky", mutates_args=())
def leaky(x: torch.Tensor) -> torch.Tensor:
    """One bit of one element of the second row depends on the batch."""
    result = x.clone()
    if len(x) > 1:
        result.view(torch.int16)[1, 2, 3] ^= 1
    return result


def line_of(function, offset):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + offset}"


def test_it_names_the_operator_and_its_place(device):
    def model(x, scale):
        hidden = leaky((x * scale).flatten(0, 1).flip(0).flip(0).view_as(x))
        return (hidden * 2).float().sum(1)

    x, scale = randn(device, 4, 5, 8), randn(device, 4, 1, 1)
    with kmint.batch_invariant():
        assert kmint.find_batch_dependence(model, x, scale) is None
        found = kmint.find_batch_dependence(model, x, scale, row=1)
    assert (found.operator, found.location) == ("kmint_test.leaky.default", line_of(model, 1))


def test_it_finds_where_a_statistic_of_the_whole_batch_reaches_the_row(device):
    found = kmint.find_batch_dependence(
        lambda x: x / x.abs().amax(), torch.arange(12.0, device=device).view(3, 4)
    )
    assert found.operator == "aten.div.Tensor"


def test_it_finds_a_kernel_that_bypasses_the_dispatcher():
    def model(x):
        buffer = torch.empty(len(x), 16)
        buffer.numpy()[:, :8] = x.numpy() + len(x)
        return buffer[:, :8].relu()

    found = kmint.find_batch_dependence(model, torch.rand(3, 8))
    assert found == ("a kernel outside PyTorch's dispatcher", line_of(model, 1))


@pytest.mark.parametrize("experts", ["grouped_mm", "eager"])
def test_it_finds_nothing_in_an_expert_model_in_the_mode(device, experts):
    model = families.build("mixtral", device, hidden=1024 if device == "cuda" else 64)
    model.set_experts_implementation(experts)
    tokens = torch.randint(2, families.VOCABULARY, (3, 4), device=device)
    with kmint.batch_invariant(), torch.no_grad():
        assert kmint.find_batch_dependence(lambda ids: model(ids).logits, tokens, row=2) is None


def test_it_needs_a_batch():
    with pytest.raises(ValueError, match="first size of 2 or more"):
        kmint.find_batch_dependence(torch.neg, torch.ones(1, 4))


@pytest.mark.parametrize("extra_step", [False, True])
def test_a_line_that_runs_at_two_widths_is_still_blamed(device, extra_step):
    layers = [torch.nn.Linear(*sizes, device=device) for sizes in ((8, 16), (16, 32))]

    def model(x):
        for layer in layers + [torch.nn.Identity()] * (extra_step and len(x) > 1):
            x = layer(x)
            x = x - x.mean(0)
        return x.tanh()

    with kmint.batch_invariant():
        found = kmint.find_batch_dependence(model, torch.randn(4, 8, device=device))
    assert found == ("aten.sub.Tensor", line_of(model, 3))
