"""Attention's gradients against FP64. On a GPU these reach PyTorch's fused kernels, and on the CPU only the
products on blocks of queries."""

import itertools

import pytest
import torch
from checks import randn
from torch.nn.functional import scaled_dot_product_attention as sdpa

import kmint
from kmint import _attention_backward


def exact(query, key, value, mask=None, sinks=None, *, causal=False, scale=None, softcap=None):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    logits = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        logits = (logits / softcap).tanh() * softcap
    if mask is not None:
        logits = logits.where(mask, -torch.inf) if mask.dtype == torch.bool else logits + mask
    if causal:
        logits = logits.where(logits.new_ones(logits.shape[-2:]).tril() > 0, -torch.inf)
    if sinks is None:  # a column that takes all of a query's weight if it sees no key, and otherwise none
        last = logits.new_zeros(()).where(logits.amax(-1, keepdim=True) == -torch.inf, -torch.inf)
    else:
        last = sinks.view(-1, 1, 1).expand(*logits.shape[:-1], 1)
    return torch.cat([logits, last], -1).softmax(-1)[..., :-1] @ value


def gradients(function, inputs, grad, **options):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    return torch.autograd.grad(function(*inputs, **options), [x for x in inputs if x.requires_grad], grad)


def assert_right(found, function, inputs, grad, **options):
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    tolerance = {torch.bfloat16: 1.5e-2, torch.float16: 2e-3, torch.float32: 2e-5}[grad.dtype]
    for x, y in zip(found, gradients(function, wide, grad.double(), **options), strict=True):
        assert x.shape == y.shape
        # With one visible key, terms of about 10 cancel to exactly zero. In FP32, their rounding is left.
        floor = 0.01 * tolerance if y.any() else max(0.01 * tolerance, 4e-6)
        assert (x - y).norm() <= tolerance * y.norm() + floor * y.numel() ** 0.5


def check(inputs, function=kmint.attention, **options):
    query, _, value = inputs[:3]
    grad = randn(query.device, *query.shape[:3], value.shape[3], dtype=query.dtype)
    assert_right(gradients(function, inputs, grad, **options), exact, inputs, grad, **options)


def projections(device, batch=2, tokens=128, heads=(8, 8, 8), width=64, dtype=torch.bfloat16):
    return [randn(device, batch, tokens, count, width, dtype=dtype).transpose(1, 2) for count in heads]


@pytest.mark.parametrize(("tokens", "order"), [(128, (False, True)), (256, (True, False))])
def test_the_mode_and_stock_training_leave_each_other_alone(device, tokens, order):
    inputs = [*projections(device, tokens=tokens), randn(device, 2, 8, tokens, tokens) > -1]
    for enabled in order:
        with kmint.batch_invariant(enabled, ops="attention"):
            check(inputs, sdpa)


@pytest.mark.parametrize("masked", [False, True])
def test_misaligned_operands(device, masked):
    inputs = [x[..., 1:] for x in projections(device, width=65)]
    check(inputs + [randn(device, 2, 1, 128, 129)[..., 1:]] * masked)
    check([randn(device, 2 * 8 * 128 * 64 + 1)[1:].view(2, 8, 128, 64) for _ in range(3)], causal=True)


@pytest.mark.parametrize("tokens", [64, 192, 100])
@pytest.mark.parametrize("kind", ["boolean", "with causal", "minus infinity", "lowest"])
def test_left_padding_whose_queries_see_no_key(device, tokens, kind):
    at = torch.arange(tokens, device=device)
    mask = at >= torch.tensor([0, 37], device=device).view(2, 1, 1, 1)
    if kind != "with causal":
        mask = mask & (at <= at[:, None])
    if kind in ("minus infinity", "lowest"):
        mask = (
            mask.bfloat16().log().clamp(torch.finfo(torch.bfloat16).min if kind == "lowest" else -torch.inf)
        )
    check([*projections(device, tokens=tokens, heads=(4, 2, 2)), mask], causal=kind == "with causal")


@pytest.mark.parametrize("scale", [0.0, -0.125, 1e-40])
@pytest.mark.parametrize("causal", [False, True])
def test_a_scale_of_zero_or_less(device, scale, causal):
    check(projections(device, tokens=100), scale=scale, causal=causal)


