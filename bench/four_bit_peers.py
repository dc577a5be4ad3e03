"""What kmint's 4-bit layers are timed beside: Marlin and Humming, each called as SGLang calls it."""

import functools
import importlib
import json
from collections.abc import Callable
from typing import Any

import torch
from expert_cases import Routing
from four_bit_cases import Layer, Weight

Linear = Callable[[torch.Tensor], torch.Tensor]
Experts = Callable[[torch.Tensor, Routing], torch.Tensor]


def _sglang(module: str, name: str) -> Any:
    return getattr(importlib.import_module("sglang." + module), name)


def _nibble_words(values: torch.Tensor) -> torch.Tensor:
    """Eight values of the last dimension in each word."""
    return (values[..., ::2] | values[..., 1::2] << 4).contiguous().view(torch.int32)


def _marlin_tensors(layer: Layer, weight: Weight) -> dict[str, Any]:
    """A random weight in Marlin's shapes. It is not repacked, as its bytes are random in any order."""
    *experts, n, half_k = weight.codes.shape
    return {
        "codes": weight.codes.view(torch.int32).view(*experts, half_k // 8, 2 * n).clone(),
        "scales": weight.scales.view(*experts, -1, n).clone(),
        "zeros": None if weight.zeros is None else _nibble_words(weight.zeros.view(*experts, -1, n)),
        "global_scale": None if weight.global_scale is None else weight.global_scale.to(layer.dtype),
    }


def marlin_serves(layer: Layer) -> bool:
    return layer.format != "mxfp4" or layer.dtype == torch.bfloat16


def marlin_linear(layer: Layer, weight: Weight) -> Linear:
    gemm = _sglang("kernels.ops.gemm.gptq_marlin", "gptq_marlin_gemm")
    types = importlib.import_module("sgl_kernel.scalar_type").scalar_types
    kind = {"int4": types.uint4b8, "int4_zeros": types.uint4}.get(layer.format, types.float4_e2m1f)
    (n, k), packed = layer.sizes, _marlin_tensors(layer, weight)
    operands = [packed[name] for name in ("codes", "scales", "global_scale", "zeros")]
    locks = torch.zeros(1024, device="cuda", dtype=torch.int32)
    reduction = {"use_atomic_add": n < 2048 <= k, "use_fp32_reduce": True}
    return lambda x: gemm(x, None, *operands, None, None, locks, kind, len(x), n, k, **reduction)


def marlin_experts(layer: Layer) -> Experts:
    """SGLang pads the weights, and x too. Padding x is not timed."""
    fused = _sglang("srt.layers.moe.fused_moe_triton.fused_marlin_moe", "fused_marlin_moe")
    count, _, hidden, intermediate = layer.sizes
    hidden, intermediate = hidden + -hidden % 256, intermediate + -intermediate % 128
    arguments: dict[str, Any] = {"gemm1_alpha": 1.702, "clamp_limit": 7.0} if layer.is_gpt_oss else {}
    for name, shape in (("w1", (2 * intermediate, hidden)), ("w2", (hidden, intermediate))):
        weight = Weight.random(layer, count, *shape)
        packed = _marlin_tensors(layer, weight)
        arguments |= {
            name: packed["codes"],
            name + "_scale": packed["scales"],
            name + "_zeros": packed["zeros"],
            name + "_global_scale": packed["global_scale"],
            name + "_bias": weight.bias,
        }
    locks = torch.zeros(1024, device="cuda", dtype=torch.int32)
    padded = functools.cache(lambda x: torch.nn.functional.pad(x, (0, hidden - x.shape[1])))
    return lambda x, routing: fused(
        padded(x),
        gating_output=routing.weights,
        topk_weights=routing.weights,
        topk_ids=routing.experts,
        workspace=locks,
        num_bits=4,
        **arguments,
    )


HUMMING_FORMATS = {
    "int4": {"dtype": "uint4"},
    "int4_zeros": {"dtype": "uint4", "has_zero_point": True},
    "mxfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e8m0"},
    "nvfp4": {"dtype": "float4e2m1", "scale_dtype": "float8e4m3", "scale_2_type": "tensor"},
}


def humming_layer(layer: Layer, weight: Weight) -> Any:
    *experts, n, half_k = weight.codes.shape
    with torch.device("cuda"):
        made = importlib.import_module("humming.layer").HummingLayer(
            n,
            2 * half_k,
            HUMMING_FORMATS[layer.format] | {"group_size": layer.group},
            num_experts=experts[0] if experts else None,
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            has_bias=weight.bias is not None,
            torch_dtype=layer.dtype,
        )
    tensors = {
        "weight": weight.codes.view(torch.int32),
        "weight_scale": weight.scales,
        "zero_point": None if weight.zeros is None else _nibble_words(weight.zeros.mT.contiguous()).mT,
        "weight_scale_2": weight.global_scale,
        "bias": weight.bias,
    }
    made.load_from_tensors({name: tensor for name, tensor in tensors.items() if tensor is not None})
    made.transform()
    return made


@functools.cache
def _humming_choice(config: Any, rows: int, invariant: bool) -> tuple[dict[str, str], int]:
    """The entry of Humming's table for these rows, so that it compiles no other, and its tile's height."""
    mode = {"use_batch_invariant": invariant, "gemm_type": "indexed" if config.num_experts else "dense"}
    tile = importlib.import_module("humming.tune").get_heuristics_config(config, rows, **mode)
    tile = tile | {"use_pdl": True}  # dependent launch, which its table leaves off on Hopper
    return {"compute_config": json.dumps(mode), "tuning_config": json.dumps(tile)}, tile["block_shape"][0]


def humming_linear(made: Any, invariant: bool) -> Linear:
    return lambda x: made(x, **_humming_choice(made.humming_config, len(x), invariant)[0])


def humming_experts(gate_up: Any, down: Any, invariant: bool) -> Experts:
    """SGLang has no gpt-oss gate for Humming, which therefore always gets SiLU."""
    align = _sglang("srt.layers.moe.fused_moe_triton", "moe_align_block_size")
    silu_and_mul = _sglang("kernels.ops.activation.activation", "silu_and_mul")
    combine = _sglang("kernels.ops.moe.moe_fused_mul_sum", "moe_fused_mul_sum")

    def call(x: torch.Tensor, routing: Routing) -> torch.Tensor:
        chosen, rows = routing.experts, routing.experts.numel()
        aligned = functools.cache(
            lambda height: align(chosen, height, gate_up.num_experts, return_inactive_prefix_count=True)
        )

        def product(made: Any, a: torch.Tensor) -> torch.Tensor:
            choice, height = _humming_choice(made.humming_config, rows, invariant)
            order, owners, padded = aligned(height)
            tables = {"sorted_ids": order, "expert_ids": owners, "num_tokens_padded": padded[:1]}
            return made(a, top_k=rows // len(a), valid_shape_m=rows, **tables, **choice)

        gated, out = x.new_empty(rows, down.shape_k), torch.empty_like(x)
        silu_and_mul(product(gate_up, x), gated)
        results = product(down, gated).view(*chosen.shape, -1)
        combine(inputs=results, topk_weights=routing.weights, topk_ids=chosen, outputs=out)
        return out

    return call
