"""A gradient is right or refused: no op's result is cut off from its inputs without a word."""

import paged
import pytest
import torch
from checks import randn, same_bits
from experts import E4M3, Layer, choices, dequantized, weight_and_scale
from torch.autograd import forward_ad

import kmint

K = 256


def codes(device, *shape):
    return randn(device, *shape, K, dtype=E4M3)


def fp8_moe(scale):
    layer = Layer.random(2, K, 128, "tensor", scale.device)
    layer.down_scale = scale.expand(2).contiguous()
    return layer(layer.tokens(4), *choices(4, 2, 1, scale.device))


def fp8_grouped(scale):
    a, b = codes(scale.device, 4), codes(scale.device, 1, 16).mT
    return kmint.grouped_matmul(a, b, offsets=scale.new_full((1,), 4).int(), a_scale=scale, b_scale=scale)


# Each takes a BF16 `[4, K]` and an FP32 `[1]`, and gives a result that depends on at least one of them.
WITHOUT_GRADIENT = {
    "topk": lambda x, s: kmint.topk(x, 2)[0],
    "softmax_topk": lambda x, s: kmint.softmax_topk(x, 2)[0],
    "softmax_topk, by its temperature": lambda x, s: kmint.softmax_topk(x.detach(), 2, temperature=s)[0],
    "sample": lambda x, s: kmint.sample(x, 1, 2)[1],
    "quantize_fp8, codes": lambda x, s: kmint.quantize_fp8(x)[0],
    "quantize_fp8, scales": lambda x, s: kmint.quantize_fp8(x.view(1, 2, 2, K))[1],
    "act_and_mul": lambda x, s: kmint.act_and_mul(x, out_dtype=E4M3)[0],
    "rms_norm": lambda x, s: kmint.rms_norm(x, None, 1e-5, out_dtype=E4M3)[1],
    "rms_norm, with a residual": lambda x, s: kmint.rms_norm(x, None, 0, residual=x, out_dtype=E4M3)[0][0],
    "bmm_fp8": lambda x, s: kmint.bmm_fp8(x.to(E4M3), codes(x.device, 16).T, 1, 1, x.dtype),
    "bmm_fp8, by a scale": lambda x, s: kmint.bmm_fp8(
        codes(x.device, 4), codes(x.device, 16).T, s, 1, x.dtype
    ),
    "linear, by its weight": lambda x, s: kmint.linear(x.detach(), x.to(E4M3), weight_scale=1),
    "linear, by its scale": lambda x, s: kmint.linear(x, codes(x.device, 16), weight_scale=s),
    "linear, of FP8": lambda x, s: kmint.linear(
        x.to(E4M3), codes(x.device, 16), weight_scale=1, input_scale=1
    ),
    "grouped_matmul": lambda x, s: fp8_grouped(s),
    "moe": lambda x, s: fp8_moe(s),
    "paged_attention": lambda x, s: kmint.paged_attention(
        **paged.Sequences(paged.Layer(1, 1, K), [4], x.device).arguments([paged.Span(0, 0, 4)])
        | {"query": x[:, None], "out": None}
    ),
}


@pytest.mark.parametrize("case", WITHOUT_GRADIENT)
def test_a_backward_pass_raises_only_if_it_reaches_a_result_without_a_gradient(device, case):
    x, scale = randn(device, 4, K).requires_grad_(), torch.ones(1, device=device, requires_grad=True)
    result = WITHOUT_GRADIENT[case](x, scale)
    x.sum().backward()
    with pytest.raises(NotImplementedError, match=f"{case.split(',')[0]}: a backward pass reached"):
        (x.sum() + result.float().mul_(2).sum()).backward()
    with torch.no_grad():
        assert not WITHOUT_GRADIENT[case](x, scale).requires_grad


def test_out_and_tangents_are_refused(device):
    x = randn(device, 4, K)
    with pytest.raises(ValueError, match="out= cannot be differentiated"):
        kmint.topk(x.clone().requires_grad_(), 2, out=kmint.topk(x, 2))
    with forward_ad.dual_level():
        kmint.topk(x, 2)
        with pytest.raises(NotImplementedError, match="forward mode"):
            kmint.topk(forward_ad.make_dual(x, x), 2)


def test_compiled_code_raises_only_if_the_loss_uses_the_result(device):
    torch._dynamo.reset()
    step = torch.compile(lambda x: (x * 2, kmint.topk(x, 2)[0]), fullgraph=True, backend="aot_eager")
    x = randn(device, 4, K).requires_grad_()
    step(x)[0].sum().backward()
    assert (x.grad == 2).all()
    with pytest.raises(NotImplementedError, match="topk: a backward pass reached"):
        step(x)[1].sum().backward()


