"""rms_norm, act_and_mul, and the quantiser that both can end in."""

import pytest
import torch
from checks import assert_close, randn, same_bits
from torch.nn import functional

import kmint

E4M3, EPS = torch.float8_e4m3fn, 1e-5
DTYPES = torch.bfloat16, torch.float16, torch.float32


def exact_norm(x, weight, offset=0):
    unit = x.double() * (x.double().square().mean(-1, keepdim=True) + EPS).rsqrt()
    return unit if weight is None else unit * (weight.double() + offset)


def exact_gate(x, activation, limit=None):
    gate, up = (
        x.double().unflatten(-1, (-1, 2)).unbind(-1) if activation == "gpt_oss" else x.double().chunk(2, -1)
    )
    if limit := limit or {"clamped_silu": 10, "gpt_oss": 7}.get(activation):
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    if activation == "gpt_oss":
        return gate * torch.sigmoid(1.702 * gate) * (up + 1)
    if activation.startswith("gelu"):
        return up * functional.gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none")
    return up * functional.silu(gate)


def misaligned(x):
    """The same values, where the kernels must load them one by one."""
    return functional.pad(x, (1, 2))[..., 1:-2]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("columns", [1, 128, 301, 2880, 7168, 20000])
def test_norm_is_accurate_and_depends_on_its_row_alone(device, dtype, columns):
    x, residual, weight = (randn(device, *shape, columns, dtype=dtype) for shape in ((37,), (37,), ()))
    normed, total = kmint.rms_norm(x, weight, EPS, residual=residual)
    assert same_bits(total, x + residual)
    assert_close(normed, exact_norm(total, weight))
    assert same_bits(kmint.rms_norm(total, weight, EPS), normed)
    assert same_bits(kmint.rms_norm(total[5], weight, EPS), normed[5])
    assert same_bits(kmint.rms_norm(misaligned(x), weight, EPS, residual=residual)[0], normed)

    results = kmint.rms_norm(x, weight, EPS, residual=residual, out=x, residual_out=residual)
    assert results[0] is x
    assert results[1] is residual
    assert same_bits(x, normed)
    assert same_bits(residual, total)


def test_norm_weights(device):
    x, weight = randn(device, 3, 640), randn(device, 640, dtype=torch.float32)
    assert_close(kmint.rms_norm(x, weight, EPS, weight_offset=1), exact_norm(x, weight, 1))
    assert_close(kmint.rms_norm(x, None, EPS), exact_norm(x, None))
    assert kmint.rms_norm(x[:0], weight, EPS).shape == (0, 640)


@pytest.mark.parametrize("tokens", [(9,), (2, 3)], ids=str)
def test_norm_of_each_head_in_place(device, tokens):
    qkv, weight = randn(device, *tokens, 7 * 128), randn(device, 128)
    expected = qkv.clone()
    keys = qkv[..., 256:640].unflatten(-1, (3, 128))
    expected[..., 256:640] = kmint.rms_norm(keys.reshape(-1, 128), weight, EPS).view(*tokens, -1)
    kmint.rms_norm(keys, weight, EPS, out=keys)
    assert same_bits(qkv, expected)


@pytest.mark.parametrize("columns", [128, 77, 1024])
@pytest.mark.parametrize("tokens", [(), (9,), (2, 3)], ids=str)
def test_queries_and_keys_in_one_launch(device, tokens, columns):
    heads, (weight, key_weight) = randn(device, *tokens, 7, columns)[..., :5, :], randn(device, 2, columns)
    apart = kmint.rms_norm(heads[..., :3, :], weight, EPS), kmint.rms_norm(heads[..., 3:, :], key_weight, EPS)
    kmint.rms_norm(heads, weight, EPS, key_weight=key_weight, key_heads=2, out=heads)
    assert same_bits(heads, torch.cat(apart, -2))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh", "gelu", "clamped_silu", "gpt_oss"])
def test_gate(device, dtype, activation):
    for shape in (2, 5, 2 * 768), (2 * 301,), (2, 2, 3, 16):
        x = 4 * randn(device, *shape, dtype=dtype)
        result = kmint.act_and_mul(x, activation)
        assert_close(result, exact_gate(x, activation))
        assert same_bits(kmint.act_and_mul(misaligned(x), activation), result)


@pytest.mark.parametrize("activation", ["clamped_silu", "gpt_oss"])
def test_a_limit_clamps_all_but_nan(device, activation):
    x = randn(device, 3, 64)
    x[0, 0], x[1, -1], x[2, 0] = torch.nan, torch.nan, torch.inf
    assert_close(kmint.act_and_mul(x, activation, limit=0.75), exact_gate(x, activation, 0.75))
    for limit in 0, -1, torch.nan:
        with pytest.raises(ValueError, match="it must be positive"):
            kmint.act_and_mul(x, activation, limit=limit)
    with pytest.raises(ValueError, match="only clamped_silu and gpt_oss take one"):
        kmint.act_and_mul(x, limit=7)


