"""kmint.attention against PyTorch's. tests/support/attention.c has the finer checks of its bits."""

import math

import pytest
import torch
from checks import randn, same_bits
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import kmint

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def operands(device, heads, key_heads, queries, keys, size, *, batch=2, dtype=torch.float32):
    """Views of projections, whose heads lie side by side."""
    shapes = (queries, heads), (keys, key_heads), (keys, key_heads)
    return [randn(device, batch, *shape, size, dtype=dtype).transpose(1, 2) for shape in shapes]


def exact(query, key, value, mask=None, *, causal=False, scale=None):
    if mask is not None and mask.is_floating_point():
        mask = mask.double()
    if causal and mask is not None:
        mask, causal = mask & mask.new_ones(query.shape[-2], key.shape[-2]).tril(), False
    grouped = min(query.dim(), key.dim()) > 2 and 1 < key.shape[-3] < query.shape[-3]
    wide = query.double(), key.double(), value.double()
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(*wide, mask, is_causal=causal, scale=scale, enable_gqa=grouped)


def assert_near(result, expected):
    torch.testing.assert_close(result.double(), expected.double(), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("query", "key", "value", "mask"),
    [
        ((5, 8), (7, 8), (7, 8), (7,)),
        ((3, 5, 8), (3, 7, 8), (3, 7, 24), (5, 7)),
        ((2, 4, 5, 8), (2, 2, 7, 8), (2, 1, 7, 8), (2, 1, 1, 7)),
        ((2, 1, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8), (3, 5, 1)),
        ((4, 5, 8), (2, 4, 7, 8), (1, 4, 7, 8), (4, 5, 7)),
        ((2, 3, 4, 5, 8), (2, 1, 4, 7, 8), (2, 3, 4, 7, 8), (3, 1, 5, 7)),
        ((0, 4, 5, 8), (0, 4, 7, 8), (0, 4, 7, 8), (5, 7)),
        ((2, 4, 0, 8), (2, 4, 7, 8), (2, 4, 7, 8), (0, 7)),
        ((2, 4, 5, 8), (2, 4, 0, 8), (2, 4, 0, 8), (5, 0)),
    ],
)
def test_shapes_broadcast_as_in_pytorch(device, query, key, value, mask):
    query, key, value, bias = (
        randn(device, *shape, dtype=torch.float32) for shape in (query, key, value, mask)
    )
    for mask, causal in ((None, False), (None, True), (bias, False), (bias > 0, False), (bias > 0, True)):
        result = kmint.attention(query, key, value, mask, causal=causal)
        assert_near(result, exact(query, key, value, mask, causal=causal))


@pytest.mark.parametrize("scale", [0.7, -0.3, 0.0, 2])
def test_any_scale(device, scale):
    inputs = operands(device, 2, 2, 9, 9, 8)
    assert_near(kmint.attention(*inputs, causal=True, scale=scale), exact(*inputs, causal=True, scale=scale))


def test_fully_masked_rows_are_pytorchs(device):
    query, key, value = operands(device, 2, 2, 3, 20, 8)
    mask = torch.tensor([[-math.inf], [torch.finfo(torch.float32).min], [0]], device=device).expand(3, 20)
    result = kmint.attention(query, key, value, mask)
    assert not result[:, :, 0].any()
    assert_near(result[:, :, 1], value.mean(2))
    assert_near(result, exact(query, key, value, mask))


