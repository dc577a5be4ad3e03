"""Lets the package's logic run on CPU tensors where there is no GPU.

Each call still goes to the real extension and library, which check it and get as far as looking for a driver.
NumPy then computes the result in FP64. Only the kernels are replaced, so this says nothing about them.
"""

import contextlib
import functools

import numpy as np
import torch

from kmint import _bridge, _invariant, _native


def _wide(tensor):
    return tensor.detach().to(torch.float64).numpy()


def _store(out, values):
    out.data.copy_(torch.as_tensor(np.array(values)).reshape(out.shape))


def _scaled(operand, scale, block):
    """`operand` is [..., rows, K], and so is `scale` unless it has one value per block."""
    rows, k = operand.shape[-2:]
    if block:
        scale = scale.repeat(block, -2).repeat(128, -1)[..., :rows, :k]
    return operand * scale


def gemm(a, b, bias, a_scale, b_scale, out, flags):
    x, w = _wide(a), _wide(b if flags & _native.TRANSPOSE_B else b.mT)
    if a_scale is not None:
        x_scale, w_scale = _wide(a_scale), np.atleast_2d(_wide(b_scale))
        x_scale = x_scale.reshape(-1, 1) if x_scale.ndim < 2 else x_scale
        blocks = x_scale.shape[-1] > 1
        x = _scaled(x, x_scale, 1 if blocks else 0)
        w = _scaled(w, w_scale if blocks else w_scale.swapaxes(-1, -2), 128 if blocks else 0)
    _store(out, x @ w.swapaxes(-1, -2) + (0 if bias is None else _wide(bias)))


def quantize_fp8(x, out, scales, flags):
    x = x.reshape(out.shape)
    width = 128 if scales.shape[-1] > 1 else x.shape[-1]
    groups = x.float().split(width, -1)
    largest = torch.cat([group.abs().amax(-1, keepdim=True) for group in groups], -1)
    scales.data.copy_(largest / torch.finfo(out.dtype).max)
    out.data.copy_(x.float() / scales.repeat_interleave(width, -1)[..., : x.shape[-1]])


def _log_softmax(rows):
    shifted = rows - rows.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _best(x, k):
    return x.detach().sort(dim=-1, descending=True, stable=True).indices[..., :k]


def argmax(x, temperature, values, indices, flags):
    _store(indices, _best(x, 1).numpy())


def topk(x, temperature, values, indices, flags):
    best = _best(x, indices.shape[-1]).numpy()
    _store(indices, best)
    _store(values, np.take_along_axis(_wide(x), best, -1))


def softmax_topk(x, temperature, values, indices, flags):
    best = _best(x, indices.shape[-1]).numpy()
    rows = _wide(x) / (1 if temperature is None else _wide(temperature).reshape(*x.shape[:-1], 1))
    logs = np.take_along_axis(_log_softmax(rows), best, -1)
    _store(indices, best)
    _store(values, logs if flags & _native.LOG_PROBABILITIES else np.exp(logs))


def log_softmax(x, out, flags):
    _store(out, _log_softmax(_wide(x)))


def row_mean(x, out, flags):
    _store(out, _wide(x).sum(-1) / x.shape[-1])


def describe(op, name, tensor):
    """Passes a CPU tensor off as one on the first GPU."""
    dtype = _bridge.dtype_number(op, name, tensor.dtype)
    return tensor.data_ptr(), 0, dtype, tensor.shape, tensor.stride()


def attach():
    _native.attach(torch.Tensor, None, describe, lambda device: device, int, lambda device: 0)


def _checked_then(real, compute, *args):
    try:
        real(*args)
    except RuntimeError as error:
        if "driver" not in str(error) and "GPU" not in str(error):
            raise
        compute(*args)


@contextlib.contextmanager
def installed(monkeypatch):
    for compute in (gemm, quantize_fp8, argmax, topk, softmax_topk, log_softmax, row_mean):
        real = getattr(_native, compute.__name__)
        monkeypatch.setattr(_native, compute.__name__, functools.partial(_checked_then, real, compute))
    monkeypatch.setattr(_invariant, "DISPATCH_KEY", "CPU")
    attach()
    yield
    _bridge.attach()
