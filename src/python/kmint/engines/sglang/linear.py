"""SGLang's dense products: linear layers in 16 bits and in FP8, the head, and routers."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._linear import linear
from ..layers import BLOCK, FP8, HALF, Projection, is_four_bit, is_half_matrix
from ..startup import Survey, is_a
from .engine import SGLANG

_UNQUANTIZED = "srt.layers.quantization.unquant:UnquantizedLinearMethod"
_FP8_UTILS = "srt.layers.quantization.fp8_utils"
# The methods and schemes whose products end in the FP8 functions below.
_FP8_METHODS = (
    "Fp8LinearMethod",
    "W8A8Fp8LinearMethod",
    "ModelOptFp8LinearMethod",
    "CompressedTensorsW8A8Fp8",
    "QuarkW8A8Fp8",
)


def _fits(x: Any, weight: Tensor) -> bool:
    return isinstance(x, Tensor) and x.dtype == weight.dtype and is_half_matrix(weight)


@SGLANG.hook("linear", f"{_UNQUANTIZED}.apply")
def _apply(self: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Any:
    return linear(x, layer.weight.data, bias) if _fits(x, layer.weight) else NotImplemented


@SGLANG.hook("linear", f"{_UNQUANTIZED}.apply_into")
def _apply_into(self: Any, layer: Any, x: Tensor, output: Tensor, bias: Tensor | None = None) -> Any:
    return linear(x, layer.weight.data, bias, out=output) if _fits(x, layer.weight) else NotImplemented


def _is_plain_head(head: Any) -> bool:
    """A tied head may be PyTorch's own embedding, which has no method."""
    method = getattr(head, "quant_method", None)
    unquantized = method is None or type(method).__name__.startswith("Unquantized")
    return unquantized and not hasattr(head, "set_lora") and is_half_matrix(getattr(head, "weight", None))


def _head_dtype(processor: Any) -> torch.dtype | None:
    return torch.float32 if processor.use_fp32_lm_head or processor.use_fp32_lm_head_output else None


@SGLANG.hook(
    "linear", "srt.layers.logits_processor:LogitsProcessor._compute_lm_head", tested_source="ba36ae46a2b7"
)
def _head(
    self: Any,
    hidden_states: Tensor,
    lm_head: Any,
    embedding_bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
) -> Any:
    if not _is_plain_head(lm_head) or not _fits(hidden_states, lm_head.weight):
        return NotImplemented
    weight, dtype = lm_head.weight.data, _head_dtype(self) or hidden_states.dtype
    if out is not None and (out.dtype != dtype or out.shape != (len(hidden_states), len(weight))):
        out = None  # SGLang offers its buffer, and copies into it if the result is elsewhere
    return linear(hidden_states, weight, out_dtype=dtype, out=out)  # as there, a plain head has no bias


@SGLANG.hook(
    "linear", "srt.models.deepseek_v2:MoEGate.forward", if_imported=True, tested_source="7abdf5d31f64"
)
def _router(
    self: Any, hidden_states: Tensor, gemm_output_zero_allocator: Any = None, forward_batch: Any = None
) -> Any:
    if not _fits(hidden_states, self.weight):
        return NotImplemented
    return linear(hidden_states, self.weight.data, out_dtype=torch.float32)


class Quantized(NamedTuple):
    """The FP8 form of a tensor, which a norm has made too and attached as the tensor's `kmint_quantized`."""

    input_format: object  # that of the `Projection` for which it was made
    codes: Tensor
    scales: Tensor


