"""The backward pass of attention, for batches and for packed sequences, in memory linear in the length.

It recomputes the probabilities, in one of three ways: PyTorch's flash kernel, its
memory-efficient kernel, or matrix products on a block of queries at a time. The last takes every call, and
the other two only those that they get right. They are called by name, because PyTorch would pick cuDNN, whose
backward pass reuses a plan that was made for other strides, and gives NaN for a query that sees no key.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_efficient_attention, can_use_flash_attention

from ._matmul import matmul

_BLOCK_SCORES = 1 << 25  # scores in one block of queries, in all heads and batch entries
_MOST_FUSED_BATCH = 65535  # the fused kernels put the batch on a grid's y or z axis
_LEAST_FUSED_SCALE = 1e-30  # they multiply a hidden key's minus infinity by the scale
_LEAST_FUSED_BIAS = -8192  # a row's log-sum-exp below this is too coarse to recompute probabilities from


class Attention(NamedTuple):
    """A forward call's inputs, and the results that the flash kernel needs.

    Without `starts`, operands are `[batch, heads, tokens, width]`, and `mask` has four dimensions. With it
    they are `[tokens, heads, width]`, sequence `i` is tokens `starts[i]` to `starts[i + 1]`, none is longer
    than `max_length`, and `causal` is true. `window` counts the query's own key, and needs `starts`.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None = None
    sinks: Tensor | None = None  # [heads]: a logit that joins each softmax, and has no value
    starts: Tensor | None = None
    causal: bool = False
    scale: float | None = None
    max_length: int = 0
    window: int | None = None
    softcap: float | None = None
    out: Tensor | None = None
    log_sums: Tensor | None = None  # [batch, heads, tokens], or [heads, tokens] with `starts`


# Of query, key, value, mask and sinks.
Gradients = list[Tensor | None]


def attention_backward(call: Attention, grad: Tensor, wants_mask: bool = False) -> Gradients:
    """The gradients of query, key, value, mask and sinks, given the output's. None where there is none."""
    if torch.is_grad_enabled():  # a second derivative, which autograd takes through the products
        found = _gradients(call, grad, wants_mask, may_fuse=False)
    else:
        found = torch.ops.kmint.attention_backward(grad, wants_mask, *call)
    grads = iter(found)
    return [None if x is None else next(grads) for x in _differentiated(call, wants_mask)]


def _differentiated(call: Attention, wants_mask: bool) -> Gradients:
    return [call.query, call.key, call.value, call.mask if wants_mask else None, call.sinks]


def _gradients(call: Attention, grad: Tensor, wants_mask: bool, may_fuse: bool) -> list[Tensor]:
    """Contiguous gradients, for the tensors of `_differentiated`."""
    inputs = _differentiated(call, wants_mask)
    if grad.numel() == 0 or call.key.numel() == 0 or (call.starts is not None and len(call.starts) < 2):
        return [x.new_zeros(x.shape) for x in inputs if x is not None]
    if call.starts is not None:  # whatever `starts` holds, no kernel may read out of bounds
        starts = call.starts.clamp(0, len(call.query)).cummax(0).values
        # A longer sequence would silently get a wrong gradient.
        torch._assert_async(starts.diff().max() <= call.max_length, "a sequence is longer than max_length")
        call = call._replace(starts=starts)
    with torch.autocast(grad.device.type, enabled=False):
        found = _fused(call, grad, wants_mask) if may_fuse else None
        if found is None:
            found = _by_blocks(call, grad, wants_mask)
    pairs = zip(inputs, found, strict=True)
    return [y.to(x.dtype).contiguous() for x, y in pairs if x is not None and y is not None]


def _scale(call: Attention) -> float:
    return 1 / math.sqrt(call.query.shape[-1]) if call.scale is None else call.scale