def assert_near(found, exact, epsilons):
    for x, y in zip(found, exact, strict=True):
        assert x.shape == y.shape
        assert (x - y).norm() <= epsilons * y.norm()


@pytest.mark.parametrize("gate", [None, "silu"])
@pytest.mark.parametrize("kind", ["tensor", "row", "block"])
def test_an_fp8_layer_gives_its_input_and_bias_their_gradients(device, kind, gate):
    n = 512 if gate else 400
    weight, scale = (x[0] for x in weight_and_scale(1, n, 272, kind, device))
    inputs = randn(device, 2, 5, 272), randn(device, n)
    served = kmint.linear(inputs[0], weight, inputs[1], weight_scale=scale, act_and_mul=gate)
    x, bias = (tensor.requires_grad_() for tensor in inputs)
    result = kmint.linear(x, weight, bias, weight_scale=scale, act_and_mul=gate)
    assert same_bits(result, served)
    exact = x.double() @ dequantized(weight, scale).T + bias
    if gate:
        exact = torch.nn.functional.silu(exact[..., : n // 2]) * exact[..., n // 2 :]
    grad = torch.randn_like(result)
    # A gate's slope is taken at the product of the quantised input.
    bound = 2**-4 if gate else 2**-7
    assert_near(
        torch.autograd.grad(result, inputs, grad), torch.autograd.grad(exact, inputs, grad.double()), bound
    )


def test_an_input_that_saturates_has_no_gradient(device):
    x = randn(device, 3, K)
    x[1, 7] = 5
    result = kmint.linear(x.requires_grad_(), codes(device, 16), weight_scale=0.5, input_scale=0.01)
    (grad,) = torch.autograd.grad(result.sum(), x)
    assert grad[1, 7] == 0
    assert grad[0, 7] == grad[2, 7] != 0


@pytest.mark.parametrize("experts", [513, 1024])
def test_grouped_matmul_of_many_experts(device, experts):
    counts = torch.arange(experts, device=device) % 3
    owners = torch.repeat_interleave(counts)
    inputs = [randn(device, *shape).requires_grad_() for shape in ((len(owners), 16), (experts, 16, 8))]
    result = kmint.grouped_matmul(*inputs, offsets=counts.cumsum(0))
    exact = (inputs[0].double().unsqueeze(1) @ inputs[1].double()[owners]).squeeze(1)
    grad = torch.randn_like(result)
    assert_near(
        torch.autograd.grad(result, inputs, grad), torch.autograd.grad(exact, inputs, grad.double()), 2**-7
    )


@pytest.mark.parametrize("rows", [0, 1, 5])
def test_grouped_matmul_of_a_strided_input(device, rows):
    a, b = randn(device, 5, 67)[:rows, 3:].requires_grad_(), randn(device, 2, 64, 16).requires_grad_()
    kmint.grouped_matmul(a, b, offsets=torch.tensor([0, rows], device=device)).sum().backward()
    assert a.grad.shape == a.shape
    assert not b.grad[0].any()
    assert_near([b.grad[1]], [a.double().sum(0).unsqueeze(1).expand(64, 16)], 2**-7)


@pytest.mark.parametrize(
    ("dtype", "sizes", "bias", "activation"),
    [(torch.bfloat16, (128, 64), False, "silu"), (torch.float16, (44, 21), True, "gelu_tanh")],
)
def test_moe(device, dtype, sizes, bias, activation):
    layer = Layer.random(6, *sizes, dtype, device, bias=bias, activation=activation)
    x, (weights, experts) = layer.tokens(38), choices(38, 5, 3, device)  # the last expert is never chosen
    experts[::4, 1], experts[5] = -1, 6
    served = layer(x, weights, experts, scale=2.5)
    inputs = [x, weights, layer.gate_up, layer.down, *[layer.gate_up_bias, layer.down_bias] * bias]
    inputs = [tensor.requires_grad_() for tensor in inputs]
    result = layer(*(tensor.unflatten(0, (2, 19)) for tensor in (x, weights, experts)), scale=2.5).flatten(
        0, 1
    )
    assert same_bits(result, served)
    grad = torch.randn_like(result)
    exact = torch.autograd.grad(layer.exact(x, weights, experts) * 2.5, inputs, grad.double())
    assert_near(torch.autograd.grad(result, inputs, grad), exact, 1.5 * torch.finfo(dtype).eps)

    empty = layer(x[:0], weights[:0], experts[:0])
    assert not any(found.any() for found in torch.autograd.grad(empty.sum(), inputs))
