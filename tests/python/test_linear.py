"""linear with the fused gate, and with an FP8 weight."""

import pytest
import torch
from checks import assert_product, randn, same_bits

import kmint
from kmint import _native

E4M3 = torch.float8_e4m3fn
M, N, K = 5, 512, 512
SCALES = {"tensor": (), "row": (N, 1), "block": (4, 4)}


def fp8_layer(device, scaling):
    return randn(device, N, K, dtype=E4M3), (torch.rand(SCALES[scaling], device=device) + 0.5) / 16


def dequantized(codes, scales):
    scales = torch.atleast_2d(scales).double()
    rows, columns = codes.shape[0] // scales.shape[0], codes.shape[1] // scales.shape[1]
    return codes.double() * scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)


@pytest.mark.parametrize(
    ("activation", "dtype"),
    [("silu", torch.bfloat16), ("gelu_tanh", torch.float16), ("gelu", torch.bfloat16)],
    ids=str,
)
def test_the_fused_gate_has_the_bits_of_its_parts(device, calls, activation, dtype):
    weight, bias = randn(device, N, K, dtype=dtype) / 8, randn(device, N, dtype=dtype)
    for shape in (K,), (2, 150, K):
        x = randn(device, *shape, dtype=dtype)
        expected = kmint.act_and_mul(kmint.linear(x, weight, bias), activation)
        calls.clear()
        assert same_bits(kmint.linear(x, weight, bias, act_and_mul=activation), expected)
        assert len(calls) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [(torch.bfloat16, torch.bfloat16), (torch.float16, torch.float16), (torch.bfloat16, torch.float32)],
    ids=str,
)
@pytest.mark.parametrize(("n", "k"), [(8208, 72), (12288, 1024)])
def test_a_gate_that_is_put_off_until_the_next_tile_has_the_same_bits(n, k, dtype, out_dtype):
    """Blocks have one large tile or several, and K has fewer stages than there are subtiles, or more."""
    weight, bias = randn("cuda", n, k, dtype=dtype) / 8, randn("cuda", n, dtype=dtype)
    for m in 130, 300, 700, 1500, 4100:
        x = randn("cuda", m, k, dtype=dtype)
        expected = kmint.act_and_mul(kmint.linear(x, weight, bias, out_dtype=out_dtype))
        assert same_bits(kmint.linear(x, weight, bias, out_dtype=out_dtype, act_and_mul="silu"), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["bf16", "f32", "unaligned", "row", "block"])
