"""kmint's table for an engine's rotary embedding. Both engines give these classes the same names."""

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


def table_for(module: Any, scaling: dict[str, Any]) -> Tensor:
    """As long as the module's own, and on its device."""
    theirs = module.cos_sin_cache
    return rotary_table(module.rotary_dim, len(theirs), module.base, scaling, device=theirs.device)
