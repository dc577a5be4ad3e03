"""SGLang's RMSNorms: the plain one, Gemma's, and those of queries and keys."""

from typing import Any

import torch
from torch import Tensor

from ..._norm import rms_norm
from ..layers import FP8, HALF
from ..startup import Survey, is_a
from .engine import SGLANG


def _is_plain(norm: Any) -> bool:
    """Whether an `RMSNorm` norms whole rows, rounds once, and keeps the dtype."""
    special = norm.cast_x_before_out_mul or norm.fp32_residual or norm.override_orig_dtype
    return norm.has_weight and not special and norm.variance_size_override is None


def _fits(x: Tensor, residual: Tensor | None) -> bool:
    return x.dtype in HALF and (residual is None or residual.dtype == x.dtype)


def _with_addend(residual: Tensor | None, addend: Tensor | None) -> Tensor | None:
    return residual if residual is None or addend is None else residual + addend


def _static_scale(norm: Any, linear: Any = None) -> Tensor | None:
    """The scale by which the next layer would quantise the norm's result, if the model names that layer."""
    from sglang.srt.layers.layernorm import _fp8_static_input_scale

    scale: Tensor | None = _fp8_static_input_scale(norm._quant_linear if linear is None else linear)
    return scale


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
    weight, eps = self.weight.data, self.variance_epsilon
    residual = _with_addend(residual, post_residual_addition)
    scale = _static_scale(self, quant_linear)
    if scale is None:
        return rms_norm(x, weight, eps, residual=residual)
    result = rms_norm(x, weight, eps, residual=residual, out_dtype=FP8, scale=scale)
    return (*result, x.dtype) if residual is None else ((*result[0], x.dtype), result[1])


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


@SGLANG.hook("rms_norm", "srt.layers.qk_norm:apply_qk_norm")
def _queries_and_keys(
    q: Tensor,
    k: Tensor,
    q_norm: Any,
    k_norm: Any,
    head_dim: int,
    alt_stream: torch.cuda.Stream | None = None,
    allow_inplace: bool = True,
) -> Any:
    """Norms each head where it lies in the fused projection. SGLang's invariant form copies them first."""
    if q.dtype not in HALF or not all(_norm.serves(norm) and _is_plain(norm) for norm in (q_norm, k_norm)):
        return NotImplemented
    results = []
    for x, norm in (q, q_norm), (k, k_norm):
        heads = x.unflatten(-1, (-1, head_dim))
        out = heads if allow_inplace else None
        results.append(rms_norm(heads, norm.weight.data, norm.variance_epsilon, out=out).flatten(-2))
    return tuple(results)


def adopt(survey: Survey, module: Any) -> None:
    if not is_a(module, "BaseFusedOp") or not type(module).__name__.endswith("RMSNorm"):
        return
    if "rms_norm" not in survey.ops:
        survey.leave("rms_norm", "not chosen")
    elif (_norm.serves(module) and _is_plain(module)) or _gemma.serves(module) or _gemma3.serves(module):
        weight = module.weight
        entry = {
            "op": "rms_norm",
            "columns": len(weight),
            "dtype": survey.dtype,
            "weight_dtype": weight.dtype,
        }
        quantizes = _norm.serves(module) and _static_scale(module) is not None
        survey.take("rms_norm", {**entry, "out_dtype": FP8, "scales": "static"} if quantizes else entry)
    else:
        survey.leave("rms_norm", "another formula")