@pytest.mark.parametrize("columns", [120, 301, 7168, 18432])
@pytest.mark.parametrize("scaling", ["row", "block", "ue8m0", "static"])
def test_fp8_results_have_the_quantisers_bits(device, columns, scaling):
    options = {
        "row": {},
        "block": {"group_size": 128},
        "ue8m0": {"group_size": 128, "ue8m0": True},
        "static": {"scale": torch.tensor(0.003, device=device)},
    }[scaling]
    x, weight = randn(device, 19, 2 * columns), randn(device, columns)
    left, right = x.chunk(2, -1)
    normed, total = kmint.rms_norm(left, weight, EPS, residual=right)
    fused, fused_total = kmint.rms_norm(left, weight, EPS, residual=right, out_dtype=E4M3, **options)
    assert all(map(same_bits, (*fused, fused_total), (*kmint.quantize_fp8(normed, **options), total)))
    fused = kmint.act_and_mul(x, out_dtype=E4M3, **options)
    assert all(map(same_bits, fused, kmint.quantize_fp8(kmint.act_and_mul(x), **options)))


def test_power_of_two_and_static_scales(device):
    x = randn(device, 8, 384)
    x[0, 0] = 448 / 16  # its scale is a power of two already
    codes, scales = kmint.quantize_fp8(x, group_size=128, ue8m0=True)
    least = x.unflatten(-1, (3, 128)).abs().amax(-1).double() / 448
    assert (scales.frexp().mantissa == 0.5).all()
    assert ((least <= scales) & (scales < 2 * least)).all()
    assert same_bits(codes, (x / scales.repeat_interleave(128, -1)).to(E4M3))

    x[1, 1], scale = -torch.inf, torch.tensor([0.004], device=device)
    codes, returned = kmint.quantize_fp8(x, scale=scale)
    assert returned is scale
    assert same_bits(codes.cpu(), (x.cpu() / scale.cpu()).clamp(-448, 448).to(E4M3))


def assert_gradients(run, exact, inputs):
    inputs = [tensor.requires_grad_() for tensor in inputs]
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    results = run(*inputs)
    grads = [torch.randn_like(result) for result in results]
    expected = torch.autograd.grad(exact(*wide), wide, [grad.double() for grad in grads])
    for found, wanted in zip(torch.autograd.grad(results, inputs, grads), expected, strict=True):
        assert (found - wanted).norm() < torch.finfo(found.dtype).eps * wanted.norm()


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_gradients(device, dtype):
    x, residual, weight = (randn(device, *shape, 256, dtype=dtype) for shape in ((2, 3), (2, 3), ()))
    assert_gradients(
        lambda x, r, w: kmint.rms_norm(x, w, EPS, residual=r, weight_offset=1),
        lambda x, r, w: (exact_norm(x + r, w, 1), x + r),
        [x, residual, weight],
    )
    assert_gradients(lambda x: [kmint.rms_norm(x, None, EPS)], lambda x: [exact_norm(x, None)], [x])


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(7,), (5, 1001), (70000, 16), (3, 40, 4096)], ids=str)
def test_the_norms_gradient_at_any_shape(device, shape, weight_dtype):
    x, weight = (
        randn(device, *shape[:-1], shape[-1] + 1)[..., 1:],
        randn(device, shape[-1], dtype=weight_dtype),
    )
    inputs = x.requires_grad_(), weight.requires_grad_()
    grad = torch.randn_like(x)
    found = torch.autograd.grad(kmint.rms_norm(x, weight, EPS), inputs, grad)
    wanted = torch.autograd.grad(exact_norm(x.double(), weight.double()), inputs, grad.double())
    for ours, exact in zip(found, wanted, strict=True):
        assert (ours - exact).norm() < 2**-8 * exact.norm()


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize(
    ("activation", "limit"),
    [("silu", None), ("gelu_tanh", None), ("gelu", None), ("clamped_silu", 0.75), ("gpt_oss", 0.75)],
)
def test_the_gates_gradient(device, dtype, activation, limit):
    assert_gradients(
        lambda x: [kmint.act_and_mul(x, activation, limit=limit)],
        lambda x: [exact_gate(x, activation, limit)],
        [randn(device, 2, 3, 256, dtype=dtype)],
    )


@pytest.mark.parametrize("op", ["rms_norm", "gelu_tanh", "gpt_oss"])
def test_a_second_derivative(device, op):
    def slope(function):
        return lambda x: torch.autograd.grad(function(x).sin().sum(), x, create_graph=True)

    if op == "rms_norm":
        ours, exact = lambda x: kmint.rms_norm(x, None, EPS), lambda x: exact_norm(x, None)
    else:
        ours, exact = lambda x: kmint.act_and_mul(x, op), lambda x: exact_gate(x, op)
    x = randn(device, 3, 64, dtype=torch.float32).requires_grad_()
    found, wanted = (torch.autograd.grad(slope(f)(x)[0].square().sum(), x)[0] for f in (ours, exact))
    assert (found - wanted).norm() < 1e-5 * wanted.norm()


def test_the_gates_gradient_in_any_layout(device):
    x = randn(device, 3, 2, 4, 42)
    (wanted,) = torch.autograd.grad(kmint.act_and_mul(x.requires_grad_()), x, x.new_ones(3, 2, 4, 21))
    strided = misaligned(x).transpose(0, 2)
    assert same_bits(torch.autograd.grad(kmint.act_and_mul(strided).sum(), x)[0], wanted)
