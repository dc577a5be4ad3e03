"""SGLang's gated MLPs. In the MLP classes hooked here, the gate (activation times up) is the epilogue of
the gate_up product. In any other, it is a kernel of its own.

Both forms give the same bits, so a call may be handed from the first to the second for any reason.
"""

from typing import Any

from torch import Tensor

from ..._gate import act_and_mul
from ..._linear import linear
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

    layer: Any = getattr(mlp, "gate_up_proj", None)
    activation = getattr(layer, "kmint_activation", None)
    if not activation or get_forward().sp_active:  # sequence parallelism gathers x inside the layer
        return NotImplemented
    if packed := vars(layer).get("kmint_packed"):
        gated = linear(x, packed[0], act_and_mul=activation)
    elif (projection := projection_of(layer)) is None:
        return NotImplemented
    elif isinstance(x, Tensor):
        gated = apply(projection, x, activation=activation)
    else:
        codes, scale, *dtype = x  # SGLang has quantised the input already
        gated = projection.apply(
            codes, x_scale=scale, out_dtype=next(iter(dtype), None), activation=activation
        )
    return mlp.down_proj(gated, **down_options)[0]


@SGLANG.hook(
    "act_and_mul", "srt.models.llama:LlamaMLP.forward", if_imported=True, tested_source="626764e78b19"
)
def _llama(self: Any, x: Any, forward_batch: Any = None) -> Any:
    return _fused(self, x)


@SGLANG.hook(
    "act_and_mul", "srt.models.qwen2:Qwen2MLP.forward", if_imported=True, tested_source="9ea8cf7b655e"
)
def _qwen(self: Any, x: Any, forward_batch: Any = None) -> Any:
    return _fused(self, x, forward_batch=forward_batch)


@SGLANG.hook(
    "act_and_mul", "srt.models.qwen2_moe:Qwen2MoeMLP.forward", if_imported=True, tested_source="12aa2ec1c595"
)
def _qwen_moe(self: Any, x: Any) -> Any:
    return _fused(self, x)


@SGLANG.hook(
    "act_and_mul",
    "srt.models.gemma3_causal:Gemma3MLP.forward",
    if_imported=True,
    tested_source="ff81d84a26c5",
)
def _gemma(self: Any, x: Tensor, output_tensor: Tensor | None = None) -> Any:
    return _fused(self, x) if output_tensor is None else _fused(self, x, output_tensor=output_tensor)


@SGLANG.hook(
    "act_and_mul",
    "srt.models.deepseek_v2:DeepseekV2MLP.forward",
    if_imported=True,
    tested_source="c47bfaa5def7",
)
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


def _can_fuse_gate(survey: Survey, layer: Any) -> bool:
    if packed := vars(layer).get("kmint_packed"):
        return bool(packed[0].shape[0] % 16 == 0)
    projection = projection_of(layer)
    return projection is not None and not survey.choice.why_left(projection.op) and projection.can_fuse_gate()


def _fuse(survey: Survey, mlp: Any, activation: str) -> bool:
    """Marks an MLP's gate_up layer for the fused form, and returns whether that was possible."""
    if not any(hook.serves(mlp) for hook in (_llama, _qwen, _qwen_moe, _gemma, _deepseek)):
        return False
    layer = getattr(mlp, "gate_up_proj", None)
    # LoRA wraps the layer in another class.
    if layer is None or not is_a(layer, "MergedColumnParallelLinear"):
        return False
    if not _can_fuse_gate(survey, layer) or layer.bias is not None or layer.gather_output:
        return False
    layer.kmint_activation = activation
    return survey.take("act_and_mul")  # the layer's own adopter lists its kernels


def adopt(survey: Survey, module: Any) -> None:
    """It must see an MLP before the other adopters see that MLP's layers."""
    gate = module._modules.get("act_fn")
    if not type(gate).__name__.endswith("AndMul"):
        return
    activation = _activation_of(gate)
    if reason := survey.choice.why_left("act_and_mul"):
        survey.leave("act_and_mul", reason)
    elif activation is None or getattr(module, "swiglu_limit", None) is not None:
        survey.leave("act_and_mul", "another activation")
    elif not _fuse(survey, module, activation):
        entry = {"op": "act_and_mul", "open_shape": True, "dtype": survey.dtype, "activation": activation}
        survey.take("act_and_mul", entry)
