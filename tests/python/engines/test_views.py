"""Joining tensors without a copy."""

import pytest
import torch

from kmint.engines.views import JoinsInPlace, joined_view

BUFFER = torch.arange(4 * 3 * 10.0).view(4, 3, 10)


@pytest.mark.parametrize(
    ("first", "second", "is_view"),
    [
        pytest.param(BUFFER[..., 1:5], BUFFER[..., 5:8], True, id="adjacent"),
        pytest.param(BUFFER[:, 0, :5].unsqueeze(1), BUFFER[:, 0, 5:].unsqueeze(1), True, id="one head"),
        pytest.param(BUFFER[..., :4], BUFFER[..., 5:], False, id="a gap"),
        pytest.param(BUFFER[..., 5:], BUFFER[..., :5], False, id="swapped"),
        pytest.param(BUFFER[..., :5], BUFFER.clone()[..., 5:], False, id="another buffer"),
        pytest.param(BUFFER[:2, :, :5], BUFFER[::2, :, 5:], False, id="other rows"),
        pytest.param(BUFFER[..., :4], BUFFER[..., 4::2], False, id="strided columns"),
        pytest.param(BUFFER[..., :5], BUFFER.view(torch.int32)[..., 5:], False, id="another dtype"),
    ],
)
def test_cat_is_a_view_only_of_adjacent_rows(first, second, is_view):
    result = torch.cat([first.as_subclass(JoinsInPlace), second], dim=-1)
    assert type(result) is torch.Tensor
    assert result.equal(torch.cat([first, second], dim=-1))
    assert (result.data_ptr() == first.data_ptr()) == is_view


def test_other_joins_are_copies():
    first, second = BUFFER[..., :5].as_subclass(JoinsInPlace), BUFFER[..., 5:]
    assert torch.cat([first, second], dim=0).shape == (8, 3, 5)
    assert torch.cat([first, second, second], dim=-1).shape == (4, 3, 15)
    assert joined_view(BUFFER[:2, :, :5], second) is None
