"""Random operands, and comparisons with FP64."""

import torch


def randn(device, *shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=device).to(dtype)


def same_bits(x, y):
    return x.dtype == y.dtype and x.shape == y.shape and torch.equal(_bytes(x), _bytes(y))


def _bytes(x):
    return x.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)


def assert_product(result, a, b, bias=None, *, c=None):
    """Each element is within c * sum |a * b| of FP64, plus its type's rounding. c defaults to K * 2^-23."""
    a, b = a.detach().double(), b.detach().double()
    exact, scale = a @ b, a.abs() @ b.abs()
    if bias is not None:
        exact, scale = exact + bias.detach().double(), scale + bias.detach().double().abs()
    assert result.shape == exact.shape
    c = c or (a.shape[-1] + 1) * torch.finfo(torch.float32).eps
    number = torch.finfo(result.dtype)
    bound = c * scale + (exact.abs() + number.smallest_normal) * number.eps / 2
    assert ((result.detach().double() - exact).abs() <= bound).all()


def assert_close(result, exact):
    """For a result that was computed in FP32 and rounded once."""
    tolerance = max(torch.finfo(result.dtype).eps, 1e-5)
    torch.testing.assert_close(result.double(), exact.double(), rtol=tolerance, atol=1e-5, equal_nan=True)
