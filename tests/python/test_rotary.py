"""The rotary embedding and its table."""

import pytest
import torch
from checks import assert_close, randn, same_bits

import kmint

F32 = torch.float32
LENGTH = 300


def reference(x, positions, table, interleaved=False):
    cos, sin = table.double()[positions].unsqueeze(-2).chunk(2, -1)
    turned, rest = x.double().tensor_split([table.shape[1]], -1)
    a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    pairs = torch.stack((a * cos - b * sin, b * cos + a * sin), -1 if interleaved else -2)
    return torch.cat((pairs.flatten(-2), rest), -1)


def inputs(device, leading=(7,), width=64, rotary_width=64, dtype=torch.bfloat16):
    """The query and the key are views of a fused projection, as in the engines."""
    fused = randn(device, *leading, 10, width, dtype=dtype)
    positions = torch.randint(LENGTH, leading, device=device)
    table = kmint.rotary_table(rotary_width, LENGTH, 1e4, device=device)
    return fused[..., :6, :], fused[..., 6:8, :], positions, table


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("leading", "width", "rotary_width", "dtype"),
    [
        ((7,), 128, 128, torch.bfloat16),
        ((2, 5), 192, 64, torch.float16),
        ((3,), 21, 10, F32),
        ((0,), 8, 8, F32),
    ],
    ids=str,
)
def test_values_and_in_place(device, leading, width, rotary_width, dtype, interleaved):
    query, key, positions, table = inputs(device, leading, width, rotary_width, dtype)
    results = kmint.rotary(query, key, positions, table, interleaved=interleaved)
    for result, x in zip(results, (query, key), strict=True):
        assert (result.shape, result.dtype) == (x.shape, dtype)
        torch.testing.assert_close(result, reference(x, positions, table, interleaved).to(dtype))
    alone, none = kmint.rotary(key, None, positions.int(), table, interleaved=interleaved)
    assert same_bits(alone, results[1])
    assert none is None
    written = kmint.rotary(query, key, positions, table, interleaved=interleaved, out=(query, key))
    assert written[0] is query
    assert all(map(same_bits, (query, key), results))


def test_positions_broadcast_and_heads_may_lead_in_memory(device):
    query, _, positions, table = inputs(device, (3, 5))
    heads_first = query.transpose(1, 2).contiguous().transpose(1, 2)
    expected, _ = kmint.rotary(query, None, positions[:1].repeat(3, 1), table)
    assert same_bits(kmint.rotary(heads_first, None, positions[0], table)[0], expected)
    kmint.rotary(heads_first, None, positions[:1], table, out=(heads_first, None))
    assert same_bits(heads_first, expected)


@pytest.mark.gpu
def test_a_tokens_bits_depend_neither_on_the_batch_nor_on_the_layout():
    query, key, positions, table = inputs("cuda", (5000,))
    whole = kmint.rotary(query, key, positions, table)
    odd = torch.empty(3, 6, 131, dtype=query.dtype, device="cuda")[..., 1:129:2].copy_(query[40:43])
    part = kmint.rotary(odd, key[40:43], positions[40:43], table)
    assert all(same_bits(found, expected[40:43]) for found, expected in zip(part, whole, strict=True))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("with_key", [False, True])
def test_gradients(device, with_key, compiled):
    query, key, positions, table = inputs(device, (2, 3), 32, 16, F32)
    leaves = [x.clone().requires_grad_() for x in (query, key)[: 1 + with_key]]
    exact = [x.detach().double().requires_grad_() for x in leaves]
    upstream = [torch.randn_like(x) for x in leaves]
    rotary = torch.compile(kmint.rotary, backend="aot_eager", fullgraph=True) if compiled else kmint.rotary
    results = rotary(leaves[0], leaves[1] if with_key else None, positions, table)
    found = torch.autograd.grad(results[: len(leaves)], leaves, upstream)
    expected = torch.autograd.grad([reference(x, positions, table) for x in exact], exact, upstream)
    for grad, exact_grad in zip(found, expected, strict=True):
        assert_close(grad, exact_grad)