@pytest.mark.parametrize(("activation", "n"), [("clamped_silu", 512), ("gpt_oss", 640)])
def test_a_clamped_gate_has_the_bits_of_its_parts_in_every_dtype(kind, activation, n):
    dtype, k = torch.float32 if kind == "f32" else torch.bfloat16, 255 if kind == "unaligned" else 256
    weight, bias, scales = randn("cuda", n, k, dtype=dtype) / 8, randn("cuda", n), {}
    if kind in ("row", "block"):
        shape = (n,) if kind == "row" else (n // 128, 2)
        weight, scales = (
            weight.to(torch.float8_e4m3fn),
            {"weight_scale": torch.rand(shape, device="cuda") + 0.5},
        )
    for m in 3, 3000:
        x = randn("cuda", m, k, dtype=dtype)
        expected = kmint.act_and_mul(kmint.linear(x, weight, bias, **scales), activation, limit=1.1)
        assert same_bits(kmint.linear(x, weight, bias, act_and_mul=activation, limit=1.1, **scales), expected)


def test_a_trainer_gets_the_same_gate_and_its_gradients(device):
    inputs = [randn(device, M, K), randn(device, N, K) / 8, randn(device, N)]
    served = kmint.linear(*inputs, act_and_mul="silu")
    trained = kmint.linear(*(tensor.requires_grad_() for tensor in inputs), act_and_mul="silu")
    assert same_bits(trained, served)
    gate, up = torch.nn.functional.linear(*(tensor.double() for tensor in inputs)).chunk(2, -1)
    expected = torch.autograd.grad((torch.nn.functional.silu(gate) * up).sum(), inputs)
    for found, wanted in zip(torch.autograd.grad(trained.sum(), inputs), expected, strict=True):
        assert (found - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.parametrize("scaling", SCALES)
@pytest.mark.parametrize("quantizer", ["dynamic", "ue8m0", "static"])
def test_an_fp8_weight(device, scaling, quantizer):
    x, bias, (weight, weight_scale) = randn(device, M, K), randn(device, N), fp8_layer(device, scaling)
    static, ue8m0 = (
        torch.tensor([0.01], device=device) if quantizer == "static" else None,
        quantizer == "ue8m0",
    )
    options = {"weight_scale": weight_scale, "input_scale": static, "ue8m0": ue8m0}
    result = kmint.linear(x, weight, bias, **options)
    group_size = 128 if scaling == "block" and static is None else None
    codes, scales = kmint.quantize_fp8(x, group_size=group_size, scale=static, ue8m0=ue8m0)
    assert_product(result, dequantized(codes, scales), dequantized(weight, weight_scale).T, bias, c=1e-3)
    assert same_bits(kmint.linear(codes, weight, bias, weight_scale=weight_scale, input_scale=scales), result)
    assert same_bits(kmint.linear(x[3], weight, bias, **options), result[3])
    assert same_bits(kmint.linear(x, weight, bias, act_and_mul="silu", **options), kmint.act_and_mul(result))


def test_an_fp8_layer_compiles_for_every_row_count(device):
    def layer(x, weight, weight_scale):
        hidden = kmint.linear(x, weight, weight_scale=weight_scale)
        codes, scales = kmint.rms_norm(hidden, None, 1e-5, out_dtype=E4M3, group_size=128)
        return kmint.linear(codes, weight, weight_scale=weight_scale, input_scale=scales)

    torch._dynamo.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled, weights = (
        torch.compile(layer, fullgraph=True, dynamic=True, backend=backend),
        fp8_layer(device, "block"),
    )
    for rows in (2, 3):
        x = randn(device, 2, rows, K)
        assert same_bits(compiled(x, *weights), layer(x, *weights))


@pytest.mark.gpu
def test_an_fp8_layer_in_a_graph_follows_its_input():
    x, (weight, weight_scale) = randn("cuda", M, K), fp8_layer("cuda", "block")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = kmint.linear(x, weight, weight_scale=weight_scale)
    x.mul_(3)
    graph.replay()
    assert same_bits(result, kmint.linear(x, weight, weight_scale=weight_scale))


def test_the_extension_tells_and_checks_a_workspace(device):
    x, (weight, weight_scale) = randn(device, M, K), fp8_layer(device, "row")
    arguments = {"input": x, "weight": weight, "weight_scale": weight_scale, "out": torch.empty_like(x)}
    size = _native.WORKSPACE_BYTES["linear"](**arguments)
    assert size == M * K + 4 * M
    workspace = torch.empty(size, dtype=torch.uint8, device=device)
    _native.OPS["linear"](**arguments, workspace=workspace)
    assert same_bits(arguments["out"], kmint.linear(x, weight, weight_scale=weight_scale))
    with pytest.raises(ValueError, match=f"workspace has {size - 1} bytes; this call needs {size}"):
        _native.OPS["linear"](**arguments, workspace=workspace[:-1])


def test_bad_arguments(device):
    x, (weight, scale) = randn(device, M, K), fp8_layer(device, "block")
    assert kmint.linear(x[:0], weight, weight_scale=scale).shape == (0, N)
    for message, run in (
        ("an FP8 weight needs weight_scale", lambda: kmint.linear(x, weight)),
        ("no other takes scales", lambda: kmint.linear(x, x, weight_scale=scale)),
        (
            r"weight_scale is \[3, 4\].*\[4, 4\] per block",
            lambda: kmint.linear(x, weight, weight_scale=scale[1:]),
        ),
        ("last sizes must match", lambda: kmint.linear(x[:, 1:], weight, weight_scale=scale)),
        ("needs its scales", lambda: kmint.linear(x.to(E4M3), weight, weight_scale=scale)),
        ("must be even", lambda: kmint.linear(x, x, act_and_mul="silu")),
    ):
        with pytest.raises(ValueError, match=message):
            run()
