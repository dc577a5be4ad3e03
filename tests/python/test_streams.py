"""Streams, threads, devices and CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from checks import assert_product, randn, same_bits

import kmint

pytestmark = pytest.mark.gpu

N, K = 256, 384


def test_a_call_runs_on_the_current_stream():
    x, weight, later = (randn("cuda", rows, K) for rows in (8, N, 8))
    expected = kmint.linear(later, weight)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        result = kmint.linear(x.copy_(later), weight)
        assert same_bits(result, expected)


def test_threads_that_have_never_touched_the_gpu():
    x, weight, outs = randn("cuda", 8, K + 8), randn("cuda", N, K + 8), randn("cuda", 4, 8, N)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda out: kmint.linear(x, weight, out=out), outs))
    assert_product(outs, x.expand(4, -1, -1), weight.T)


def test_the_tensors_device_is_used_and_the_current_one_kept():
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    x, weight = randn(last, 8, K), randn(last, N, K)
    assert_product(kmint.linear(x, weight), x, weight.T)
    assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="b is on cpu; it must be on a GPU"):
        kmint.linear(x, weight.cpu())


def test_every_op_in_a_graph_whose_capture_makes_the_first_call():
    n = N + 24  # no other test has loaded these kernels
    x, weight, scale = randn("cuda", 16, K), randn("cuda", n, K), torch.ones((), device="cuda")
    weight_fp8 = weight.to(torch.float8_e4m3fn)

    def step():
        logits = kmint.linear(x, weight)
        codes, scales = kmint.quantize_fp8(x)
        with kmint.batch_invariant():
            routed = (x @ weight.T).log_softmax(-1).mean(-1)
        scaled = kmint.bmm_fp8(codes, weight_fp8.T, scales, scale, torch.bfloat16)
        selected = kmint.argmax(logits), *kmint.topk(logits, 3), *kmint.softmax_topk(logits, 4)
        return logits, routed, scaled, kmint.log_softmax(logits), *selected

    graph, loaded = torch.cuda.CUDAGraph(), kmint.stats()["loaded"]
    with torch.cuda.graph(graph):
        results = step()
    assert kmint.stats()["loaded"] > loaded
    for _ in range(2):
        x.normal_()
        scale.uniform_(1, 2)
        graph.replay()
        assert all(same_bits(*pair) for pair in zip(results, step(), strict=True))


def test_the_path_for_a_pytorch_without_dlpacks_exchange_table(monkeypatch, request):
    x, weight = randn("cuda", 2, 8, 2 * K)[..., K:], randn("cuda", N, K)
    expected = kmint.linear(x, weight)
    request.addfinalizer(lambda: (monkeypatch.undo(), kmint._bridge.attach()))
    monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", None, raising=False)
    kmint._bridge.attach()
    assert same_bits(kmint.linear(x, weight), expected)
