"""The sampler: its arguments on any device, and its distribution on a GPU."""

import math

import numpy as np
import pytest
import torch
from checks import assert_close, randn, same_bits
from standins.sampling import FILTER_ORDERS, documented_draw, filtered

import kmint

# Both of the kernel's methods, each with every filter.
SETTINGS = [
    {},
    {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
    {"temperature": 1.5, "top_k": 100, "top_p": 0.8, "min_p": 0.15},
    {"top_p": 0.6},
    {"temperature": 1.25, "min_p": 0.05},
    {"temperature": 2.0, "top_k": 700},
    {"temperature": 2.0, "top_k": 900, "top_p": 0.4, "min_p": 0.1},
]
each_setting = pytest.mark.parametrize("settings", SETTINGS, ids=lambda given: ",".join(given) or "none")
each_order = pytest.mark.parametrize("order", FILTER_ORDERS)


def model_logits(device, *shape):
    """Widened from BF16, so there are ties, with every seventh token masked."""
    logits = (2 * randn(device, *shape)).float()
    logits[..., ::7] = -math.inf
    return logits


@each_setting
@each_order
def test_the_documented_function_reproduces_draws(device, settings, order):
    logits = model_logits(device, 16, 5003)
    seeds = torch.randint(-(2**63), 2**63 - 1, (16,), device=device)
    positions = torch.arange(-1, 15, device=device, dtype=torch.int32)
    tokens, logs = kmint.sample(
        logits, seeds, positions, **settings, filter_order=order, log_probability="filtered"
    )
    for row, seed, position, token, log in zip(
        logits.cpu().numpy(), seeds.tolist(), positions.tolist(), tokens.tolist(), logs.tolist(), strict=True
    ):
        assert token == documented_draw(row, seed, position, **settings, filter_order=order)
        exact = filtered(row.astype(np.float64), **settings, filter_order=order)
        assert log == pytest.approx(math.log(exact[token]), abs=5e-6)


def count_draws(row, draws, *, by_seed=False, **settings):
    varied = torch.arange(draws, device="cuda")
    seeds, positions = (varied, 5) if by_seed else (2027, varied)
    tokens, _ = kmint.sample(row.expand(draws, -1), seeds, positions, **settings)
    return torch.bincount(tokens, minlength=len(row)).cpu().numpy()


def chi_squared_deviations(counts, probabilities):
    """Pearson's statistic as a standard normal (Wilson and Hilferty). Rare tokens share a cell."""
    expected = probabilities * counts.sum()
    rare = expected < 10
    found, expected = (np.append(x[~rare], x[rare].sum()) for x in (counts, expected))
    found, expected = found[expected > 0], expected[expected > 0]
    variance = 2 / (9 * (len(expected) - 1))
    return (
        np.cbrt(((found - expected) ** 2 / expected).sum() / (len(expected) - 1)) - 1 + variance
    ) / variance**0.5


@pytest.mark.gpu
@each_setting
@each_order
def test_frequencies_and_the_kept_set(settings, order):
    row = model_logits("cuda", 5003)
    exact = filtered(row.double().cpu().numpy(), **settings, filter_order=order)
    counts = count_draws(row, 200_000, by_seed=order == "joint", **settings, filter_order=order)
    assert abs(chi_squared_deviations(counts, exact)) < 4
    assert not counts[exact == 0].any()
    if settings:  # every kept token is then likely enough to be seen
        assert np.array_equal(counts > 0, exact > 0)


@pytest.mark.gpu
@pytest.mark.parametrize("filters", [{"top_k": 50}, {"top_p": 0.9}], ids=str)
def test_a_biased_draw_fails_the_frequency_test(filters):
    row = model_logits("cuda", 5003)
    exact = filtered(row.double().cpu().numpy(), **filters)
    assert chi_squared_deviations(count_draws(row, 200_000, temperature=0.95, **filters), exact) > 8


@pytest.mark.parametrize("top_k", [0, 20])
def test_log_probabilities_have_the_bits_of_the_other_ops(device, top_k):
    logits = model_logits(device, 4, 1500)
    temperature = torch.tensor([0.5, 1, 1.7, 0], device=device)
    options = {"temperature": temperature, "top_k": top_k, "top_p": 0.9}
    tokens, tempered = kmint.sample(logits, 1, 2, **options)
    again, raw = kmint.sample(logits, 1, 2, **options, log_probability="raw")
    assert same_bits(tokens, again)
    assert tokens[3] == logits[3].argmax()
    logs, indices = kmint.softmax_topk(
        logits, 1500, temperature=temperature.where(temperature > 0, 1), log=True
    )
    assert same_bits(tempered, logs[indices == tokens[:, None]])
    assert same_bits(raw, kmint.log_softmax(logits).gather(-1, tokens[:, None])[:, 0])


def test_numbers_tensors_views_and_outputs(device):
    logits = randn(device, 2, 3, 666)[..., ::2]
    tokens, logs = kmint.sample(logits, 2**64 - 5, 7, temperature=0.5, top_k=40, top_p=0.75)
    assert (tokens.dtype, tokens.shape) == (torch.int64, (2, 3))
    assert_close(logs, (logits.double() / 0.5).log_softmax(-1).gather(-1, tokens[..., None])[..., 0])

    def full(value, dtype, *shape):
        return torch.full((2, 3, *shape), value, dtype=dtype, device=device)

    out = full(0, torch.int32, 2)[..., 0], torch.zeros(3, 2, device=device).T
    result = kmint.sample(
        logits,
        full(-5, torch.int64).view(torch.uint64),
        full(7, torch.int32, 1),
        temperature=full(0.5, torch.float32, 1),
        top_k=full(40, torch.int32),
        top_p=full(0.75, torch.float32),
        out=out,
    )
    assert result[0] is out[0]
    assert same_bits(out[0], tokens.int())
    assert same_bits(out[1], logs)
    one = kmint.sample(logits[1, 2], -5, 7, temperature=0.5, top_k=40, top_p=0.75, index_dtype=torch.int32)
    assert same_bits(one[0], out[0][1, 2])
    assert kmint.sample(logits[0, :0], 1, 1)[0].shape == (0,)


def test_it_compiles_into_one_graph(device):
    def step(logits, seeds, top_p):
        return kmint.sample(logits, seeds, 3, temperature=0.7, top_p=top_p, filter_order="joint")

    arguments = randn(device, 4, 333), torch.arange(4, device=device), torch.rand(4, device=device)
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    assert all(map(same_bits, compiled(*arguments), step(*arguments)))


@pytest.mark.gpu
def test_a_graph_follows_its_settings():
    logits = model_logits("cuda", 4, 5003)
    seeds, top_k = torch.arange(4, device="cuda"), torch.zeros(4, dtype=torch.int32, device="cuda")
    kmint.sample(logits, seeds, seeds, top_k=top_k)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = kmint.sample(logits, seeds, seeds, top_k=top_k)
    for k in (1, 1000, 30, 2**30):
        top_k.fill_(k)
        seeds += 4
        graph.replay()
        assert all(map(same_bits, replayed, kmint.sample(logits, seeds, seeds, top_k=top_k)))


def test_bad_arguments(device):
    logits = randn(device, 2, 333)
    with pytest.raises(ValueError, match=r"seeds is \[3\] but logits is \[2, 333\]"):
        kmint.sample(logits, torch.arange(3, device=device), 0)
    with pytest.raises(NotImplementedError, match="top_p is bf16; it must be f32"):
        kmint.sample(logits, 0, 0, top_p=randn(device, 2))
    with pytest.raises(TypeError, match=r"top_k is 0\.9; it must be an integer"):
        kmint.sample(logits, 0, 0, top_k=0.9)
    with pytest.raises(ValueError, match="must fit in 64 bits"):
        kmint.sample(logits, 2**64, 0)
    with pytest.raises(ValueError, match="filter_order is 'vllm'; it must be one of 'sequential'"):
        kmint.sample(logits, 0, 0, filter_order="vllm")


def test_settings_as_people_pass_them(device):
    logits, seeds = randn(device, 3, 333), [5, 2**64 - 1, 7]
    signed = torch.tensor([5, -1, 7], device=device)
    wanted = kmint.sample(logits, signed, 4, temperature=0.5, top_k=9)
    for arguments in (
        (seeds, [4, 4, 4], [0.5] * 3, (9,)),
        (np.array(seeds, np.uint64), np.int64(4), np.float32(0.5), [np.int32(9)] * 3),
        (signed.cpu(), torch.tensor(4), torch.tensor([0.5], device=device), signed.new_full((1,), 9)),
    ):
        found = kmint.sample(logits, *arguments[:2], temperature=arguments[2], top_k=arguments[3])
        assert all(map(torch.equal, found, wanted))