def test_a_batch_of_65536(device):
    check(projections(device, 65536, 3, (1, 1, 1), 8), causal=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize(
    ("heads", "queries", "keys", "widths"),
    [
        ((6, 2, 3), 33, 33, (20, 20)),
        ((4, 1, 1), 1, 97, (64, 64)),
        ((2, 2, 2), 70, 129, (192, 128)),
        ((4, 2, 2), 129, 70, (256, 256)),
        ((1, 1, 1), 5, 1, (1, 3)),
    ],
)
def test_any_shape_and_mask(device, monkeypatch, dtype, heads, queries, keys, widths):
    monkeypatch.setattr(_attention_backward, "_BLOCK_SCORES", 20000)
    shapes = zip(heads, (queries, keys, keys), (widths[0], *widths), strict=True)
    inputs = [randn(device, 2, *shape, dtype=dtype) for shape in shapes]
    sizes = (2, heads[0], queries, keys), (2, 1, 1, keys), (1, 1, queries, keys)
    biases = [randn(device, *size, dtype=dtype) for size in sizes]
    masks = [[], *([bias] for bias in biases), *([bias > 0] for bias in biases), [biases[0].float()]]
    for mask, causal in itertools.product(masks, (False, True)):
        check(inputs + mask, causal=causal)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1500), (20, 1500), (1100, 1100)])
def test_keys_of_several_segments(device, queries, keys):
    """Few queries are split over the segments, and then the merge writes their log-sum-exps."""
    inputs = [randn(device, 1, *shape, 64) for shape in ((2, queries), (1, keys), (1, keys))]
    check(inputs, causal=queries == keys)


def test_a_second_derivative(device):
    def slope(function):
        def of(*inputs):
            (first,) = torch.autograd.grad(
                function(*inputs, causal=True).sin().sum(), inputs[0], create_graph=True
            )
            return first

        return of

    inputs = projections(device, tokens=9, heads=(4, 2, 2), width=8, dtype=torch.float32)
    grad = torch.randn_like(inputs[0])
    assert_right(gradients(slope(kmint.attention), inputs, grad), slope(exact), inputs, grad)


@pytest.mark.parametrize("window", [None, 1, 40])
@pytest.mark.parametrize("softcap", [None, 2.0])
@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("starts", [[3, 4, 4, 170, 237], [0, 1, 1, 2]])
def test_packed_sequences(device, monkeypatch, starts, window, softcap, has_sinks):
    monkeypatch.setattr(_attention_backward, "_BLOCK_SCORES", 20000)
    at, bounds = torch.arange(240, device=device), torch.tensor(starts, dtype=torch.int32, device=device)
    sequence = torch.searchsorted(bounds, at, right=True)
    inside = (at >= starts[0]) & (at < starts[-1])
    mask = (sequence == sequence[:, None]) & inside & (at > at[:, None] - (window or 240))

    def packed(query, key, value, sinks=None):
        operands = (x.transpose(0, 1)[None] for x in (query, key, value))
        return exact(*operands, mask, sinks, causal=True, softcap=softcap)[0].transpose(0, 1)

    *inputs, grad = (randn(device, 240, heads, 64) for heads in (4, 2, 2, 4))
    sinks = [randn(device, 4, dtype=torch.float32)] * has_sinks
    stale = [x.where(inside.view(-1, 1, 1), torch.nan) for x in inputs]
    longest = int(bounds.diff().max())

    def ours(query, key, value, sinks=None):
        options = {"max_length": longest, "window": window, "softcap": softcap, "sinks": sinks}
        return kmint.varlen_attention(query, key, value, bounds, **options)

    found = gradients(ours, stale + sinks, grad)
    assert_right(found, packed, inputs + sinks, grad)


@pytest.mark.gpu
@pytest.mark.parametrize("softcap", [None, 30.0])
def test_packed_memory_is_linear_in_the_length(softcap):
    *inputs, grad = (randn("cuda", 32768, heads, 128) for heads in (8, 2, 2, 8))
    starts = torch.tensor([0, 32768], dtype=torch.int32, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    gradients(kmint.varlen_attention, inputs, grad, starts=starts, max_length=32768, softcap=softcap)
    assert torch.cuda.max_memory_allocated() - before < 40 * grad.nbytes  # FP32 scores would be 512
