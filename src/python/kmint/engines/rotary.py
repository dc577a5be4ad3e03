"""kmint's table for an engine's rotary embedding. Both engines give these classes the same names."""

import sys
from typing import Any

from torch import Tensor

from .._rotary_table import rotary_table


def scaling_of(module: Any) -> dict[str, Any] | None:
    """A config's `rope_parameters` for the module's table, or None if `rotary_table` cannot make it."""
    kind = type(module).__name__
    if module.rotary_dim % 2 or getattr(module, "position_start", 0):
        return None
    if kind == "RotaryEmbedding":
        return {}
    if kind == "LinearScalingRotaryEmbedding" and len(module.scaling_factors) == 1:
        return {"rope_type": "linear", "factor": module.scaling_factors[0]}
    if kind == "Llama3RotaryEmbedding":
        return {
            "rope_type": "llama3",
            "factor": module.scaling_factor,
            "original_max_position_embeddings": module.orig_max_position,
            "low_freq_factor": module.low_freq_factor,
            "high_freq_factor": module.high_freq_factor,
        }
    if kind == "YaRNScalingRotaryEmbedding" and getattr(module, "extrapolation_factor", 1) == 1:
        return {
            "rope_type": "yarn",
            "factor": module.scaling_factor,
            "original_max_position_embeddings": module.max_position_embeddings,
            "attention_factor": module.mscale,
            **{name: getattr(module, name) for name in ("beta_fast", "beta_slow", "truncate")},
        }
    return None


def table_for(module: Any, scaling: dict[str, Any], most_rows: int = sys.maxsize) -> Tensor:
    """As long as the module's own, up to `most_rows`, and on its device."""
    theirs = module.cos_sin_cache
    rows = min(len(theirs), most_rows)
    return rotary_table(module.rotary_dim, rows, module.base, scaling, device=theirs.device)