def _repeated(x: Tensor, heads: int) -> Tensor:
    """A key or value of `[..., tokens, its heads, width]`, with a head for each of `heads`."""
    return x if x.shape[-2] == heads else x.repeat_interleave(heads // x.shape[-2], -2)


def _fused_operand(x: Tensor, width: int) -> Tensor:
    """`x`, aligned and contiguous, with zeros up to `width`. The fused kernels misread some other layouts."""
    if x.shape[-1] == width and x.is_contiguous() and x.data_ptr() % 16 == 0:
        return x.view(-1).view(x.shape)  # so that dimensions of size 1 have the usual strides too
    copy = x.new_empty((*x.shape[:-1], width))
    copy[..., : x.shape[-1]], copy[..., x.shape[-1] :] = x, 0
    return copy


def _fused(call: Attention, grad: Tensor, wants_mask: bool) -> Gradients | None:
    """None for a call that neither of PyTorch's kernels gets right."""
    packed = call.starts is not None
    batch = len(call.query if call.starts is None else call.starts)
    if not grad.is_cuda or call.softcap or batch > _MOST_FUSED_BATCH:
        return None
    if _scale(call) < _LEAST_FUSED_SCALE or not _is_fusable_mask(call):
        return None

    # From here on, heads come after tokens.
    given = [x if packed else x.transpose(1, 2) for x in (call.query, call.key, call.value, grad)]
    width = -(-max(x.shape[-1] for x in given) // 8) * 8
    query, key, value, grad = (_fused_operand(x, width) for x in given)
    sample = query.new_empty((1, 1, 8, width)).requires_grad_()
    supported = SDPAParams(sample, sample, sample, None, 0.0, call.causal, False)
    # The flash kernel counts a causal mask from the bottom right. ROCm's is untested with kmint's `log_sums`.
    flash = not torch.version.hip and (packed or not call.causal or query.shape[1] == key.shape[1])
    if flash and call.out is not None and call.log_sums is not None and can_use_flash_attention(supported):
        out = _fused_operand(call.out if packed else call.out.transpose(1, 2), width)
        heads = math.lcm(key.shape[-2], value.shape[-2])
        found = _flash(call, query, _repeated(key, heads), _repeated(value, heads), out, call.log_sums, grad)
    elif not packed and call.sinks is None and can_use_efficient_attention(supported):
        heads = query.shape[-2]
        found = _efficient(call, query, _repeated(key, heads), _repeated(value, heads), grad, wants_mask)
    else:
        return None
    for i, x in enumerate(given[:3]):
        own = found[i][..., : x.shape[-1]]
        if own.shape != x.shape:  # its heads were repeated
            own = own.unflatten(-2, (x.shape[-2], -1)).sum(-2)
        found[i] = own if packed else own.transpose(1, 2)
    return found


def _is_fusable_mask(call: Attention) -> bool:
    """An additive mask must have no row of only very low values. Finding that out waits for the device."""
    if call.mask is None or call.mask.dtype == torch.bool:
        return True
    if call.causal or call.mask.dtype != call.query.dtype or torch.cuda.is_current_stream_capturing():
        return False
    largest = call.mask.amax(-1)
    return not ((largest < _LEAST_FUSED_BIAS) & (largest != -torch.inf)).any()


def _flash(
    call: Attention, query: Tensor, key: Tensor, value: Tensor, out: Tensor, log_sums: Tensor, grad: Tensor
) -> list[Any]:
    """A sink is part of `out` and `log_sums`, so the kernel's own formulas give the right gradients."""
    starts, options = call.starts, {"scale": _scale(call)}
    if call.window:
        options |= {"window_size_left": call.window - 1, "window_size_right": 0}
    lengths = (query.shape[1], key.shape[1]) if starts is None else (call.max_length,) * 2
    unused_seed = query.new_empty(2, dtype=torch.uint64)  # there is no dropout
    layout = starts, starts, *lengths, 0.0, call.causal, unused_seed, unused_seed
    grads = torch.ops.aten._flash_attention_backward(
        grad, query, key, value, out, log_sums.contiguous(), *layout, **options
    )
    if starts is None:
        return [*grads, None, None]
    outside, grad_sinks = ~_sequence_starts(starts, len(query))[1].view(-1, 1), None
    if call.sinks is not None:
        terms = (call.sinks.float() - log_sums.mT).exp() * (out.float() * grad).sum(-1)
        grad_sinks = -terms.masked_fill_(outside, 0).sum(0)
    # The kernel leaves unwritten the gradients of tokens that are in no sequence. Wide elements fill faster.
    for x in grads:
        x.view(torch.int64).masked_fill_(outside.unsqueeze(-1), 0)
    return [*grads, None, grad_sinks]


def _efficient(
    call: Attention, query: Tensor, key: Tensor, value: Tensor, grad: Tensor, wants_mask: bool
) -> list[Any]:
    query, key, value, grad = (x.transpose(1, 2) for x in (query, key, value, grad))
    mask, bias, keys = call.mask, None, key.shape[2]
    if mask is not None:
        bias = query.new_zeros((*mask.shape[:3], -(-keys // 16) * 16))[..., :keys]  # with aligned rows
        bias = bias.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else bias.copy_(mask)
        bias = bias.expand(*query.shape[:3], keys)
    results = torch.ops.aten._scaled_dot_product_efficient_attention(
        query, key, value, bias, True, 0.0, call.causal, scale=_scale(call)
    )
    *grads, grad_bias = torch.ops.aten._scaled_dot_product_efficient_attention_backward(
        grad,
        query,
        key,
        value,
        bias,
        *results,
        0.0,
        [True] * 3 + [wants_mask],
        call.causal,
        scale=_scale(call),
    )
    grad_mask = grad_bias.sum_to_size(mask.shape) if mask is not None and wants_mask else None
    return [*(x.transpose(1, 2) for x in grads), grad_mask, None]


def _sequence_starts(starts: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """For each packed token, its sequence's first token, and whether it is in a sequence at all."""
    at = torch.arange(tokens, dtype=starts.dtype, device=starts.device)
    following = torch.searchsorted(starts, at, right=True)
    return starts[following - 1], (following > 0) & (following < len(starts))


def _product(a: Tensor, b: Tensor) -> Tensor:
    return matmul(a.to(b.dtype), b, out_dtype=torch.float32, open_shape=True)


def _by_blocks(call: Attention, grad: Tensor, wants_mask: bool) -> Gradients:
    query, key, value, mask = call[:4]
    reach = key.shape[-2]  # how many keys back a query can see
    first_keys = None
    if call.starts is not None:
        reach = min(call.max_length, call.window or call.max_length)
        first_keys, in_sequence = _sequence_starts(call.starts, len(query))
        first_keys = first_keys.where(in_sequence, len(query))
        # Tokens that are in no sequence may hold anything, NaN too.
        query, key, value, grad = (
            x.where(in_sequence.view(-1, 1, 1), 0).transpose(0, 1).unsqueeze(0)
            for x in (query, key, value, grad)
        )
    batch, heads, queries, _ = query.shape
    keys = key.shape[2]
    sums = [x.new_zeros(x.shape, dtype=torch.float32) for x in (query, key, value)]
    grad_mask = torch.zeros_like(mask, dtype=torch.float32) if mask is not None and wants_mask else None
    grad_sinks = query.new_zeros(heads, dtype=torch.float32)
    key, value = (_repeated(x.transpose(1, 2), heads).transpose(1, 2) for x in (key, value))
    at = torch.arange(max(queries, keys), device=query.device)

    # A packed block sees `reach` keys and its own, so it must not be much longer than that.
    step = max(1, min(_BLOCK_SCORES // (batch * heads * max(reach, 1)), max(reach, 512)))
    step -= step % 16 if step > 16 else 0  # aligned rows keep the products on the fast kernels
    for start in range(0, queries, step):
        rows = slice(start, min(start + step, queries))
        first = 0 if first_keys is None else max(0, start - reach) // 16 * 16
        columns = slice(first, min(rows.stop, keys) if call.causal else keys)
        visible = at[columns] <= at[rows, None] if call.causal else at.new_ones((), dtype=torch.bool)
        if first_keys is not None:
            visible = visible & (at[columns] >= first_keys[rows, None].maximum(at[rows, None] - reach + 1))
        bias = None if mask is None else _block_of(mask, rows, columns)
        if bias is not None and bias.dtype == torch.bool:
            visible, bias = visible & bias, None
        q, k, v, g = query[:, :, rows], key[:, :, columns], value[:, :, columns], grad[:, :, rows]
        weights, grad_logits, grad_scores, block_sinks = _softmax_backward(call, q, k, v, g, bias, visible)
        grad_scores = grad_scores.to(q.dtype)
        sums[0][:, :, rows] = _product(grad_scores, k)
        for total, term in ((sums[1], _product(grad_scores.mT, q)), (sums[2], _product(weights.mT, g))):
            total[:, :, columns] += term.unflatten(1, (total.shape[1], -1)).sum(2)
        grad_sinks = grad_sinks + block_sinks
        if grad_mask is not None and bias is not None:
            _block_of(grad_mask, rows, columns).add_(grad_logits.sum_to_size(bias.shape))
    sums[:2] = (x * _scale(call) for x in sums[:2])  # last, so that FP16 holds the scores' gradients
    return [*(x if first_keys is None else x[0].transpose(0, 1) for x in sums), grad_mask, grad_sinks]


def _block_of(mask: Tensor, rows: slice, columns: slice) -> Tensor:
    """A mask's part for these queries and keys. A dimension that is broadcast stays so."""
    return mask[
        :, :, rows if mask.shape[2] > 1 else slice(None), columns if mask.shape[3] > 1 else slice(None)
    ]


def _softmax_backward(
    call: Attention, q: Tensor, k: Tensor, v: Tensor, grad: Tensor, bias: Tensor | None, visible: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A block's probabilities, and the gradients of its logits, its scores before the cap, and the sinks."""
    logits = _product(q, k.mT) * _scale(call)
    if call.softcap:
        capped = (logits / call.softcap).tanh()
        logits = capped * call.softcap
    logits = (logits if bias is None else logits + bias).where(visible, -torch.inf)
    sinks = logits.new_full((), -torch.inf) if call.sinks is None else call.sinks.float().view(-1, 1, 1)
    largest = logits.detach().amax(-1, keepdim=True).maximum(sinks.detach())
    largest = largest.where(largest != -torch.inf, 0)  # a query that sees no key has weights of zero
    weights, sink_weights = (logits - largest).exp(), (sinks - largest).exp()
    total = weights.sum(-1, keepdim=True) + sink_weights
    total = total.where(total != 0, 1)
    weights = weights / total
    grad_weights = _product(grad, v.mT)
    mean = (weights * grad_weights).sum(-1, keepdim=True)
    grad_logits = weights * (grad_weights - mean)
    grad_scores = grad_logits * (1 - capped.square()) if call.softcap else grad_logits
    return weights, grad_logits, grad_scores, -(sink_weights / total * mean).sum((0, 2, 3))


def _run(grad: Tensor, wants_mask: bool, *call: Any) -> list[Tensor]:
    return _gradients(Attention(*call), grad, wants_mask, may_fuse=True)


def _describe(grad: Tensor, wants_mask: bool, *call: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in _differentiated(Attention(*call), wants_mask) if x is not None]


# One operator, so that `torch.compile` traces neither the choice of a kernel nor the loop over blocks.
_LIBRARY = torch.library.Library("kmint", "FRAGMENT")
_LIBRARY.define(
    "attention_backward(Tensor grad, bool wants_mask, Tensor query, Tensor key, Tensor value, Tensor? mask, "
    "Tensor? sinks, Tensor? starts, bool causal, float? scale, SymInt max_length, SymInt? window, "
    "float? softcap, Tensor? out, Tensor? log_sums) -> Tensor[]"
)
_LIBRARY.impl("attention_backward", _run, "CompositeExplicitAutograd")
torch.library.register_fake("kmint::attention_backward", _describe, lib=_LIBRARY)
