"""PyTorch's own OpInfo samples for every routed operator, and for some that are made of them."""

import functools
import warnings

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import kmint
from kmint._mode.shapes import ShapeBudget

# Each OpInfo, with a kernel of kmint's that its samples must reach.
ROUTED = {
    **dict.fromkeys(("mm", "mv", "dot", "addmm", "addmm.decomposed", "addmv", "bmm", "baddbmm"), "gemm"),
    **dict.fromkeys(("matmul", "nn.functional.linear", "vdot"), "gemm"),
    **{f"nn.functional.conv{rank}d": "convolution" for rank in (1, 2, 3)},
    **{f"nn.functional.conv_transpose{rank}d": "gemm" for rank in (1, 2, 3)},
    "nn.functional.scaled_dot_product_attention": "attention",
    "softmax": "softmax",
    **dict.fromkeys(("log_softmax", "nn.functional.cross_entropy"), "log_softmax"),
    **dict.fromkeys(("native_layer_norm", "nn.functional.layer_norm"), "layer_norm"),
    "nn.functional.rms_norm": "rms_norm",
    **dict.fromkeys(("mean", "nn.functional.mse_loss"), "row_sum"),
    **dict.fromkeys(("sum", "logsumexp", "var", "var.unbiased", "std", "var_mean", "std_mean"), "row_sum"),
    **dict.fromkeys(("norm", "norm.fro", "linalg.vector_norm", "nn.functional.normalize"), "row_sum"),
    "cumsum": "cumsum",
}

pytestmark = [
    pytest.mark.filterwarnings(
        "ignore:kmint.batch_invariant. (attention with dropout|rms_norm with a negative eps)"
    ),
    pytest.mark.filterwarnings("ignore:.*degrees of freedom"),
]


@functools.cache
def opinfos():
    with warnings.catch_warnings(), torch.backends.__allow_nonbracketed_mutation():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    return {info.full_name: info for info in op_db}


@pytest.fixture(autouse=True)
def _open_shapes(monkeypatch):
    """The samples have many shapes, and a kernel for each would take minutes to compile."""
    monkeypatch.setattr(ShapeBudget, "is_open", lambda *_: True)


def run(info, sample, convert=lambda x: x, **more):
    args, keywords = tree_map_only(torch.Tensor, convert, ((sample.input, *sample.args), sample.kwargs))
    return tree_leaves(info.op(*args, **keywords, **more))


def widened(x):
    return x.double() if x.is_floating_point() else x


def reference(info, sample):
    """PyTorch's own result in FP64. Dropout's draws depend on the dtype, so it keeps the sample's."""
    if sample.kwargs.get("dropout_p"):
        return run(info, sample)
    wide = sample.transform(lambda x: torch.float64 if isinstance(x, torch.dtype) else x)
    if info.name == "nn.functional.rms_norm" and wide.kwargs.get("eps") is None:
        wide.kwargs["eps"] = torch.finfo(torch.float32).eps
    return run(info, wide, widened)


def assert_near(results, exact, tolerance):
    """`tolerance` is relative to each tensor's largest element."""
    for result, wanted in zip(results, exact, strict=True):
        wanted = wanted.detach().double()
        size = float(wanted.nan_to_num(0, 0, 0).abs().max()) if wanted.numel() else 0
        overflowed = wanted.to(result.dtype).double()
        wanted = torch.where(overflowed.isinf(), overflowed, wanted)
        torch.testing.assert_close(
            result.double(), wanted, rtol=0, atol=tolerance * max(size, 1), equal_nan=True
        )


@pytest.mark.parametrize("name", ROUTED)
def test_results(device, calls, name):
    info = opinfos()[name]
    for dtype in (torch.float32, torch.bfloat16, torch.float16) if device == "cuda" else (torch.float32,):
        tolerance = max(4 * torch.finfo(dtype).eps, 2e-5)
        cases = [(x, run(info, x), reference(info, x)) for x in info.sample_inputs(device, dtype)]
        with kmint.batch_invariant():
            for sample, stock, exact in cases:
                results = run(info, sample)
                assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in stock], sample
                assert_near(results, exact, tolerance)
                if info.supports_out:
                    out = results[0].new_empty(0)
                    run(info, sample, out=out)
                    assert_near([out], exact, tolerance)
                if not sample.kwargs.get("dropout_p"):
                    strided = run(info, sample.noncontiguous())
                    torch.testing.assert_close(strided, results, rtol=0, atol=0, equal_nan=True)
    assert ROUTED[name] in {op for op, _ in calls}


def gradients(sample, results):
    leaves = tree_leaves((sample.input, sample.args, sample.kwargs))
    inputs = [x for x in leaves if isinstance(x, torch.Tensor) and x.requires_grad]
    results = [x for x in results if x.requires_grad]
    weights = [torch.arange(x.numel(), device=x.device).view(x.shape).cos().to(x.dtype) for x in results]
    return torch.autograd.grad(results, inputs, weights, materialize_grads=True)


@pytest.mark.parametrize("name", ROUTED)
def test_gradients(device, name):
    if device == "cpu" and name == "nn.functional.rms_norm":
        pytest.skip("PyTorch has this backward pass only for the GPU")
    info = opinfos()[name]
    samples = info.sample_inputs(device, torch.float32, requires_grad=True)
    cases = [(sample, gradients(sample, reference(info, sample))) for sample in samples]
    with kmint.batch_invariant():
        for sample, exact in cases:
            assert_near(gradients(sample, run(info, sample)), exact, 1e-3)


@pytest.mark.parametrize("name", ROUTED)
def test_other_dtypes_stay_pytorchs(device, calls, monkeypatch, name):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    info = opinfos()[name]
    dtypes = {torch.float64, torch.complex64, torch.int64} & info.supported_dtypes(device)
    if "conv" in name:  # PyTorch makes a complex convolution out of three FP32 ones
        dtypes.discard(torch.complex64)
    cases = [(x, run(info, x)) for dtype in dtypes for x in info.sample_inputs(device, dtype)]
    with kmint.batch_invariant():
        for sample, stock in cases:
            calls.clear()
            results = run(info, sample)
            if calls:  # such as for the FP32 logsumexp of integers
                assert all(x.dtype == torch.float32 for x in results), sample
                torch.testing.assert_close(results, stock, equal_nan=True)
            else:
                torch.testing.assert_close(results, stock, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "name", ["dot", "mean", "nn.functional.conv2d", "native_layer_norm", "nn.functional.rms_norm"]
)
def test_errors(device, name):
    info = opinfos()[name]
    for error in info.error_inputs(device):
        with kmint.batch_invariant(), pytest.raises(error.error_type, match=error.error_regex):
            run(info, error.sample_input)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:kmint.batch_invariant. _scaled_mm with scales")
@pytest.mark.parametrize("name", ["torch._scaled_mm", "torch._scaled_mm_v2"])
def test_fp8_products(name):
    info = opinfos()[name]
    for sample in info.sample_inputs("cuda", torch.float8_e4m3fn):
        (stock,) = run(info, sample)
        with kmint.batch_invariant():
            (result,) = run(info, sample)
        assert result.dtype == stock.dtype
        # Hopper's short FP8 accumulator errs in proportion to the terms, however far their sum cancels.
        rounding, accumulation = torch.finfo(stock.dtype).eps, 1e-3 * float(stock.float().abs().max())
        torch.testing.assert_close(result.float(), stock.float(), rtol=rounding, atol=accumulation)