def apply(projection: Projection, x: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    """`projection.apply`, without the quantiser's launch if `x` carries the codes that it would make."""
    ready = getattr(x, "kmint_quantized", None)
    if ready and ready.input_format == projection.input_format:
        del vars(x)["kmint_quantized"]  # x may be overwritten from here on
        x, options = ready.codes, options | {"x_scale": ready.scales, "out_dtype": x.dtype}
    return projection.apply(x, bias, **options)


# SGLang compares a layer's function with this one to learn whether DeepGEMM runs it. If so, a weight update
# on Blackwell repacks the layer's scales, and frees those that captured graphs read. So it must be unchanged.
@SGLANG.hook("linear_fp8", f"{_FP8_UTILS}:deepgemm_w8a8_block_fp8_linear_with_fallback", detached=True)
def _block_fp8(
    input: Tensor,
    weight: Tensor,
    block_size: list[int],
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    bias: Tensor | None = None,
    act_scale_ue8m0: bool = False,
    weight_bf16: Tensor | None = None,
    output: Tensor | None = None,
) -> Any:
    projection = Projection(weight.data, weight_scale.data, ue8m0=act_scale_ue8m0)
    if list(block_size) != [BLOCK, BLOCK] or weight.dtype != FP8 or projection.scaling is None:
        return NotImplemented
    return apply(projection, input, bias, x_scale=input_scale, out=output)


def _scaled(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    input_scale: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """A layer with a weight of `[K, N]`, and a scale per tensor or per channel."""
    projection = Projection(weight.data.t(), weight_scale.data, input_scale)
    if weight.dtype != FP8 or projection.scaling != "row":
        return NotImplemented
    return apply(projection, x, bias, out_dtype=out_dtype if x.dtype == FP8 else None)


@SGLANG.hook("linear_fp8", f"{_FP8_UTILS}:apply_fp8_linear")
def _fp8(
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    input_scale: Tensor | None = None,
    input_scale_ub: Tensor | None = None,
    bias: Tensor | None = None,
    cutlass_fp8_supported: bool = False,
    use_per_token_if_dynamic: bool = False,
    pad_output: bool | None = None,
    compressed_tensor_quant: bool = False,
    pre_quant_output_dtype: torch.dtype | None = None,
) -> Any:
    if input_scale_ub is not None:
        return NotImplemented
    return _scaled(input, weight, weight_scale, input_scale, bias, pre_quant_output_dtype)


@SGLANG.hook("linear_fp8", f"{_FP8_UTILS}:apply_fp8_linear_deterministic")
def _fp8_deterministic(
    input: Tensor, weight: Tensor, weight_scale: Tensor, input_scale: Tensor, bias: Tensor | None = None
) -> Any:
    return _scaled(input, weight, weight_scale, input_scale, bias)


@SGLANG.hook("linear_fp8", f"{_FP8_UTILS}:apply_fp8_linear_bmm_flashinfer")
def _fp8_flashinfer(
    input: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    input_scale: Tensor,
    bias: Tensor | None = None,
    *,
    pre_quant_output_dtype: torch.dtype | None = None,
    use_torch_scaled_mm: bool = False,
) -> Any:
    return _scaled(input, weight, weight_scale, input_scale, bias, pre_quant_output_dtype)


def _method_of(layer: Any) -> Any:
    return getattr(layer, "scheme", None) or layer.quant_method


def projection_of(layer: Any) -> Projection | None:
    """A linear layer's present weight and scales, if kmint serves it."""
    method, weight = _method_of(layer), getattr(layer, "weight", None)
    if not isinstance(weight, Tensor) or weight.dim() != 2:
        return None
    if _apply.serves(method) or type(method).__name__ == "UnquantizedLinearMethod":
        return Projection(layer.weight.data) if is_half_matrix(weight) else None
    if type(method).__name__ not in _FP8_METHODS or layer.weight.dtype != FP8:
        return None
    if getattr(method, "use_mxfp8", False) or getattr(method, "block_fp8_as_mxfp8", False):
        return None
    block = getattr(method, "weight_block_size", None)
    if block is None:
        static = getattr(layer, "input_scale", None)
        projection = Projection(layer.weight.data.t(), layer.weight_scale.data, static)
    else:
        scale = layer.weight_scale_inv if hasattr(layer, "weight_scale_inv") else layer.weight_scale
        options = getattr(method.w8a8_block_fp8_linear, "keywords", {})
        projection = Projection(layer.weight.data, scale.data, ue8m0=options.get("act_scale_ue8m0", False))
    return projection if projection.scaling and (block is None or list(block) == [BLOCK, BLOCK]) else None


def _adopt_pytorch_product(survey: Survey, weight: Tensor) -> None:
    """A layer that ends in `F.linear`. kmint serves that operator in the deterministic mode."""
    if survey.choice.is_deterministic:
        survey.take("linear", Projection(weight).entry(survey.dtype))
    else:
        survey.leave("linear", "calls PyTorch directly")


def _is_float_matrix(weight: Any) -> bool:
    return isinstance(weight, Tensor) and weight.dim() == 2 and weight.dtype in (*HALF, torch.float32)


def _adopt_layer(survey: Survey, layer: Any) -> None:
    method, projection, weight = _method_of(layer), projection_of(layer), getattr(layer, "weight", None)
    if projection is not None:
        entry = projection.entry(survey.dtype, getattr(layer, "kmint_activation", None))
        if survey.take(projection.op, entry) and getattr(method, "weight_block_size", None):
            # The layer chose its function when it was built, from several with these parameters.
            method.w8a8_block_fp8_linear = functools.partial(
                _block_fp8.installed, act_scale_ue8m0=projection.ue8m0
            )
    elif weight is not None and weight.dim() > 2:
        survey.leave("linear", "a convolution or a batched product")
    elif _apply.serves(method) and weight is not None and weight.dtype == torch.float32:
        _adopt_pytorch_product(survey, weight)
    else:
        survey.leave("linear", type(method).__name__)


def _adopt_router(survey: Survey, router: Any) -> None:
    if _router.serves(router) and is_half_matrix(router.weight):
        survey.take("linear", Projection(router.weight).entry(survey.dtype) | {"out_dtype": torch.float32})
    elif type(router).__name__ == "MoEGate" and _router.source_differs:
        survey.take("linear", through=_router)
    else:
        _adopt_pytorch_product(survey, router.weight)


def _adopt_head(survey: Survey, model: Any, processor: Any) -> None:
    head: Any = model._modules.get("lm_head") or getattr(model._modules.get("model"), "embed_tokens", None)
    if _is_plain_head(head):
        entry = Projection(head.weight).entry(survey.dtype) | {"out_dtype": _head_dtype(processor)}
        survey.take("linear", entry, through=_head)
    elif hasattr(head, "weight"):
        survey.leave("linear", "a head that is quantised, in FP32 or under LoRA")


def adopt(survey: Survey, module: Any) -> None:
    if is_a(module, "LinearBase") and not is_four_bit(module):
        _adopt_layer(survey, module)
    elif isinstance(module, torch.nn.Linear) and _is_float_matrix(module.weight):
        _adopt_pytorch_product(survey, module.weight)

    # A router may be any module with a weight, beside the experts.
    router = module._modules.get("gate") or module._modules.get("router")
    is_layer = is_a(router, "LinearBase") or isinstance(router, torch.nn.Linear)
    if "experts" in module._modules and not is_layer and _is_float_matrix(getattr(router, "weight", None)):
        _adopt_router(survey, router)

    if is_a(processor := module._modules.get("logits_processor"), "LogitsProcessor"):
        _adopt_head(survey, module, processor)
