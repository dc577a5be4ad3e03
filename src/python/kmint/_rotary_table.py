"""The table of cosines and sines for `rotary`, from a model's config.

Servers and trainers must use the same bits, so it is computed on the CPU in FP64, and rounded once.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

_Scaling = Mapping[str, Any]

# Rows that are computed at a time, which bounds the FP64 temporaries.
_CHUNK = 8192


def _setting(scaling: _Scaling, name: str, default: float | None = None) -> float:
    value = default if scaling.get(name) is None else scaling[name]
    if not isinstance(value, (int, float)) or not 0 < value < math.inf:
        raise ValueError(f"rotary_table: the scaling's {name} is {value!r}; it must be a positive number")
    return value


# Each kind of scaling gives a function from a pair's index and frequency to the share of that frequency
# that is divided by `factor`.
_Share = Callable[[int, float], float]


def _llama3(scaling: _Scaling, width: int, base: float) -> _Share:
    """Pairs that turn few times within the original context are slowed. Those that turn often are not."""
    context = _setting(scaling, "original_max_position_embeddings")
    few, many = _setting(scaling, "low_freq_factor"), _setting(scaling, "high_freq_factor")

    def share(_: int, frequency: float) -> float:
        turns = context * frequency / math.tau
        return float(turns < few) if many == few else (many - turns) / (many - few)

    return share


def _yarn(scaling: _Scaling, width: int, base: float) -> _Share:
    """As Llama-3's, but the share rises linearly with the pair's index."""
    context = _setting(scaling, "original_max_position_embeddings")
    first, last = (
        width / 2 * math.log(context / (turns * math.tau), base)
        for turns in (_setting(scaling, "beta_fast", 32), _setting(scaling, "beta_slow", 1))
    )
    if scaling.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    return lambda pair, _: (pair - first) / (last - first or 1e-3)


def _yarn_magnitude(scaling: _Scaling) -> float:
    """YaRN also multiplies the cosines and sines."""
    growth = 0.1 * math.log(max(_setting(scaling, "factor"), 1))
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        usual = (1 + growth * scaling["mscale"]) / (1 + growth * scaling["mscale_all_dim"])
    else:
        usual = 1 + growth
    return _setting(scaling, "attention_factor", usual)


_SHARES: dict[str, Callable[[_Scaling, int, float], _Share]] = {
    "default": lambda *_: lambda *_: 0.0,
    "linear": lambda *_: lambda *_: 1.0,
    "llama3": _llama3,
    "yarn": _yarn,
}


def rotary_table(
    rotary_width: int,
    length: int,
    base: float,
    scaling: _Scaling | None = None,
    *,
    device: torch.device | str | int | None = None,
) -> Tensor:
    """The FP32 table `[length, rotary_width]` for `rotary`: each position's cosines, and then its sines.

    `base` is a config's `rope_theta`. `scaling` is its `rope_scaling` or `rope_parameters`, with a
    `rope_type` of `default`, `linear`, `llama3` or `yarn`. A row does not depend on `length` or on `device`,
    which is PyTorch's default device unless it is given.
    """
    if rotary_width < 2 or rotary_width % 2:
        raise ValueError(f"rotary_table: rotary_width is {rotary_width}; it must be even and at least 2")
    if length < 1 or not 1 < base < math.inf:
        raise ValueError(
            f"rotary_table: length is {length} and base is {base}; they must be over 0 and over 1"
        )
    scaling = scaling or {}
    if any(isinstance(value, Mapping) for value in scaling.values()):
        raise ValueError(
            f"rotary_table: scaling has settings for each of {', '.join(scaling)}; pass one of them"
        )
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if kind not in _SHARES:
        raise NotImplementedError(
            f"rotary_table: rope_type is {kind!r}; it must be one of {', '.join(_SHARES)}"
        )
    share = _SHARES[kind](scaling, rotary_width, base)
    factor = 1 if kind == "default" else _setting(scaling, "factor")
    magnitude = _yarn_magnitude(scaling) if kind == "yarn" else 1

    def frequency(pair: int) -> float:
        plain: float = base ** (-2 * pair / rotary_width)
        slowed = min(max(share(pair, plain), 0), 1)
        return plain * (1 - slowed + slowed / factor)

    # Frequencies are FP32, as models were trained with. Their products with positions are then exact in FP64.
    frequencies = torch.tensor(
        [frequency(pair) for pair in range(rotary_width // 2)], dtype=torch.float32, device="cpu"
    ).double()
    table = torch.empty(length, rotary_width, dtype=torch.float32, device="cpu")
    for start in range(0, length, _CHUNK):
        positions = torch.arange(start, min(start + _CHUNK, length), dtype=torch.float64, device="cpu")
        angles = positions[:, None] * frequencies
        table[start : start + _CHUNK] = torch.cat((angles.cos(), angles.sin()), 1) * magnitude
    return table.to(torch.get_default_device() if device is None else device)
