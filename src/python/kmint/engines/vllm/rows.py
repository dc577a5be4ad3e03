"""vLLM's RMSNorms and gates (activation times up)."""

from typing import Any

from torch import Tensor

from ..._gate import act_and_mul
from ..._norm import rms_norm
from ..layers import HALF
from ..startup import Survey, is_a
from .engine import LAYERS, VLLM, use_cuda_method


def _fits(x: Tensor, residual: Tensor | None) -> bool:
    return x.dtype in HALF and (residual is None or residual.dtype == x.dtype)


@VLLM.hook("rms_norm", f"{LAYERS}.layernorm:RMSNorm.forward_cuda")
def _norm(self: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    if self.variance_size_override is not None or not _fits(x, residual):
        return NotImplemented
    is_weighted = self.pass_weight if residual is None else self.pass_weight_add
    return rms_norm(x, self.weight.data if is_weighted else None, self.variance_epsilon, residual=residual)


@VLLM.hook("rms_norm", f"{LAYERS}.layernorm:GemmaRMSNorm.forward_cuda")
def _gemma(self: Any, x: Tensor, residual: Tensor | None = None) -> Any:
    if not _fits(x, residual):
        return NotImplemented
    return rms_norm(x, self.weight.data, self.variance_epsilon, residual=residual, weight_offset=1.0)


@VLLM.hook("act_and_mul", f"{LAYERS}.activation:SiluAndMul.forward_cuda")
def _silu(self: Any, x: Tensor) -> Any:
    return act_and_mul(x, "silu") if x.dtype in HALF else NotImplemented


@VLLM.hook("act_and_mul", f"{LAYERS}.activation:GeluAndMul.forward_cuda")
def _gelu(self: Any, x: Tensor) -> Any:
    return act_and_mul(x, "gelu_tanh") if x.dtype in HALF and self.approximate == "tanh" else NotImplemented


def _adopt_norm(survey: Survey, norm: Any) -> None:
    if not _gemma.serves(norm) and not (_norm.serves(norm) and norm.variance_size_override is None):
        survey.leave("rms_norm", survey.choice.why_left("rms_norm") or "another formula")
        return
    entry = {"op": "rms_norm", "columns": len(norm.weight), "dtype": survey.dtype}
    if survey.take("rms_norm", entry | {"weight_dtype": norm.weight.dtype}):
        use_cuda_method(norm)


def _adopt_gate(survey: Survey, gate: Any, columns: int | None) -> None:
    gate.kmint_is_surveyed = True
    if not _silu.serves(gate) and not (_gelu.serves(gate) and gate.approximate == "tanh"):
        survey.leave("act_and_mul", survey.choice.why_left("act_and_mul") or "another activation")
        return
    shape = {"columns": columns} if columns else {"open_shape": True}
    activation = "silu" if _silu.serves(gate) else "gelu_tanh"
    if survey.take(
        "act_and_mul", {"op": "act_and_mul", **shape, "dtype": survey.dtype, "activation": activation}
    ):
        use_cuda_method(gate)


def _is_gate(module: Any) -> bool:
    return is_a(module, "CustomOp") and type(module).__name__.endswith("AndMul")


def adopt(survey: Survey, module: Any) -> None:
    """A gate does not know its width, so it is surveyed with its MLP where possible."""
    gate, down = (module._modules.get(name) for name in ("act_fn", "down_proj"))
    gate = gate.act if is_a(gate, "ActAndMulQuant") else gate  # the wrapper in a model of `transformers`
    if _is_gate(gate):
        _adopt_gate(survey, gate, getattr(down, "input_size_per_partition", None))
    elif _is_gate(module) and not hasattr(module, "kmint_is_surveyed"):
        _adopt_gate(survey, module, None)
    elif is_a(module, "CustomOp") and type(module).__name__.endswith("RMSNorm"):
        _adopt_norm(survey, module)
