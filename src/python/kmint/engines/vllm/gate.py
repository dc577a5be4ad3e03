"""vLLM's gated MLPs. Where possible the gate (activation times up) is the epilogue of the gate_up product.
Elsewhere it is a kernel of its own, with the same bits."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..._gate import act_and_mul
from ..._linear import linear
from ..layers import HALF, is_half_matrix
from ..startup import Survey, is_a
from .engine import LAYERS, VLLM, use_cuda_method

# In the pinned version, these pass gate_up's result straight to their gate, and to nothing else.
_PLAIN_MLPS = ("Gemma3MLP", "LlamaMLP", "MistralMLP", "Qwen3MLP", "Qwen3MoeMLP")


@VLLM.hook("act_and_mul", f"{LAYERS}.activation:SiluAndMul.forward_cuda")
def _silu(self: Any, x: Tensor) -> Any:
    return act_and_mul(x, "silu") if x.dtype in HALF else NotImplemented


@VLLM.hook("act_and_mul", f"{LAYERS}.activation:GeluAndMul.forward_cuda")
def _gelu(self: Any, x: Tensor) -> Any:
    return act_and_mul(x, "gelu_tanh") if x.dtype in HALF and self.approximate == "tanh" else NotImplemented


def _is_gate(module: Any) -> bool:
    return is_a(module, "CustomOp") and type(module).__name__.endswith("AndMul")


def _activation_of(gate: Any) -> str | None:
    if _silu.serves(gate):
        return "silu"
    return "gelu_tanh" if _gelu.serves(gate) and gate.approximate == "tanh" else None


def _gated_product(layer: Any, x: Tensor) -> Any:
    weight = layer.kmint_packed[0] if hasattr(layer, "kmint_packed") else layer.weight
    gated = linear(x, weight, act_and_mul=layer.kmint_activation)
    return (gated, None) if layer.return_bias else gated


def _can_fuse(survey: Survey, layer: Any) -> bool:
    # LoRA wraps the layer in another class.
    if type(layer).__name__ != "MergedColumnParallelLinear" or layer.bias is not None or layer.gather_output:
        return False
    if packed := vars(layer).get("kmint_packed"):
        return bool(packed[0].shape[0] % 16 == 0)
    is_plain = type(layer.quant_method).__name__ == "UnquantizedLinearMethod" and is_half_matrix(layer.weight)
    return is_plain and layer.weight.dtype == survey.dtype and "linear" in survey.choice.ops


def _fuse(survey: Survey, mlp: Any, activation: str) -> bool:
    """Moves an MLP's gate into its gate_up layer, and returns whether that was possible.

    In a model of `transformers`, vLLM wraps a gate in `ActAndMulQuant` once it has traced such a plain MLP.
    """
    layer, is_traced = mlp._modules.get("gate_up_proj"), is_a(mlp.act_fn, "ActAndMulQuant")
    is_known = type(mlp).__name__ in _PLAIN_MLPS and type(mlp).__module__.startswith("vllm.")
    if not (is_traced or (is_known and VLLM.version() == VLLM.pinned_version)) or not _can_fuse(
        survey, layer
    ):
        return False
    layer.kmint_activation = activation
    layer.forward = functools.partial(_gated_product, layer)
    if is_traced:
        mlp.act_fn.act = torch.nn.Identity()
    else:
        mlp.act_fn = torch.nn.Identity()
    return survey.take("act_and_mul")  # the layer's own adopter lists its kernels


def _adopt_gate(survey: Survey, gate: Any, mlp: Any) -> None:
    gate.kmint_is_surveyed = True
    activation = _activation_of(gate)
    if reason := survey.choice.why_left("act_and_mul") or (None if activation else "another activation"):
        survey.leave("act_and_mul", reason)
    elif not (mlp and activation and _fuse(survey, mlp, activation)):
        columns = getattr(getattr(mlp, "down_proj", None), "input_size_per_partition", None)
        shape = {"columns": columns} if columns else {"open_shape": True}
        survey.take(
            "act_and_mul", {"op": "act_and_mul", **shape, "dtype": survey.dtype, "activation": activation}
        )
        use_cuda_method(gate)


def adopt(survey: Survey, module: Any) -> None:
    """It must see an MLP before the other adopters see that MLP's layers."""
    gate = module._modules.get("act_fn")
    gate = gate.act if is_a(gate, "ActAndMulQuant") else gate
    if _is_gate(gate):
        _adopt_gate(survey, gate, module)
    elif _is_gate(module) and not hasattr(module, "kmint_is_surveyed"):
        _adopt_gate(survey, module, None)
