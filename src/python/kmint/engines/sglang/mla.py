"""The two batched products of multi-head latent attention (MLA), by its key and value weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._fp8 import bmm_fp8
from ..._matmul import bmm
from ..._quantize import quantize_fp8
from ..hooks import Hook
from ..layers import FP8, HALF
from ..startup import Survey
from ..views import JoinsInPlace
from . import norms
from .engine import SGLANG

# The shapes of the model's weights. Any other batched product may have sizes that follow the data.
_weights: set[tuple[int, ...]] = set()


@dataclass
class _Preparation:
    """A call of `_prepare` that is under way."""

    layer: Any
    query: Tensor | None = None  # [tokens, heads, latent and then rotary columns]


_preparations: list[_Preparation] = []


def _out_for(a: Tensor, weight: Tensor, dtype: torch.dtype, out: Tensor | None) -> Tensor | None:
    """`out`, or for the product by the key weight under `_prepare`, its place in the joined query."""
    if out is not None or not _preparations or weight is not _preparations[-1].layer.w_kc:
        return out
    preparation, (heads, _, latent) = _preparations[-1], weight.shape
    width = latent + preparation.layer.qk_rope_head_dim
    preparation.query = a.new_empty(a.shape[1], heads, width, dtype=dtype)
    return preparation.query[..., :latent].transpose(0, 1)


def _by_weight(*args: Any, **kwargs: Any) -> Any:
    if len(args) != 2 or any(name != "out" for name in kwargs):
        return NotImplemented
    a, b = args
    if a.dtype not in HALF or b.dtype != a.dtype or tuple(b.shape) not in _weights:
        return NotImplemented
    return bmm(a, b, _out_for(a, b, a.dtype, kwargs.get("out")))


# The models call torch.bmm in the middle of long methods. SGLang's deterministic mode replaces it too.
TORCH_BMM = Hook("bmm", "torch", "bmm", _by_weight)


@SGLANG.hook("bmm", "kernels.ops.quantization.fp8_kernel:per_tensor_quant_mla_fp8")
def _quantize(x: Tensor, x_s_out: Tensor, eps: float = 1e-12) -> Any:
    """A scale per row, because one for the tensor would depend on every token. Only `bmm_fp8` reads it."""
    return quantize_fp8(x)


@SGLANG.hook("bmm", "kernels.ops.gemm:bmm_fp8")
def _bmm_fp8(
    A: Tensor,  # noqa: N803
    B: Tensor,  # noqa: N803
    A_scale: Tensor,  # noqa: N803
    B_scale: Tensor,  # noqa: N803
    dtype: torch.dtype,
    out: Tensor | None = None,
) -> Tensor:
    return bmm_fp8(A, B, A_scale, B_scale, dtype, _out_for(A, B, dtype, out))


def _can_join(layer: Any) -> bool:
    """Only Triton's attention takes joined queries and keys. Subclasses, LoRA, context parallelism and
    sparse attention may read the parts in between."""
    return (
        layer.current_attention_backend == "triton"
        and type(layer).__name__ == "DeepseekV2AttentionMLA"
        and layer.dcp_size == 1
        and not layer.use_dsa
        and not hasattr(getattr(layer, "kv_b_proj", None), "set_lora")
        and not torch.compiler.is_compiling()
    )


@SGLANG.hook(
    "bmm",
    "srt.models.deepseek_common.attention_forward_methods.forward_mla:"
    "DeepseekMLAForwardMixin.forward_absorb_prepare",
    if_imported=True,
)
def _prepare(
    self: Any,
    positions: Tensor,
    hidden_states: Any,
    forward_batch: Any,
    zero_allocator: Any,
    llama_4_scaling: Tensor | None = None,
    prev_topk_indices: Tensor | None = None,
) -> Any:
    """Makes the latent parts of queries and keys beside their rotary parts, which SGLang would then copy
    together. Only the queries' rotary part, a ninth of them, is still copied."""
    if not _can_join(self):
        return NotImplemented
    preparation = _Preparation(self)
    _preparations.append(preparation)
    try:
        with norms.in_place(self.kv_a_layernorm):  # its input is the first part of the key
            q_rotary, k_rotary, q_latent, k_latent, *rest = _prepare.original(
                self,
                positions,
                hidden_states,
                forward_batch,
                zero_allocator,
                llama_4_scaling,
                prev_topk_indices,
            )
    finally:
        _preparations.pop()
    if preparation.query is not None:
        q_rotary = preparation.query[..., q_latent.shape[-1] :].copy_(q_rotary)
    return q_rotary, k_rotary, q_latent.as_subclass(JoinsInPlace), k_latent.as_subclass(JoinsInPlace), *rest


def adopt(survey: Survey, module: Any) -> None:
    for weight in getattr(module, "w_kc", None), getattr(module, "w_vc", None):
        if not isinstance(weight, Tensor) or weight.dtype not in (*HALF, FP8):
            continue
        heads, k, n = weight.shape
        layout = "column" if weight.stride(1) == 1 else "row"
        entry = {"op": "gemm", "batch": heads, "n": n, "k": k, "dtype": weight.dtype, "b_layout": layout}
        if getattr(module, "use_deep_gemm_bmm", False):
            survey.leave("bmm", "DeepGEMM's grouped form")
        elif weight.dtype == FP8:
            survey.take("bmm", entry, {"op": "quantize_fp8", "columns": k, "dtype": survey.dtype})
        elif survey.take("bmm", entry):
            _weights.add((heads, k, n))
            SGLANG.install_one(TORCH_BMM)