def test_the_result_is_laid_out_like_the_query(device):
    query, key, value = operands(device, 4, 2, 5, 5, 8)
    assert kmint.attention(query, key, value).transpose(1, 2).is_contiguous()
    assert kmint.attention(query.contiguous(), key, value).is_contiguous()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda q, k, v: (q, k[..., :4], v), ValueError, r"key is \[2, 2, 7, 4\]"),
        (lambda q, k, v: (q[:, :3], k, v), ValueError, "heads that divides"),
        (lambda q, k, v: (q, k, v[:, :, :6]), ValueError, "as many rows as key"),
        (lambda q, k, v: (q, k.half(), v), ValueError, "one dtype"),
        (lambda q, k, v: (q, k, v, q.new_ones(5, 6)), ValueError, r"mask is \[1, 1, 5, 6\]"),
        (lambda q, k, v: (q, k, v, q.new_ones(5, 7).half()), ValueError, "mask is f16"),
        (lambda q, k, v: (q[0, 0, 0], k, v), ValueError, "at least 2"),
        (lambda q, k, v: (q, k, v.repeat(1, 1, 1, 33)), NotImplementedError, "from 1 to 256"),
        (lambda q, k, v: (q.double(), k.double(), v.double()), NotImplementedError, "float64"),
    ],
)
def test_errors_name_the_cause(device, change, error, message):
    with pytest.raises(error, match=message):
        kmint.attention(*change(*operands(device, 4, 2, 5, 7, 8)))


def gradients(function, inputs, **options):
    inputs = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    result = function(*inputs, **options)
    weights = torch.arange(result.numel(), device=result.device).sin().view(result.shape)
    return result, *torch.autograd.grad(
        result, [x for x in inputs if x.requires_grad], weights.to(result.dtype)
    )


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("mask", ["none", "bias", "padding"])
def test_gradients(device, mask, compiled):
    inputs = operands(device, 4, 2, 20, 20, 8)
    bias = randn(device, 2, 1, 20, 20, dtype=torch.float32)
    inputs += {"none": [], "bias": [bias], "padding": [bias[:, :, :1] > 0]}[mask]
    function = kmint.attention
    if compiled:
        backend = "inductor" if (device, mask) == ("cuda", "bias") else "aot_eager"
        function = torch.compile(function, fullgraph=True, backend=backend)
    found, expected = (gradients(f, inputs, causal=mask != "bias") for f in (function, exact))
    for x, y in zip(found, expected, strict=True):
        assert_near(x, y)


def test_one_tensor_as_all_three_operands(device):
    x = randn(device, 2, 2, 6, 8, dtype=torch.float32)
    found, expected = (gradients(lambda x, f=f: f(x, x, x), [x]) for f in (kmint.attention, exact))
    assert_near(found[1], expected[1])


def test_one_compiled_graph_serves_every_length(device):
    compiled = torch.compile(kmint.attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for keys, stance in ((11, "default"), (23, "fail_on_recompile")):
        inputs = [*operands(device, 4, 2, keys - 2, keys, 8, batch=3), randn(device, keys - 2, keys) > 0]
        with torch.compiler.set_stance(stance):
            assert same_bits(compiled(*inputs), kmint.attention(*inputs))


def left_padded(lengths, device="cuda"):
    """The mask that `transformers` makes for causal attention."""
    at = torch.arange(max(lengths), device=device)
    first = max(lengths) - torch.tensor(lengths, device=device).view(-1, 1, 1, 1)
    return (at >= first) & (at <= at[:, None])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("length", [150, 3000])
@pytest.mark.parametrize("spread", [1, 6])
def test_as_accurate_as_pytorch(dtype, length, spread):
    query, key, value = operands("cuda", 4, 4, length, length, 128, batch=1, dtype=dtype)
    inputs = query * spread, key, value + 0.5
    expected = exact(*inputs, causal=True)
    ours, stock = (
        (kmint.attention(*inputs, causal=True) - expected),
        (sdpa(*inputs, is_causal=True) - expected),
    )
    typical, worst = ours.norm() / stock.norm(), ours.abs().max() / stock.abs().max()
    print(f"{dtype}, {length}, {spread}: the error is {typical:.3f} of PyTorch's, and the worst {worst:.3f}")
    assert typical <= 1.05
    assert worst <= 1.5


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_padded_batch_and_decoding_have_the_bits_of_a_prompt_alone(dtype):
    lengths = [3000, 3211, 37, 2999]
    query, key, value = operands("cuda", 8, 2, 3211, 3211, 128, batch=4, dtype=dtype)
    repeated, mask = [x.repeat_interleave(4, 1) for x in (key, value)], left_padded(lengths)
    batch = kmint.attention(query, *repeated, mask)
    step = kmint.attention(query[:, :, -1:], *repeated, mask[:, :, -1:])
    for i, length in enumerate(lengths):
        alone = kmint.attention(*(x[i, :, -length:] for x in (query, key, value)), causal=True)
        assert same_bits(batch[i, :, -length:], alone)
        assert same_bits(step[i], alone[:, -1:])


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "batch"), [(128, 1), (128, 2), (256, 2)])
def test_packed_sequences_have_the_bits_of_varlen_attention(size, batch):
    """In a batch, only the longest sequence runs on the kernels that take no mask."""
    starts = torch.tensor([0, 1300, 1337, 2500], device="cuda", dtype=torch.int32)
    inputs = operands("cuda", 8, 2, 2500, 2500, size, batch=batch, dtype=torch.bfloat16)
    sequence = torch.bucketize(torch.arange(2500, device="cuda"), starts, right=True)
    dense = kmint.attention(*inputs, sequence == sequence[:, None], causal=True)
    packed = kmint.varlen_attention(*(x[-1].transpose(0, 1) for x in inputs), starts, max_length=1300)
    assert same_bits(dense[-1].transpose(0, 1), packed)


