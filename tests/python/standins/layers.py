"""Stand-ins for the quantiser, the gate and RMSNorm."""

import numpy as np
import torch
from standin import stands_in, store, wide


@stands_in
def quantize_fp8(input, out, scales=None, static_scale=None, ue8m0=False, **_):
    x, largest = input.detach().reshape(out.shape).float(), torch.finfo(out.dtype).max
    divisor = static_scale
    if scales is not None:
        width = 128 if scales.shape[-1] > 1 else x.shape[-1]
        found = torch.cat([group.abs().amax(-1, keepdim=True) for group in x.split(width, -1)], -1) / largest
        scales.data.copy_(found.double().log2().ceil().exp2() if ue8m0 else found)
        divisor = scales.repeat_interleave(width, -1)[..., : x.shape[-1]]
    out.data.copy_((x / divisor).clamp(-largest, largest))


def _write(values, dtype, out=None, codes=None, **options):
    if out is not None:
        store(out, values)
    if codes is not None:
        quantize_fp8(torch.as_tensor(values).to(dtype), codes, **options)


def gated(values, activation, limit=0):
    gate, up = (values[..., ::2], values[..., 1::2]) if activation == 5 else np.split(values, 2, -1)
    if activation >= 4:
        limit = limit or (10 if activation == 4 else 7)
        gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit) + (activation == 5)
    if activation == 3:
        return gate * torch.special.ndtr(torch.as_tensor(gate)).numpy() * up
    slope = {2: np.sqrt(8 / np.pi) * (1 + 0.044715 * gate**2), 5: 1.702}.get(activation, 1)
    return gate * (1 + np.tanh(gate * slope / 2)) / 2 * up


@stands_in
def act_and_mul(input, activation=0, limit=0, **results):
    _write(gated(wide(input), activation, limit), input.dtype, **results)


@stands_in
def act_and_mul_backward(input, gradient, out, activation=0, limit=0, **_):
    """By a step towards zero in each branch, since a value that equals the limit is not clamped."""
    x = wide(input).reshape(out.shape)
    step, columns, found = np.copysign(1e-7, x), np.arange(x.shape[-1]), np.empty_like(x)
    is_up = columns % 2 == 1 if activation == 5 else columns >= len(columns) // 2
    for branch in ~is_up, is_up:
        change = gated(x, activation, limit) - gated(x - step * branch, activation, limit)
        found[..., branch] = change / step[..., branch] * wide(gradient).reshape(change.shape)
    store(out, found)


@stands_in
def rms_norm(input, epsilon, weight=None, weight_offset=0, residual=None, residual_out=None, **results):
    if key_heads := results.pop("key_heads", 0):
        rows = [weight] * (input.shape[-2] - key_heads) + [results.pop("key_weight")] * key_heads
        weight = torch.stack(rows)
    x = wide(input if residual is None else input.detach() + residual.detach())
    normed = x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon)
    if residual_out is not None:
        store(residual_out, x)
    _write(normed if weight is None else normed * (wide(weight) + weight_offset), input.dtype, **results)
