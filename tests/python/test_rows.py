"""argmax, topk, softmax_topk and log_softmax on any view."""

import pytest
import torch
from checks import assert_close, randn, same_bits

import kmint
from kmint._rows import softmax_rows

V = 333

VIEWS = {
    "packed": lambda x: x[0, :, :V].contiguous(),
    "padded": lambda x: x[0, :, 1 : V + 1],
    "one row": lambda x: x[0, 0, :V],
    "no rows": lambda x: x[0, :0, :V],
    "three dimensions": lambda x: x[..., :V],
    "uneven rows": lambda x: x[:, 1:3, :V],
    "every other column": lambda x: x[0, :, ::2],
    "transposed": lambda x: x[0, :, :V].T.contiguous().T,
    "expanded": lambda x: x[0, :1, :V].expand(3, V),
}


@pytest.fixture(params=VIEWS)
def logits(request, device):
    """Widened from BF16, so there are ties."""
    return VIEWS[request.param](randn(device, 3, 4, 2 * V).float())


def best(logits, k):
    return logits.sort(dim=-1, descending=True, stable=True).indices[..., :k]


def strided_like(x):
    buffer = x.new_zeros((*x.shape[::-1], 2))
    return buffer[..., 0].permute(tuple(range(x.dim()))[::-1])


def test_argmax(logits):
    expected = best(logits, 1)[..., 0]
    assert same_bits(kmint.argmax(logits), expected)
    out = strided_like(expected)
    assert kmint.argmax(logits, out=out) is out
    assert same_bits(out, expected)


def test_topk(logits):
    values, indices = kmint.topk(logits, 10)
    assert same_bits(indices, best(logits, 10))
    assert same_bits(values, logits.gather(-1, indices))
    out = strided_like(values), strided_like(indices)
    kmint.topk(logits, 10, out=out)
    assert same_bits(out[0], values)
    assert same_bits(out[1], indices)


def test_softmax_topk(logits):
    probabilities, indices = kmint.softmax_topk(logits, 4)
    assert same_bits(indices, best(logits, 4))
    assert_close(probabilities, logits.double().softmax(-1).gather(-1, indices))

    assert_close(
        kmint.softmax_topk(logits, 4, temperature=2)[0], (logits / 2).softmax(-1).gather(-1, indices)
    )

    temperature = torch.rand((*logits.shape[:-1], 1), device=logits.device) + 0.5
    out = strided_like(probabilities), strided_like(indices)
    kmint.softmax_topk(logits, 4, temperature=temperature, log=True, out=out)
    assert same_bits(out[1], indices)
    assert_close(out[0], (logits.double() / temperature).log_softmax(-1).gather(-1, indices))


@pytest.mark.parametrize("k", [1, 10, 300])
def test_int32_indices(device, k):
    logits = randn(device, 3, V)
    expected = best(logits, k).int()
    assert same_bits(kmint.argmax(logits, index_dtype=torch.int32), expected[:, 0])
    assert same_bits(kmint.topk(logits, k, index_dtype=torch.int32)[1], expected)
    out = strided_like(expected.float()), strided_like(expected)
    assert same_bits(kmint.softmax_topk(logits, k, out=out)[1], expected)


@pytest.mark.parametrize("temperature", [0, -1.0])
def test_a_temperature_of_zero_or_below_is_greedy(device, temperature):
    logits = randn(device, 3, V).clamp(max=1)  # the best is tied
    certain = torch.tensor([1.0, 0, 0], device=device).expand(3, 3)
    probabilities, indices = kmint.softmax_topk(logits, 3, temperature=temperature)
    assert same_bits(indices, best(logits, 3))
    assert same_bits(probabilities, certain)
    assert same_bits(kmint.softmax_topk(logits, 3, temperature=temperature, log=True)[0], certain.log())


def test_softmax_has_the_bits_of_softmax_topk(device):
    logits = randn(device, 3, V).float()
    result = softmax_rows("softmax", logits, None, None, open_shape=True)
    assert_close(result, logits.double().softmax(-1))
    probabilities, indices = kmint.softmax_topk(logits, V)
    assert same_bits(result.gather(-1, indices), probabilities)


def test_log_softmax(logits):
    result = kmint.log_softmax(logits)
    assert_close(result, logits.double().log_softmax(-1))
    assert same_bits(kmint.log_softmax(logits, out=strided_like(result)), result)
    assert same_bits(kmint.log_softmax(logits, open_shape=True), result)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_output_dtypes(device, dtype):
    logits = randn(device, 3, V, dtype=dtype)
    assert kmint.topk(logits, 2)[0].dtype == dtype
    assert kmint.softmax_topk(logits, 2)[0].dtype == torch.float32
    assert kmint.log_softmax(logits).dtype == dtype
    wide = kmint.log_softmax(logits, out_dtype=torch.float32)
    assert wide.dtype == torch.float32
    assert_close(wide, logits.double().log_softmax(-1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_log_softmax_gradient(device, dtype):
    logits = randn(device, 2, 3, V, dtype=dtype).requires_grad_()
    grad = randn(device, 2, 3, V, dtype=torch.float32)
    (result,) = torch.autograd.grad(kmint.log_softmax(logits, out_dtype=torch.float32), logits, grad)
    assert result.dtype == dtype
    assert_close(result, grad.double() - logits.double().softmax(-1) * grad.double().sum(-1, keepdim=True))


@pytest.mark.parametrize(("k", "message"), [(0, "k is 0"), (-1, "k is -1"), (2049, "2048"), (10**12, "3000")])
def test_k_out_of_range(device, k, message):
    with pytest.raises(ValueError, match=message):
        kmint.topk(randn(device, 2, 3000), k)


def test_bad_arguments(device):
    logits = randn(device, 2, 3, V)
    with pytest.raises(ValueError, match="one per row"):
        kmint.softmax_topk(logits, 1, temperature=torch.ones(3, 2, device=device))
    with pytest.raises(ValueError, match="needs a dimension"):
        kmint.argmax(logits[0, 0, 0])
    with pytest.raises(NotImplementedError, match="i64"):
        kmint.argmax(logits.long())
    with pytest.raises(ValueError, match=r"must be torch\.int64"):
        kmint.argmax(logits, out=torch.zeros(2, 3, device=device))
    with pytest.raises(NotImplementedError, match="i64 or i32"):
        kmint.argmax(logits, index_dtype=torch.uint8)