@pytest.mark.gpu
@pytest.mark.parametrize("mask", ["none", "boolean", "additive", "f32"])
def test_gradients_from_pytorchs_fused_kernels(mask):
    inputs, padding = operands("cuda", 8, 2, 333, 333, 128, dtype=torch.bfloat16), left_padded([333, 290])
    masks = {
        "none": None,
        "boolean": padding,
        "additive": padding.bfloat16().log(),
        "f32": padding.float().log(),
    }
    found, expected = (
        gradients(f, inputs, mask=masks[mask], causal=mask == "none") for f in (kmint.attention, exact)
    )
    for x, y in zip(found, expected, strict=True):
        assert (x - y).double().norm() <= 0.01 * y.double().norm()


@pytest.mark.gpu
@pytest.mark.parametrize("masked", [False, True])
def test_memory_is_linear_in_the_length(masked):
    inputs = operands("cuda", 8, 2, 16384, 16384, 128, batch=1, dtype=torch.bfloat16)
    inputs += [torch.arange(16384, device="cuda") >= 5] * masked
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kmint.attention(*inputs, causal=True)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * inputs[0].nbytes
    if not masked:
        gradients(kmint.attention, inputs, causal=True)
        assert torch.cuda.max_memory_allocated() - before < 20 * inputs[0].nbytes  # the scores would be 128


@pytest.mark.gpu
def test_a_graph_reads_the_mask_at_each_replay():
    inputs = operands("cuda", 8, 2, 100, 100, 128, dtype=torch.bfloat16)
    mask, graph = left_padded([100, 90]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = kmint.attention(*inputs, mask)
    mask.copy_(left_padded([33, 100]))
    graph.replay()
    assert same_bits(result, kmint.attention(*inputs, mask))


@pytest.mark.gpu
def test_nan_and_infinity_reach_only_the_queries_that_see_them():
    query, key, value = operands("cuda", 4, 4, 90, 90, 128, batch=1, dtype=torch.bfloat16)
    clean = kmint.attention(query, key, value, causal=True)
    key[0, 0, 50, 3], value[0, 1, 50, 3], value[0, 2, 50, 3] = math.nan, math.nan, math.inf
    result = kmint.attention(query, key, value, causal=True)
    clean[0, 0, 50:], clean[0, 1, 50:, 3], clean[0, 2, 50:, 3] = math.nan, math.nan, math.inf
    torch.testing.assert_close(result, clean, rtol=0, atol=0, equal_nan=True)


@pytest.mark.gpu
def test_offsets_past_2_to_the_31():
    inputs = operands("cuda", 2, 2, 3, 3, 128, dtype=torch.bfloat16)
    pool = inputs[0].new_empty(2**31 + 2**20)
    for strides in ((2**31, 384, 128, 1), (384, 2**31, 128, 1), (256, 128, 2**30, 1)):
        spread = [pool.as_strided(x.shape, strides, 1024 * i).copy_(x) for i, x in enumerate(inputs)]
        assert same_bits(kmint.attention(*spread), kmint.attention(*inputs))
