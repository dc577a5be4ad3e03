"""The forward passes of a patched model's modules. Each takes the module as its first argument."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._experts import moe
from .._gate import act_and_mul
from .._linear import linear
from .._norm import rms_norm
from .._rotary import rotary
from .._rotary_table import rotary_table
from .._route import route
from .attention import attend
from .ranks import Ranks, linear_on_ranks, moe_on_ranks

_SHORTEST_TABLE = 4096


def _served(x: Any) -> Any:
    """A tensor as the engine holds it: under autocast, FP32 master weights are rounded for each use."""
    if x is None or not torch.is_autocast_enabled(x.device.type):
        return x
    return x.to(torch.get_autocast_dtype(x.device.type))


def activation_of(config: Any) -> str:
    if config.model_type == "gpt_oss":
        return "gpt_oss"
    return str(getattr(config, "hidden_activation", None) or config.hidden_act)


def embedding(module: Any, tokens: Tensor) -> Tensor:
    rows: Tensor = _served(torch.nn.functional.embedding(tokens, module.weight, module.padding_idx))
    # SGLang multiplies by Gemma's scale itself, where transformers first rounds it to the weights' dtype.
    scale = getattr(module, "scalar_embed_scale", None)
    return rows if scale is None else rows * scale


def projection(module: Any, x: Tensor, *, parts: int) -> Tensor:
    operands = _served(x), _served(module.weight), _served(module.bias)
    return linear(*operands) if parts == 1 else linear_on_ranks(*operands, parts)


def norm(module: Any, x: Tensor) -> Tensor:
    is_gemma = not hasattr(module, "variance_epsilon")
    eps = module.eps if is_gemma else module.variance_epsilon
    return rms_norm(_served(x), _served(module.weight), eps, weight_offset=float(is_gemma))


def mlp(module: Any, x: Tensor) -> Any:
    # The projections are called as modules, so that adapters on them take part.
    halves = torch.cat([module.gate_proj(x), module.up_proj(x)], -1)
    return module.down_proj(act_and_mul(halves, activation_of(module.config)))


def rotary_settings(config: Any, layer_type: str | None) -> dict[str, Any]:
    scaling = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return {"rotary_width": width, "base": scaling["rope_theta"], "scaling": scaling}


def rotary_embedding(
    module: Any, x: Tensor, position_ids: Tensor, layer_type: str | None = None
) -> Callable[..., Any]:
    """A function that rotates queries and keys, in place of cosines and sines.

    FSDP would round the FP32 table if it were passed to the layers as a tensor.
    """
    tables = vars(module).setdefault("kmint_tables", {})  # not buffers, which `model.bfloat16()` would round
    key, last = (layer_type, x.device), int(position_ids.max())
    if key not in tables or len(tables[key]) <= last:
        length = max(_SHORTEST_TABLE, 1 << last.bit_length())
        with torch.inference_mode(False):  # a later backward pass may have to save it
            tables[key] = rotary_table(
                **rotary_settings(module.config, layer_type), length=length, device=x.device
            )
    return functools.partial(rotary, positions=position_ids.clamp(min=0), table=tables[key])


def self_attention(
    module: Any,
    hidden_states: Tensor,
    position_embeddings: Callable[..., Any],
    attention_mask: Any = None,
    past_key_values: Any = None,
    position_ids: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (
        layer(hidden_states).unflatten(-1, (-1, module.head_dim))
        for layer in (module.q_proj, module.k_proj, module.v_proj)
    )
    if hasattr(module, "q_norm"):
        query, key = module.q_norm(query), module.k_norm(key)
    query, key = position_embeddings(query, key)
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    if past_key_values is not None:
        key, value = past_key_values.update(key, value, module.layer_idx)
    attended, _weights = attend(
        module,
        query,
        key,
        value,
        attention_mask,
        dropout=module.attention_dropout if module.training else 0.0,
        scaling=module.scaling,
        s_aux=_served(getattr(module, "sinks", None)),
        position_ids=position_ids,
    )
    return module.o_proj(attended.flatten(2)), None


def router(module: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The logits, the FP32 weights and the experts."""
    x = _served(x).reshape(-1, module.hidden_dim)
    logits = linear(x, _served(module.weight), _served(getattr(module, "bias", None)))
    return logits, *route(logits, module.top_k, renormalize=getattr(module, "norm_topk_prob", True))


def experts(module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    gate_up, down = _served(module.gate_up_proj), _served(module.down_proj)
    if module.is_transposed:  # the fast kernels need K to be contiguous
        gate_up, down = gate_up.mT.contiguous(), down.mT.contiguous()
    biases = [_served(getattr(module, f"{name}_proj_bias", None)) for name in ("gate_up", "down")]
    ranks = getattr(module, "kmint_ranks", Ranks())
    options: dict[str, Any] = {"activation": activation_of(module.config)}
    if options["activation"] == "gpt_oss":
        options["limit"] = module.limit
    if ranks.tp > 1:
        return moe_on_ranks(_served(x), gate_up, down, weights, *biases, chosen, options, ranks)
    return moe(
        _served(x), gate_up, down, weights, chosen, gate_up_bias=biases[0], down_bias=biases[1], **options
    )
