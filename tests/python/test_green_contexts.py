"""A green context's stream has only some of the SMs. Calls must launch there, and give the same bits."""

import contextlib

import pytest
import torch

import kmint

pytestmark = pytest.mark.gpu


@contextlib.contextmanager
def green(sms, entered):
    """As torch.cuda.GreenContext is meant to be used, or by its stream alone, as SGLang uses one."""
    if not hasattr(getattr(torch.cuda, "GreenContext", None), "Stream"):
        pytest.skip("this PyTorch has no green contexts")
    if sms >= torch.cuda.get_device_properties(0).multi_processor_count:
        pytest.skip("the GPU is too small")
    context = torch.cuda.GreenContext.create(sms, 0)
    torch.cuda.synchronize()
    if entered:
        context.set_context()
    try:
        with torch.cuda.stream(context.Stream()):
            yield
            torch.cuda.current_stream().synchronize()
    finally:
        if entered:
            context.pop_context()


def make_calls():
    logits = torch.randn(4, 129280, device="cuda")
    x = torch.randn(4096, 1024, device="cuda", dtype=torch.bfloat16)
    weight = torch.randn(4096, 1024, device="cuda", dtype=torch.bfloat16)

    def calls():
        results = [kmint.linear(x, weight), kmint.linear(x[:8], weight)]
        for rows in (logits[:1], logits[:2], logits):
            results += [kmint.argmax(rows), *kmint.softmax_topk(rows, 8), kmint.log_softmax(rows)]
        return results

    return calls


@pytest.mark.parametrize("entered", [False, True])
@pytest.mark.parametrize("sms", [104, 8, 32])
def test_same_bits_eagerly_and_in_a_graph(sms, entered):
    calls = make_calls()
    wanted = calls()
    graph = torch.cuda.CUDAGraph()
    with green(sms, entered):
        graph.capture_begin()  # first, so that the context is new to kmint inside the capture
        captured = calls()
        graph.capture_end()
        graph.replay()
        eager = calls()
    for results in (eager, captured, calls()):
        assert all(map(torch.equal, results, wanted))


def test_a_kernel_outlives_the_green_context_that_loaded_it():
    logits = torch.randn(1, 77777, device="cuda")
    with green(8, entered=True):
        inside = kmint.argmax(logits)
    assert kmint.argmax(logits) == inside == logits.argmax()


@pytest.mark.parametrize("entered", [False, True])
def test_nothing_is_loaded_again(entered):
    calls = make_calls()
    calls()
    loaded = kmint.stats()["loaded"]
    with green(16, entered):
        calls()
    assert kmint.stats()["loaded"] == loaded
