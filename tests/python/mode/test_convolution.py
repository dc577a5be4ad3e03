"""Convolutions in batch-invariant mode. test_opinfo.py has PyTorch's own samples."""

import functools

import pytest
import torch
import transformers
from checks import randn, same_bits
from torch.nn import functional

import kmint
from kmint._mode import convolution, dispatch

CASES = {
    "stem": (functional.conv2d, (3, 30, 30), (16, 3, 7, 7), {"stride": 2, "padding": 3}),
    "pointwise": (functional.conv2d, (32, 8, 8), (24, 32, 1, 1), {}),
    "pointwise, strided": (functional.conv2d, (32, 14, 14), (24, 32, 1, 1), {"stride": 2}),
    "one pixel": (functional.conv2d, (32, 1, 1), (8, 32, 1, 1), {}),
    "large": (functional.conv2d, (72, 90, 90), (136, 72, 3, 3), {"padding": 1}),
    "patches": (functional.conv2d, (8, 9, 9), (8, 8, 4, 4), {"stride": 4}),
    "groups": (functional.conv2d, (12, 9, 7), (8, 3, 3, 2), {"groups": 4, "dilation": (2, 1), "padding": 1}),
    "depthwise": (functional.conv2d, (8, 9, 9), (16, 1, 7, 7), {"groups": 8, "padding": 3}),
    "audio": (functional.conv1d, (80, 100), (48, 80, 3), {"stride": 2, "padding": 1}),
    "video": (functional.conv3d, (4, 5, 6, 7), (8, 4, 2, 3, 3), {"padding": (0, 1, 1)}),
    "transposed": (
        functional.conv_transpose2d,
        (6, 5, 5),
        (6, 4, 4, 3),
        {"stride": 2, "padding": 1, "output_padding": 1, "groups": 2},
    ),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_an_image_has_the_same_bits_in_any_batch_and_layout(device, monkeypatch, case, dtype):
    if case == "large" and device == "cpu":
        pytest.skip("only the kernels' tiles make it another case")
    function, image, filters, options = CASES[case]
    convolve = functools.partial(function, **options)
    x, weight = randn(device, 5, *image, dtype=dtype), randn(device, *filters, dtype=dtype)
    bias = randn(device, convolve(x, weight).shape[1], dtype=dtype)
    exact = convolve(x.double(), weight.double(), bias.double())
    with kmint.batch_invariant():
        result = convolve(x, weight, bias)
        assert result.is_contiguous()
        assert (result - exact).norm() < max(torch.finfo(dtype).eps, 1e-6) * exact.norm()
        assert same_bits(convolve(x[3:4], weight, bias), result[3:4])
        last = convolve(x.movedim(1, -1).contiguous().movedim(-1, 1), weight, bias)
        assert same_bits(last, result)
        assert x.dim() == 3 or last.movedim(1, -1).is_contiguous()
        # Without a bias, a pointwise convolution is an ordinary product.
        for layout in (x, x.movedim(1, -1).contiguous().movedim(-1, 1)):
            assert same_bits(convolve(layout, weight), convolve(x, weight, torch.zeros_like(bias)))
        monkeypatch.setattr(convolution, "_BUFFER_BYTES", 1)
        assert same_bits(convolve(x, weight, bias), result)


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.*deprecated")
def test_a_traced_convolution_is_left_to_pytorch(device, monkeypatch):
    monkeypatch.setattr(dispatch, "_warned", set())
    x, weight = randn(device, 3, 3, 9, 9), randn(device, 8, 3, 3, 3)
    with kmint.batch_invariant(), pytest.warns(UserWarning, match="convolution under torch.jit.trace"):
        traced = torch.jit.trace(lambda x, w: functional.conv2d(x, w), (x[:1], weight), check_trace=False)
    torch.testing.assert_close(traced(x, weight), functional.conv2d(x, weight))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("family", ["resnet", "convnext", "whisper"])
@torch.no_grad()
def test_models(family, dtype):
    depth = {"encoder_layers": 1, "decoder_layers": 1} if family == "whisper" else {"depths": [1, 1, 1, 1]}
    with torch.device("cuda"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **depth))
    model = (model.encoder if family == "whisper" else model).to("cuda", dtype).eval()
    x = randn("cuda", 9, *((80, 3000) if family == "whisper" else (3, 224, 224)), dtype=dtype)
    stock = model(x)[0].float()
    with kmint.batch_invariant():
        result = model(x)[0]
        assert same_bits(model(x[4:5])[0], result[4:5])
    assert (result - stock).norm() < 0.03 * stock.norm()
