"""The router, against the models' own formulas in FP64."""

import pytest
import torch
from checks import assert_close, randn, same_bits

import kmint

# The experts, k, whether there is a bias, and the options.
MODELS = {
    "Mixtral": (8, 2, False, {"renormalize": True}),
    "Qwen3": (128, 8, False, {"renormalize": True}),
    "DeepSeek-V2": (160, 6, False, {"groups": 8, "top_groups": 3, "scale": 16}),
    "DeepSeek-V3": (
        256,
        8,
        True,
        {"scoring": "sigmoid", "groups": 8, "top_groups": 4, "renormalize": True, "scale": 2.5},
    ),
    "Kimi-K2": (
        384,
        8,
        True,
        {"scoring": "sigmoid", "groups": 1, "top_groups": 1, "renormalize": True, "scale": 2.827},
    ),
    "GLM-4.5": (160, 8, True, {"scoring": "sigmoid", "renormalize": True, "scale": 2.5}),
}


def reference(logits, k, bias, scoring="softmax", groups=1, top_groups=1, renormalize=False, scale=1):
    scores = logits.double().sigmoid() if scoring == "sigmoid" else logits.double().softmax(-1)
    grouped = (scores if bias is None else scores + bias).detach().unflatten(-1, (groups, -1))
    group_scores = grouped.topk(1 if bias is None else 2).values.sum(-1)
    dropped = group_scores.sort(descending=True, stable=True).indices[..., top_groups:]
    grouped = grouped.scatter(-2, dropped[..., None].expand(*dropped.shape, grouped.shape[-1]), -torch.inf)
    experts = grouped.flatten(-2).sort(descending=True, stable=True).indices[..., :k]
    weights = scores.gather(-1, experts)
    return scale * weights / (weights.sum(-1, keepdim=True) if renormalize else 1), experts.int()


@pytest.mark.parametrize("model", MODELS)
def test_models_and_their_gradients(device, model):
    count, k, biased, options = MODELS[model]
    logits = randn(device, 3, 11, count).float().requires_grad_()  # widened from BF16, so there are ties
    bias = torch.nn.Parameter(randn(device, count, dtype=torch.float32) / 8) if biased else None
    weights, experts = kmint.route(logits, k, bias=bias, **options)
    exact_weights, exact_experts = reference(logits, k, bias, **options)
    assert same_bits(experts, exact_experts)
    assert weights.dtype == torch.float32
    assert_close(weights, exact_weights)
    grad = torch.randn_like(weights)
    assert_close(
        torch.autograd.grad(weights, logits, grad)[0], torch.autograd.grad(exact_weights, logits, grad)[0]
    )


def test_shared_experts_are_more_columns(device):
    logits = randn(device, 5, 256).float().requires_grad_()
    options = {"scoring": "sigmoid", "renormalize": True, "scale": 2.5}
    routed = kmint.route(logits, 8, **options)
    weights, experts = kmint.route(logits, 8, **options, shared_experts=2, shared_weight=0.375)
    assert same_bits(weights[:, :8], routed[0])
    assert same_bits(experts[:, :8], routed[1])
    assert weights[:, 8:].tolist() == [[0.375, 0.375]] * 5
    assert experts[:, 8:].tolist() == [[256, 257]] * 5
    grad = torch.randn_like(weights)
    assert same_bits(
        torch.autograd.grad(weights, logits, grad)[0], torch.autograd.grad(routed[0], logits, grad[:, :8])[0]
    )


def test_views_and_outputs(device):
    logits = randn(device, 128, 5).T
    weights, experts = kmint.route(logits.contiguous(), 4)
    wider = torch.zeros(5, 5, device=device), torch.zeros(5, 5, dtype=torch.int32, device=device)
    kmint.route(logits, 4, out=(wider[0][:, :4], wider[1][:, :4]))
    for buffer, expected in zip(wider, (weights, experts), strict=True):
        assert same_bits(buffer, torch.nn.functional.pad(expected, (0, 1)))
    assert same_bits(kmint.route(logits[3], 4)[0], weights[3])
    assert kmint.route(logits[:0], 4)[1].shape == (0, 4)


def test_it_compiles_into_one_graph(device):
    def step(logits):
        return kmint.route(logits, 2, scoring="sigmoid", renormalize=True)

    logits = randn(device, 4, 8).float().requires_grad_()
    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    results = compiled(logits), step(logits)
    assert all(map(same_bits, *results))
    assert_close(*(torch.autograd.grad(weights[:, 0].sum(), logits)[0] for weights, _ in results))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 0}, "k is 0"),
        ({"k": 33}, "k is 33; it must be from 1 to 32"),
        ({"k": 17, "groups": 8, "top_groups": 1}, "at most the 16 experts to choose from"),
        ({"k": 2, "groups": 3, "top_groups": 1}, "groups is 3; .* divide the 128 experts"),
        ({"k": 2, "groups": 8}, "top_groups is 0"),
        ({"k": 2, "top_groups": 2}, "top_groups is 2"),
        ({"k": 32, "shared_experts": 1}, "k is 32; it must be from 1 to 31"),
        ({"k": 2, "shared_experts": -1}, "shared_experts is -1"),
        ({"k": 2, "scoring": "relu"}, "scoring is 'relu'"),
        ({"k": 2, "scale": 0}, "scale is 0"),
        ({"k": 2, "scale": torch.inf}, "must be finite"),
    ],
    ids=str,
)
def test_bad_arguments(device, options, message):
    with pytest.raises(ValueError, match=message):
        kmint.route(randn(device, 2, 128), **options)
