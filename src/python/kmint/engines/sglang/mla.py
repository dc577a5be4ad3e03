"""The two batched products of multi-head latent attention (MLA), by its key and value weights."""

from typing import Any

import torch
from torch import Tensor

from ..._fp8 import bmm_fp8
from ..._matmul import bmm
from ..._quantize import quantize_fp8
from ..hooks import Hook
from ..layers import FP8, HALF
from ..startup import Survey
from .engine import SGLANG

# The shapes of the model's weights. Any other batched product may have sizes that follow the data.
_weights: set[tuple[int, ...]] = set()


def _by_weight(*args: Any, **kwargs: Any) -> Any:
    if len(args) != 2 or any(name != "out" for name in kwargs):
        return NotImplemented
    a, b = args
    if a.dtype not in HALF or b.dtype != a.dtype or tuple(b.shape) not in _weights:
        return NotImplemented
    return bmm(a, b, kwargs.get("out"))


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
    return bmm_fp8(A, B, A_scale, B_scale, dtype, out)


def adopt(survey: Survey, module: Any) -> None:
    for weight in getattr(module, "w_kc", None), getattr(module, "w_vc", None):
        if not isinstance(weight, Tensor) or weight.dim() != 3 or weight.dtype not in (*HALF, FP8):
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
