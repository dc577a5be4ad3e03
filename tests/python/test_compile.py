"""torch.compile, tracing and tensors without data."""

import pytest
import torch
from checks import randn, same_bits
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import kmint

K, N = 128, 48


@pytest.fixture
def backend(device):
    """Inductor on a GPU. On a CPU it would spend a minute in the C++ compiler."""
    torch._dynamo.reset()
    return CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")


def every_op(x, weight, bias, weight_fp8, one):
    logits = kmint.linear(x, weight, bias)
    heads = x.unflatten(1, (2, K // 2)).transpose(0, 1)
    codes, scale = kmint.quantize_fp8(x)
    return (
        logits,
        kmint.matmul(x[None, None], weight.T, out_dtype=torch.float32),
        kmint.bmm(heads, weight.view(2, N, K // 2).mT),
        kmint.bmm_fp8(codes, weight_fp8.T, scale, one, torch.bfloat16),
        kmint.argmax(logits),
        *kmint.topk(logits, 3),
        *kmint.softmax_topk(logits, 4, temperature=scale, log=True),
        kmint.softmax_topk(logits, 1, temperature=0.7)[0],
        kmint.log_softmax(logits),
    )


def layer(device):
    weight = randn(device, N, K)
    return weight, randn(device, N), weight.to(torch.float8_e4m3fn), torch.ones((), device=device)


def test_one_graph_serves_every_m(device, backend):
    compiled, operands = torch.compile(every_op, fullgraph=True, backend=backend), layer(device)
    for m in (7, 2, 65, 300):
        x = randn(device, m, K)
        torch._dynamo.mark_dynamic(x, 0)
        for result, expected in zip(compiled(x, *operands), every_op(x, *operands), strict=True):
            assert same_bits(result, expected)
    assert backend.frame_count == 1


def test_out_writes_through_a_view(device, backend):
    def step(x, weight, buffer):
        kmint.linear(x, weight, out=buffer[:, 8 : 8 + N])

    compiled, weight = torch.compile(step, fullgraph=True, dynamic=True, backend=backend), randn(device, N, K)
    for m in (3, 20):
        x, buffer = randn(device, m, K), torch.zeros(m, N + 16, device=device, dtype=torch.bfloat16)
        compiled(x, weight, buffer)
        assert same_bits(buffer, torch.nn.functional.pad(kmint.linear(x, weight), (8, 8)))
    assert backend.frame_count == 1


def test_training(device, backend):
    def model(x, weight, bias):
        return kmint.log_softmax(kmint.linear(x, weight, bias))

    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for m in (3, 20):
        shapes = (2, m, K), (N, K), (N,)
        inputs = [randn(device, *shape, dtype=torch.float32).requires_grad_() for shape in shapes]
        grad = randn(device, 2, m, N, dtype=torch.float32)
        result, expected = (torch.autograd.grad(run(*inputs), inputs, grad) for run in (compiled, model))
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
    assert backend.frame_count == 1


def test_a_tensor_that_is_both_operands_gets_both_gradients(device):
    def gram(x):
        return kmint.linear(x, x).tanh().sum()

    torch._dynamo.reset()
    x = (randn(device, 5, K, dtype=torch.float32) / 8).requires_grad_()
    compiled = torch.compile(gram, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(torch.autograd.grad(compiled(x), x), torch.autograd.grad(gram(x), x))


def test_selective_checkpointing_can_save_products(device, calls):
    def model(x, first, second):
        return kmint.linear(kmint.linear(x, first).tanh(), second).tanh()

    def save_products():
        return create_selective_checkpoint_contexts([torch.ops.kmint.gemm.default])

    inputs = [(randn(device, *shape) / 8).requires_grad_() for shape in ((5, K), (N, K), (K, N))]
    expected = torch.autograd.grad(model(*inputs).sum(), inputs)
    launches = len(calls)
    result = checkpoint(model, *inputs, use_reentrant=False, context_fn=save_products)
    assert all(map(same_bits, torch.autograd.grad(result.sum(), inputs), expected))
    assert len(calls) == 2 * launches  # no product was computed again


def test_a_trace_records_the_launch(device):
    x, other, weight = randn(device, 4, K), randn(device, 4, K), randn(device, N, K)
    traced = make_fx(lambda x: kmint.linear(x, weight))(x)
    assert same_bits(traced(other), kmint.linear(other, weight))


def test_meta_tensors_give_shapes():
    results = every_op(randn("meta", 5, K), *layer("meta"))
    shapes = [(5, N), (1, 1, 5, N), (2, 5, N), (5, N), (5,), (5, 3), (5, 3), (5, 4), (5, 4), (5, 1), (5, N)]
    assert [result.shape for result in results] == shapes


def test_batch_invariant_mode_keeps_compiled_code_from_bypassing_it(device, calls):
    torch._dynamo.reset()
    # Like Inductor's, this code never calls the operator.
    compiled = torch.compile(lambda x: x.mean(-1), fullgraph=True, backend=lambda *_: lambda x: (x[:, 0],))
    x = randn(device, 4, K)
    compiled(x)
    with kmint.batch_invariant():
        compiled(x)
        assert len(calls) == 1
        with kmint.batch_invariant(allow_compile=True):
            compiled(x)
    compiled(x)
    assert len(calls) == 1


def test_a_model_compiles_in_batch_invariant_mode_where_that_is_allowed(device, backend):
    model, x = torch.nn.Linear(K, N, device=device), randn(device, 2, 4, K, dtype=torch.float32)
    with kmint.batch_invariant(allow_compile=True):
        torch.testing.assert_close(torch.compile(model, fullgraph=True, backend=backend)(x), model(x))
    assert backend.frame_count == 1
