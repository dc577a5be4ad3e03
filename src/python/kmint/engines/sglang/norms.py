"""SGLang's RMSNorms: the plain one, Gemma's, and those of queries and keys."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..._bridge import call
from ..._norm import rms_norm
from ..layers import BLOCK, FP8, HALF, Projection
from ..startup import Survey, is_a
from ..views import joined_view
from .engine import SGLANG
from .linear import Quantized, projection_of

# Each norm of a layer, and the linear layers that may read its result.
_READERS = {
    "input_layernorm": ("self_attn.qkv_proj", "self_attn.fused_qkv_a_proj_with_mqa", "self_attn.q_proj"),
    "post_attention_layernorm": ("mlp.gate_up_proj",),
    "self_attn.q_a_layernorm": ("self_attn.q_b_proj",),
}
# In these, nothing overwrites such a result before it is read. In another model, a kernel might do so unseen.
_KNOWN_LAYERS = {
    f"{family}DecoderLayer"
    for family in (
        "DeepseekV2",
        "Glm4Moe",
        "Llama",
        "MiniMaxM2",
        "Ministral3",
        "Mixtral",
        "Qwen2",
        "Qwen2Moe",
        "Qwen3",
        "Qwen3Moe",
    )
}


def _is_plain(norm: Any) -> bool:
    """Whether an `RMSNorm` norms whole rows, rounds once, and keeps the dtype."""
    special = norm.cast_x_before_out_mul or norm.fp32_residual or norm.override_orig_dtype
    return norm.has_weight and not special and norm.variance_size_override is None


def _fits(x: Tensor, residual: Tensor | None) -> bool:
    return x.dtype in HALF and (residual is None or residual.dtype == x.dtype)


def _with_addend(residual: Tensor | None, addend: Tensor | None) -> Tensor | None:
    return residual if residual is None or addend is None else residual + addend


def _next_projection(norm: Any) -> Projection | None:
    """The FP8 layer for which a norm also quantises its result, if there is one."""
    reader = vars(norm).get("kmint_reader")
    return None if reader is None else projection_of(reader)


def _with_codes(norm: Any, projection: Projection, x: Tensor, residual: Tensor | None) -> Any:
    """The plain result, with its FP8 form attached for the next layer.

    Any other reader, such as LoRA, sees an ordinary tensor. If SGLang gathers or slices the result first, the
    layer finds no FP8 form, and makes the same one itself.
    """
    normed, total = x.new_empty(x.shape), None if residual is None else x.new_empty(x.shape)
    codes, scales = x.new_empty(x.shape, dtype=FP8), projection.input_scale
    if scales is None:
        # Column-major, because the GEMM loads one K block's scales for adjacent rows.
        groups = x.shape[1] // BLOCK if projection.scaling == "block" else 1
        scales = x.new_empty(groups, len(x), dtype=torch.float32).T
        scaling = {"scales": scales, "ue8m0": projection.ue8m0}
    else:
        scaling = {"static_scale": scales.data}
    inputs = {"input": x, "residual": residual, "weight": norm.weight.data, "epsilon": norm.variance_epsilon}
    call("rms_norm", **inputs, out=normed, residual_out=total, codes=codes, **scaling)
    vars(normed)["kmint_quantized"] = Quantized(projection.input_format, codes, scales)
    return normed if total is None else (normed, total)


@SGLANG.hook("rms_norm", "srt.layers.layernorm:RMSNorm.forward_cuda")
def _norm(
    self: Any,
    x: Tensor,
    residual: Tensor | None = None,
    post_residual_addition: Tensor | None = None,
    quant_linear: Any = None,
) -> Any:
    if not _is_plain(self) or not _fits(x, residual) or x.numel() == 0:
        return NotImplemented
    residual = _with_addend(residual, post_residual_addition)
    if x.dim() == 2 and not torch.compiler.is_compiling() and (projection := _next_projection(self)):
        return _with_codes(self, projection, x, residual)
    return rms_norm(x, self.weight.data, self.variance_epsilon, residual=residual)


@SGLANG.hook("rms_norm", "srt.layers.layernorm:GemmaRMSNorm.forward_cuda")
def _gemma(
    self: Any, x: Tensor, residual: Tensor | None = None, post_residual_addition: Tensor | None = None
) -> Any:
    if not _fits(x, residual):
        return NotImplemented
    residual = _with_addend(residual, post_residual_addition)
    return rms_norm(x, self.weight.data, self.variance_epsilon, residual=residual, weight_offset=1.0)


@SGLANG.hook("rms_norm", "srt.layers.layernorm:Gemma3RMSNorm.forward_cuda")
def _gemma3(self: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    if not _fits(x, residual):
        return NotImplemented
    return rms_norm(x, self.weight.data, self.eps, residual=residual, weight_offset=1.0)


@SGLANG.hook("rms_norm", "srt.layers.qk_norm:apply_qk_norm", tested_source="7400ffb1af31")
def _queries_and_keys(
    q: Tensor,
    k: Tensor,
    q_norm: Any,
    k_norm: Any,
    head_dim: int,
    alt_stream: torch.cuda.Stream | None = None,
    allow_inplace: bool = True,
) -> Any:
    """Norms each head where it lies in the fused projection. SGLang's invariant form copies them first.

    InternVL norms all of a token's heads as one: its `head_dim` spans the last two dimensions of q and k.
    """
    if q.dtype not in HALF or q.numel() == 0:
        return NotImplemented
    if not all(_norm.serves(norm) and _is_plain(norm) for norm in (q_norm, k_norm)):
        return NotImplemented
    weight, key_weight, eps = q_norm.weight.data, k_norm.weight.data, q_norm.variance_epsilon
    alike = k_norm.variance_epsilon == eps and key_weight.dtype == weight.dtype and q.shape[-1] >= head_dim
    both = joined_view(q, k) if allow_inplace and alike and not torch.compiler.is_compiling() else None
    if both is not None:
        heads = both.unflatten(-1, (-1, head_dim))
        rms_norm(heads, weight, eps, key_weight=key_weight, key_heads=k.shape[-1] // head_dim, out=heads)
        return q, k
    results = []
    for x, norm in (q, q_norm), (k, k_norm):
        heads = x.reshape(len(x), -1, head_dim)
        out = heads if allow_inplace else None
        results.append(rms_norm(heads, norm.weight.data, norm.variance_epsilon, out=out).reshape(x.shape))
    return tuple(results)


def _pair_with_readers(layer: Any) -> None:
    """Marks each norm of a decoder layer whose result an FP8 layer quantises."""

    def find(path: str) -> Any:
        return functools.reduce(lambda owner, name: getattr(owner, name, None), path.split("."), layer)

    for path, readers in _READERS.items():
        norm = find(path)
        reader = next((found for found in map(find, readers) if is_a(found, "LinearBase")), None)
        projection = None if reader is None else projection_of(reader)
        if not _norm.serves(norm) or projection is None or projection.scale is None:
            continue
        if projection.input_scale is not None or len(norm.weight) % BLOCK == 0:
            vars(norm)["kmint_reader"] = reader  # setattr would make it a child module


def _scales_of(norm: Any) -> str | None:
    """A manifest's name for the scales with which a norm quantises, if it does."""
    projection = _next_projection(norm)
    if projection is None:
        return None
    return projection.scaling if projection.input_scale is None else "static"


def adopt(survey: Survey, module: Any) -> None:
    """It must see a decoder layer before that layer's norms."""
    if type(module).__name__ in _KNOWN_LAYERS and {"rms_norm", "linear_fp8"} <= survey.choice.ops:
        _pair_with_readers(module)
    if not is_a(module, "BaseFusedOp") or not type(module).__name__.endswith("RMSNorm"):
        return
    if reason := survey.choice.why_left("rms_norm"):
        survey.leave("rms_norm", reason)
    elif (_norm.serves(module) and _is_plain(module)) or _gemma.serves(module) or _gemma3.serves(module):
        weight, scales = module.weight, _scales_of(module)
        entry = {
            "op": "rms_norm",
            "columns": len(weight),
            "dtype": survey.dtype,
            "weight_dtype": weight.dtype,
        }
        survey.take("rms_norm", entry | {"out_dtype": scales and FP8, "scales": scales})
    else:
        survey.leave("rms_norm", "another formula")
