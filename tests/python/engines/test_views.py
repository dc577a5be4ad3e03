"""Joining tensors without a copy."""

import pytest
import torch

from kmint.engines.views import joined_view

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
        pytest.param(BUFFER[:2, :, :5], BUFFER[..., 5:], False, id="fewer rows"),
        pytest.param(BUFFER[..., :4], BUFFER[..., 4::2], False, id="strided columns"),
        pytest.param(BUFFER[..., :5], BUFFER.view(torch.int32)[..., 5:], False, id="another dtype"),
    ],
)
def test_only_adjacent_rows_are_joined(first, second, is_view):
    result = joined_view(first, second)
    assert (result is not None) == is_view
    if is_view:
        assert result.equal(torch.cat([first, second], dim=-1))
        assert result.data_ptr() == first.data_ptr()
