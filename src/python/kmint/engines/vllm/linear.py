"""vLLM's dense products: linear layers in 16 bits and in FP8, the head, and routers."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..._linear import linear
from ..layers import BLOCK, FP8, HALF, Projection, is_four_bit, is_half_matrix
from ..startup import Survey, is_a
from .engine import LAYERS, VLLM

_KERNELS = "model_executor.kernels.linear"


def _unquantized(self: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
    if x.dtype not in HALF or layer.weight.dtype != x.dtype or layer.weight.dim() != 2:
        return NotImplemented
    return linear(x, layer.weight, bias)


_layer = VLLM.hook("linear", f"{LAYERS}.linear:UnquantizedLinearMethod.apply")(_unquantized)
_head = VLLM.hook("linear", f"{LAYERS}.vocab_parallel_embedding:UnquantizedEmbeddingMethod.apply")(
    _unquantized
)


def _is_plain_router(layer: Any) -> bool:
    return layer.is_unquantized and layer.bias is None and layer.weight.dtype in HALF


@VLLM.hook(
    "linear", f"{LAYERS}.fused_moe.router.gate_linear:GateLinear.forward", tested_source="b42d11a67983"
)
def _router(self: Any, x: Tensor) -> Any:
    if not _is_plain_router(self) or x.dtype != self.weight.dtype:
        return NotImplemented
    return self._return(linear(x, self.weight, out_dtype=self.out_dtype))


@VLLM.hook("linear_fp8", f"{_KERNELS}:init_fp8_linear_kernel")
def _fp8_kernel(
    activation_quant_key: Any,
    weight_quant_key: Any,
    input_dtype: torch.dtype,
    out_dtype: torch.dtype,
    weight_shape: tuple[int, int],
    force_kernel: Any = None,
    module_name: str | None = None,
    activation_scale_ue8m0: bool = False,
) -> Any:
    from vllm.model_executor.kernels.linear.base import LinearKernelOracle
    from vllm.model_executor.kernels.linear.fp8.base import Fp8LinearLayerConfig

    from .fp8_kernels import KmintFp8BlockLinearKernel, KmintFp8LinearKernel

    keys = activation_quant_key, weight_quant_key
    if input_dtype not in HALF or any(key.dtype != FP8 for key in keys):
        return NotImplemented
    if LinearKernelOracle.maybe_skip_for_requantization_source():
        return NotImplemented
    config = Fp8LinearLayerConfig(
        weight_quant_key, activation_quant_key, weight_shape, input_dtype, out_dtype, activation_scale_ue8m0
    )
    inputs, weights = (key.scale.group_shape for key in keys)
    if (tuple(inputs), tuple(weights)) == ((1, BLOCK), (BLOCK, BLOCK)):
        arguments = *keys, input_dtype, out_dtype, weight_shape, force_kernel, module_name
        vllms_kernel = functools.partial(_fp8_kernel.original, *arguments, activation_scale_ue8m0)
        return KmintFp8BlockLinearKernel(config, vllms_kernel)
    if inputs.is_per_group() or max(weights) > 1:
        return NotImplemented
    return KmintFp8LinearKernel(config, ["weight", "weight_scale", "input_scale", "input_scale_ub"])


@VLLM.hook("linear_fp8", f"{_KERNELS}:fp8_scaled_mm_is_batch_invariant")
def _is_invariant(kernel: Any) -> Any:
    """Otherwise vLLM's invariant mode would widen the weight to BF16 at each call."""
    return True if type(kernel).__name__.startswith("Kmint") else NotImplemented


def _adopt_layer(survey: Survey, layer: Any) -> None:
    if is_four_bit(layer):
        return
    method = getattr(layer, "scheme", None) or layer.quant_method
    kernels = [value for value in vars(method).values() if is_a(value, "KmintKernel")]
    if kernels:
        survey.take("linear_fp8", kernels[0].projection(layer).entry(survey.dtype))
    elif type(method).__name__.startswith("Unquantized") and is_half_matrix(getattr(layer, "weight", None)):
        entry = Projection(layer.weight).entry(survey.dtype, vars(layer).get("kmint_activation"))
        if is_a(layer, "GateLinear") and _is_plain_router(layer):
            survey.take("linear", entry | {"out_dtype": layer.out_dtype}, through=_router)
        else:
            survey.take("linear", entry)
    elif "Fp8" in type(method).__name__ and (reason := survey.choice.why_left("linear_fp8")):
        survey.leave("linear_fp8", reason)
    else:
        survey.leave("linear", type(method).__name__)


def adopt(survey: Survey, module: Any) -> None:
    if is_a(module, "LinearBase"):
        _adopt_layer(survey, module)
    head = module._modules.get("lm_head")
    if is_a(head, "VocabParallelEmbedding"):
        _adopt_layer(survey, head)
