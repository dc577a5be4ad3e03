"""The seeded sampler."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ._bridge import choice, copy_back, output, row_buffer
from ._no_gradient import call_without_gradient
from ._rows import Setting, as_kernel_rows, index_type, per_row

_Integers = Tensor | int | Sequence[int]

_FILTER_ORDERS = {"sequential": 0, "joint": 1, "min_p_first": 2}
_LOG_PROBABILITIES = {"tempered": 0, "raw": 1, "filtered": 2}


def _as_int64(name: str, value: Any) -> Any:
    """An integer, or nested sequences of them, with those from 2^63 as the int64 of the same bits."""
    if not isinstance(value, int) and hasattr(value, "tolist"):  # NumPy's
        value = value.tolist()
    if isinstance(value, (list, tuple, range)):
        return [_as_int64(name, item) for item in value]
    if not isinstance(value, int):
        raise TypeError(f"sample: {name} is {value!r}; it must be an integer")
    if not -(2**63) <= value < 2**64:
        raise ValueError(f"sample: {name} is {value}; it must fit in 64 bits")
    return value - 2**64 if value >= 2**63 else value


def _integers(name: str, value: _Integers | None, logits: Tensor) -> Tensor | None:
    if isinstance(value, Tensor):
        value = value.view(torch.int64) if value.dtype == torch.uint64 else value
    elif value is not None:
        value = _as_int64(name, value)
    return per_row("sample", name, value, torch.int64, logits)


def sample(
    logits: Tensor,
    seeds: _Integers,
    positions: _Integers,
    *,
    temperature: Setting | None = None,
    top_k: _Integers | None = None,
    top_p: Setting | None = None,
    min_p: Setting | None = None,
    filter_order: Literal["sequential", "joint", "min_p_first"] = "sequential",
    log_probability: Literal["tempered", "raw", "filtered"] = "tempered",
    index_dtype: torch.dtype | None = None,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Draws a token from each row, and returns the tokens and their FP32 log-probabilities.

    A draw depends only on its row, settings, seed and position. Each of these is one value for all rows, or a
    list, array or tensor with one for each, `[...]` or `[..., 1]`. Tensors are int64 or int32 for `seeds`,
    `positions` and `top_k`, and otherwise FP32. A temperature of zero or below is greedy. A `top_k` or
    `min_p` of zero or below is off, as is a `top_p` of 1.

    `filter_order` says what `top_p` is a share of: what top-k kept, the whole row ("joint", as in SGLang),
    or what min-p and top-k kept ("min_p_first", as in vLLM). `log_probability` is under the softmax at the
    row's temperature, at 1 ("raw"), or over the kept tokens ("filtered"). Tokens are int64 unless
    `index_dtype` or `out` is int32.
    """
    x = as_kernel_rows("sample", logits)
    shape = tuple(logits.shape)[:-1]
    given_tokens, given_logs = out or (None, None)
    tokens = output("sample", given_tokens, shape, index_type(index_dtype, given_tokens), x)
    logs = output("sample", given_logs, shape, torch.float32, x)
    written = call_without_gradient(
        "sample",
        "sample",
        logits=x,
        seeds=_integers("seeds", seeds, logits),
        positions=_integers("positions", positions, logits),
        temperature=per_row("sample", "temperature", temperature, torch.float32, logits),
        top_k=_integers("top_k", top_k, logits),
        top_p=per_row("sample", "top_p", top_p, torch.float32, logits),
        min_p=per_row("sample", "min_p", min_p, torch.float32, logits),
        tokens=row_buffer(tokens, 1),
        log_probabilities=row_buffer(logs, 1),
        filter_order=choice("sample", "filter_order", filter_order, _FILTER_ORDERS),
        log_probability_kind=choice("sample", "log_probability", log_probability, _LOG_PROBABILITIES),
    )
    return copy_back(tokens, written[0]), copy_back(logs, written[1])