def test_the_gradient_has_a_gradient(device):
    query, _, positions, table = inputs(device, dtype=F32)
    query = query.clone().requires_grad_()
    (grad,) = torch.autograd.grad(
        kmint.rotary(query, None, positions, table)[0].square().sum(), query, create_graph=True
    )
    torch.testing.assert_close(torch.autograd.grad(grad.sum(), query)[0], torch.full_like(query, 2))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda q, k, p, t: (q[0], k[0], p[0], t), ValueError, r"query is \[6, 64\]"),
        (lambda q, k, p, t: (q, k[:3], p, t), ValueError, "only their heads may differ"),
        (lambda q, k, p, t: (q, k[..., :32], p, t), ValueError, r"it must be \[7, 2, 64\]"),
        (lambda q, k, p, t: (q, k.half(), p, t), NotImplementedError, "key is f16"),
        (lambda q, k, p, t: (q, k, p[:3], t), ValueError, r"it must broadcast to \[7\]"),
        (lambda q, k, p, t: (q, k, p.float(), t), NotImplementedError, "positions is f32"),
        (lambda q, k, p, t: (q, k, p, t.bfloat16()), NotImplementedError, "table is bf16"),
        (lambda q, k, p, t: (q, k, p, t[:, :7]), ValueError, "an even width"),
        (lambda q, k, p, t: (q, k, p, t.repeat(1, 2)), ValueError, "the heads' 64"),
        (lambda q, k, p, t: (q, k, p, t.requires_grad_()), ValueError, "table requires a gradient"),
    ],
)
def test_refusals(device, change, error, message):
    with pytest.raises(error, match=message):
        kmint.rotary(*change(*inputs(device)))


ORIGINAL = {"original_max_position_embeddings": 4096}


@pytest.mark.parametrize(
    "scaling",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 8.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
        {"rope_type": "yarn", "factor": 32.0, **ORIGINAL},
        {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "beta_fast": 16.0,
            "attention_factor": 1.5,
            **ORIGINAL,
        },
        {"rope_type": "yarn", "factor": 32.0, "mscale": 1.0, "mscale_all_dim": 0.7, **ORIGINAL},
    ],
    ids=lambda scaling: scaling["rope_type"],
)
def test_the_table_is_that_of_transformers(scaling):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    config = llama.LlamaConfig(
        head_dim=64, max_position_embeddings=131072, rope_parameters={"rope_theta": 5e5, **scaling}
    )
    cos, sin = llama.LlamaRotaryEmbedding(config)(torch.empty(0), torch.arange(9000)[None])
    table = kmint.rotary_table(64, 9000, 5e5, config.rope_parameters)
    # Theirs rounds each angle to FP32, which errs in proportion to the angle.
    angles = torch.arange(9000)[:, None] * 5e5 ** -(torch.arange(32) / 32).repeat(2)
    assert ((table - torch.cat((cos[0, :, :32], sin[0, :, :32]), 1)).abs() <= 3e-7 + 1e-6 * angles).all()


def test_the_table_depends_neither_on_its_length_nor_on_the_default_dtype():
    table = kmint.rotary_table(20, 9001, 1e4, {"type": "linear", "factor": 2})
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert same_bits(kmint.rotary_table(20, 777, 1e4, {"rope_type": "linear", "factor": 2}), table[:777])
    finally:
        torch.set_default_dtype(F32)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((7, 10, 1e4), ValueError, "rotary_width is 7"),
        ((8, 0, 1e4), ValueError, "length is 0"),
        ((8, 10, 1e4, {"rope_type": "dynamic"}), NotImplementedError, "rope_type is 'dynamic'"),
        (
            (8, 10, 1e4, {"rope_type": "yarn", "factor": 4}),
            ValueError,
            "original_max_position_embeddings is None",
        ),
        ((8, 10, 1e4, {"full_attention": {}, "sliding_attention": {}}), ValueError, "pass one of them"),
    ],
)
def test_the_table_refuses_what_it_cannot_make(arguments, error, message):
    with pytest.raises(error, match=message):
        kmint.rotary_table(*arguments)
