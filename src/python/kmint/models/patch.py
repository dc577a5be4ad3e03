"""`patch_model`: which models it takes, and which of their modules it changes.

Attention and experts go through the registries that `transformers` has for them. It has none for the other
layers, so those modules get a `forward` of their own. No module is replaced, and no parameter is touched.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn

from .._gate import ACTIVATIONS
from .._rotary_table import rotary_table
from . import attention, layers
from .ranks import Ranks

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "mixtral", "gemma3_text", "gpt_oss")
_IMPLEMENTATION = "kmint"

# By the end of a class's name. gpt-oss's "MLP" holds its router and experts, and has no `down_proj`.
_FORWARDS: dict[str, Callable[..., Any]] = {
    "RMSNorm": layers.norm,
    "RotaryEmbedding": layers.rotary_embedding,
    "Attention": layers.self_attention,
    "MLP": layers.mlp,
    "TopKRouter": layers.router,
}


def patch_model(model: nn.Module, *, tp: int = 1, ep: int = 1) -> Any:
    """Gives a `transformers` model the bits of an engine with `KMINT_OPS=all`, in place, and returns it.

    `tp` and `ep` are the engine's tensor- and expert-parallel sizes. `ep` divides `tp`, as in SGLang. The
    model still runs on one GPU. Parameters and their names stay as they are, and no copy of them is kept.
    """
    from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
    from transformers.integrations.moe import ExpertsInterface

    # It may be inside a wrapper, such as DDP's or PEFT's.
    inner: Any = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)
    ranks = Ranks(tp, ep)
    _check_family(inner)
    _check_ranks(inner, ranks)

    AttentionInterface.register(_IMPLEMENTATION, attention.attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, attention.batch_layout)
    ExpertsInterface.register(_IMPLEMENTATION, layers.experts)
    inner.config._attn_implementation = inner.config._experts_implementation = _IMPLEMENTATION
    for path, module in inner.named_modules():
        _patch(module, path.removesuffix(".base_layer").rpartition(".")[2], ranks)
    inner.base_model.register_forward_pre_hook(attention.with_positions, with_kwargs=True)
    return model


def _patch(module: Any, name: str, ranks: Ranks) -> None:
    kind = type(module).__name__
    forward = next((_FORWARDS[end] for end in _FORWARDS if kind.endswith(end)), None)
    if isinstance(module, nn.Linear) and (name.endswith("_proj") or name in ("lm_head", "score")):
        parts = ranks.tp if name in ("o_proj", "down_proj") else 1
        forward = functools.partial(layers.projection, parts=parts)
    elif isinstance(module, nn.Embedding):
        forward = layers.embedding
    elif kind.endswith("Experts"):
        module.kmint_ranks = ranks
    if forward and (forward is not layers.mlp or hasattr(module, "down_proj")):
        # Where Accelerate has wrapped a module, its wrapper calls `_old_forward`.
        setattr(
            module,
            "_old_forward" if hasattr(module, "_old_forward") else "forward",
            functools.partial(forward, module),
        )


def _check_family(model: Any) -> None:
    name, config = type(model).__name__, getattr(model, "config", None)
    family = getattr(config, "model_type", None)
    if family not in _FAMILIES or not type(model.base_model.norm).__module__.startswith(
        "transformers.models."
    ):
        raise NotImplementedError(
            f"patch_model: model is a {name}, of type {family!r}; "
            f"it must be one of transformers' own {', '.join(_FAMILIES)}"
        )
    config = model.config
    if getattr(config, "quantization_config", None):
        raise NotImplementedError(
            f"patch_model: this {name} is quantised; its weights must be BF16, FP16 or FP32"
        )
    if getattr(config, "use_bidirectional_attention", False) or not getattr(config, "is_causal", True):
        raise NotImplementedError(f"patch_model: this {name} has bidirectional attention; it must be causal")
    if (activation := layers.activation_of(config)) not in ACTIVATIONS:
        raise NotImplementedError(
            f"patch_model: this {name}'s activation is {activation!r}; "
            f"it must be one of {', '.join(ACTIVATIONS)}"
        )
    for layer_type in set(config.layer_types) if family == "gemma3_text" else [None]:
        rotary_table(**layers.rotary_settings(config, layer_type), length=1)  # raises for an unknown scaling


def _check_ranks(model: Any, ranks: Ranks) -> None:
    if ranks.tp < 1 or ranks.ep < 1 or ranks.tp % ranks.ep:
        raise ValueError(
            f"patch_model: tp is {ranks.tp} and ep is {ranks.ep}; ep must divide tp, and both be 1 or more"
        )
    splits = [("attention heads", model.config.num_attention_heads, "tp", ranks.tp)]
    for module in model.modules():
        kind = type(module).__name__
        if kind.endswith("Experts"):
            width = module.down_proj.shape[1 if module.is_transposed else 2]
            splits.append(("experts", module.num_experts, "ep", ranks.ep))
            splits.append(("columns in an expert", width, "tp / ep", ranks.tp // ranks.ep))
        elif kind.endswith("MLP") and hasattr(module, "down_proj"):
            splits.append(("columns in an MLP", module.down_proj.in_features, "tp", ranks.tp))
    for what, count, name, parts in splits:
        if count % parts:
            raise ValueError(f"patch_model: {name} is {parts}; it must divide the model's {count} {what}")
