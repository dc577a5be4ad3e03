"""The whole expert layer: against FP64, against its parts bit for bit, and alone against in a batch."""

import pytest
import torch
from experts import Layer, choices

import kmint

KINDS = [torch.bfloat16, torch.float16, "tensor", "row", "block"]


def relative_error(found, exact):
    return ((found.double() - exact).norm(dim=-1) / exact.norm(dim=-1)).max().item()


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("kind", KINDS)
def test_against_fp64(device, kind, activation):
    layer = Layer.random(12, 384, 256, kind, device, bias=True, activation=activation)
    x, routing = layer.tokens(37), choices(37, 12, 3, device)
    # Five roundings to 16 bits, or two to FP8's 4, each of which errs by under a quarter of eps on average.
    bound = 5 / 4 * torch.finfo(kind).eps if isinstance(kind, torch.dtype) else 2 / 4 * 2**-3
    assert relative_error(layer(x, *routing), layer.exact(x, *routing)) < bound


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_has_the_bits_of_its_parts(kind):
    layer = Layer.random(12, 400, 384, kind, "cuda", bias=True)
    for tokens in (1, 5, 40, 130, 250, 600, 2500):
        x, routing = layer.tokens(tokens), choices(tokens, 12, 3, "cuda", skew=1.0)
        assert torch.equal(layer(x, *routing), layer.composed(x, *routing)), f"{tokens} tokens"


@pytest.mark.gpu
def test_static_and_power_of_two_scales():
    layer = Layer.random(12, 400, 384, "tensor", "cuda")
    inputs = layer.tokens(40), *choices(40, 12, 3, "cuda")
    first, second = torch.tensor([0.01, 0.03], device="cuda")
    found = layer(*inputs, gate_up_input_scale=first, down_input_scale=second)
    assert torch.equal(found, layer.composed(*inputs, input_scales=(first, second)))
    assert not torch.equal(found, layer(*inputs))

    layer = Layer.random(12, 400, 384, "block", "cuda")
    assert torch.equal(layer(*inputs, ue8m0=True), layer.composed(*inputs, ue8m0=True))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [torch.bfloat16, "row"])
def test_odd_sizes_and_strides(kind):
    layer = Layer.random(5, 203, 61, kind, "cuda")
    x = layer.tokens(2 * 70)[::2]
    weights, experts = (tensor.T.contiguous().T for tensor in choices(70, 5, 3, "cuda"))
    weights, experts = weights.repeat(1, 4), experts.long().repeat(1, 4)  # 12 choices, which repeat
    assert torch.equal(layer(x, weights, experts), layer.composed(x, weights, experts))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [torch.bfloat16, "block"])
@pytest.mark.parametrize("shape", [(128, 2048, 768), (64, 7168, 256)])
def test_a_token_has_the_same_bits_in_any_batch_and_in_a_graph(kind, shape):
    layer = Layer.random(*shape, kind, "cuda")
    own = layer.tokens(1), *choices(1, shape[0], 8, "cuda")
    alone = layer(*own)
    for tokens in (2, 16, 64, 512, 4096):
        batch = layer.tokens(tokens), *choices(tokens, shape[0], 8, "cuda")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            replayed = layer(*batch)
        for trial, skew in enumerate((0.0, 1.0, 100.0)):
            at = (tokens - 1) * trial // 2
            fresh = layer.tokens(tokens), *choices(tokens, shape[0], 8, "cuda", skew)
            for tensor, values, row in zip(batch, fresh, own, strict=True):
                tensor.copy_(values)[at] = row[0]
            graph.replay()
            assert torch.equal(replayed[at], alone[0]), f"{tokens} tokens, skew {skew}"
            assert torch.equal(replayed, layer(*batch))


@pytest.mark.parametrize("kind", [torch.bfloat16, "block"])
def test_other_ranks_experts_and_padding_add_nothing(device, kind):
    layer = Layer.random(12, 384, 256, kind, device, bias=True)
    x, (weights, experts) = layer.tokens(20), choices(20, 12, 3, device)
    wanted = layer(x, weights[:, :2], experts[:, :2])
    experts[:, 2] = torch.tensor([-1, 12, -(2**31), 2**31 - 1] * 5)
    weights[:, 2] = x[17] = torch.nan
    experts[19] = -1
    found = layer(x, weights, experts)
    assert torch.equal(found[:17], wanted[:17])
    assert found[17].isnan().all()
    assert not found[19].any()
    assert not layer(x, weights, torch.full_like(experts, -1)).any()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("hidden", [384, 75])
def test_a_lone_token_needs_no_order_among_its_choices(device, dtype, hidden):
    layer = Layer.random(12, hidden, 256, torch.bfloat16, device, bias=True)
    rows = [[11, 0, 5, 5, -1, 12], [-1, 12, -1, 2**31 - 1, -7, 40], [3, 3, 3, 3, 3, 3]]
    experts = torch.tensor(rows, device=device, dtype=dtype).t().contiguous().t()
    x, weights = layer.tokens(3), torch.rand(3, 6, device=device)
    alone = [layer(x[i : i + 1], weights[i : i + 1], experts[i : i + 1]) for i in range(3)]
    assert torch.equal(torch.cat(alone), layer(x, weights, experts))


def test_no_tokens_leading_dimensions_a_scale_and_in_place(device):
    layer = Layer.random(12, 384, 256, torch.bfloat16, device)
    assert layer(layer.tokens(0), *choices(0, 12, 3, device)).shape == (0, 384)
    x, routing = layer.tokens(6), choices(6, 12, 3, device)
    wanted = layer(x, *routing)
    assert torch.equal(
        layer(*(tensor.unflatten(0, (2, 3)) for tensor in (x, *routing))).flatten(0, 1), wanted
    )
    assert torch.equal(layer(x, *routing, scale=-4), wanted * -4)
    assert layer(x, *routing, out=x) is x
    assert torch.equal(x, wanted)


def test_compiles_whole(device):
    layer = Layer.random(12, 384, 256, "block", device)
    compiled = torch.compile(
        lambda *inputs: layer(*inputs), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for tokens in (5, 9):
        inputs = layer.tokens(tokens), *choices(tokens, 12, 3, device)
        assert torch.equal(compiled(*inputs), layer(*inputs))


def test_refusals(device):
    layer = Layer.random(4, 256, 128, "block", device)
    x, routing = layer.tokens(3), choices(3, 4, 2, device)
    with pytest.raises(ValueError, match=r"must be \[tokens, h\], \[E, 2 I, h\] and \[E, h, I\]"):
        kmint.moe(x, layer.gate_up, layer.down.mT, *routing)
    with pytest.raises(ValueError, match="gate_up_scale is missing"):
        kmint.moe(x, layer.gate_up, layer.down, *routing)
    layer.down_scale = torch.ones(4, device=device)
    with pytest.raises(ValueError, match="if one is per block, both must be"):
        layer(x, *routing)
    with pytest.raises(NotImplementedError, match="requires a gradient"):
        layer(x.requires_grad_(), *routing)
