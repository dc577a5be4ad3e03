"""SGLang's gated MLPs. In those below, the gate is gate_up's epilogue, and elsewhere a kernel of its own.

Both forms give the same bits, so a call may be handed from the first to the second for any reason.
"""

from typing import Any

from torch import Tensor

from ..._gate import act_and_mul
from ..layers import HALF
from ..startup import Survey, is_a
from .engine import SGLANG
from .linear import apply, projection_of


def _activation_of(layer: Any) -> str | None:
    if _silu.serves(layer):
        return "silu"
    return "gelu_tanh" if _gelu.serves(layer) and layer.approximate == "tanh" else None


@SGLANG.hook("act_and_mul", "srt.layers.activation:SiluAndMul.forward_cuda")
def _silu(self: Any, x: Tensor) -> Any:
    return act_and_mul(x, "silu") if x.dtype in HALF else NotImplemented


@SGLANG.hook("act_and_mul", "srt.layers.activation:GeluAndMul.forward_cuda")
def _gelu(self: Any, x: Tensor) -> Any:
    return act_and_mul(x, "gelu_tanh") if x.dtype in HALF and self.approximate == "tanh" else NotImplemented


def _fused(mlp: Any, x: Any, **down_options: Any) -> Any:
    from sglang.srt.runtime_context import get_forward

    activation = getattr(mlp, "kmint_activation", None)
    projection = activation and projection_of(mlp.gate_up_proj)
    if not projection or get_forward().sp_active:  # sequence parallelism gathers x inside the layer
        return NotImplemented
    if isinstance(x, Tensor):
        gated = apply(projection, x, activation=activation)
    else:
        codes, scale, *dtype = x  # from a norm that quantises
        gated = projection.apply(
            codes, x_scale=scale, out_dtype=next(iter(dtype), None), activation=activation
        )
    return mlp.down_proj(gated, **down_options)[0]


@SGLANG.hook("act_and_mul", "srt.models.llama:LlamaMLP.forward", if_imported=True)
def _llama(self: Any, x: Any, forward_batch: Any = None) -> Any:
    return _fused(self, x)


@SGLANG.hook("act_and_mul", "srt.models.qwen2:Qwen2MLP.forward", if_imported=True)
def _qwen(self: Any, x: Any, forward_batch: Any = None) -> Any:
    return _fused(self, x, forward_batch=forward_batch)


@SGLANG.hook("act_and_mul", "srt.models.qwen2_moe:Qwen2MoeMLP.forward", if_imported=True)
def _qwen_moe(self: Any, x: Any) -> Any:
    return _fused(self, x)


@SGLANG.hook("act_and_mul", "srt.models.gemma3_causal:Gemma3MLP.forward", if_imported=True)
def _gemma(self: Any, x: Tensor, output_tensor: Tensor | None = None) -> Any:
    return _fused(self, x) if output_tensor is None else _fused(self, x, output_tensor=output_tensor)


@SGLANG.hook("act_and_mul", "srt.models.deepseek_v2:DeepseekV2MLP.forward", if_imported=True)
def _deepseek(
    self: Any,
    x: Any,
    forward_batch: Any = None,
    gemm_output_zero_allocator: Any = None,
    gateup_pre_quant: tuple[Tensor, Tensor] | None = None,
) -> Any:
    if isinstance(x, Tensor) and x.shape[0] == 0:
        return NotImplemented
    return _fused(self, x if gateup_pre_quant is None else gateup_pre_quant)


def _fuse(survey: Survey, mlp: Any, activation: str) -> Any:
    """Marks an MLP for the fused form if it allows that, and returns its gate_up layer."""
    layer = mlp.gate_up_proj
    if not any(hook.serves(mlp) for hook in (_llama, _qwen, _qwen_moe, _gemma, _deepseek)):
        return None
    # LoRA wraps the layer in another class.
    if not is_a(layer, "MergedColumnParallelLinear") or layer.bias is not None or layer.gather_output:
        return None
    projection = projection_of(layer)
    if projection is None or projection.op not in survey.ops or not projection.can_fuse_gate():
        return None
    mlp.kmint_activation = activation
    survey.take("act_and_mul", projection.entry(survey.dtype, activation))
    return layer


def adopt(survey: Survey, module: Any) -> Any:
    """Returns the linear layer that now has the module's gate in its epilogue, if there is one."""
    gate = module._modules.get("act_fn")
    if not type(gate).__name__.endswith("AndMul"):
        return None
    activation = _activation_of(gate)
    if "act_and_mul" not in survey.ops:
        survey.leave("act_and_mul", "not chosen")
    elif activation is None or getattr(module, "swiglu_limit", None) is not None:
        survey.leave("act_and_mul", "another activation")
    elif hasattr(module, "gate_up_proj") and (layer := _fuse(survey, module, activation)):
        return layer
    else:
        entry = {"op": "act_and_mul", "open_shape": True, "dtype": survey.dtype, "activation": activation}
        survey.take("act_and_mul", entry)
    return None
