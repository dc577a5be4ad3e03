"""What kmint's expert kernels are timed beside: the read floor, SGLang's layer, DeepGEMM and PyTorch."""

import contextlib
import functools
import importlib
import types
from collections.abc import Callable
from unittest import mock

import torch
import triton
import triton.language as tl
from expert_cases import BLOCK, Routing, Weight
from harness import READ_BLOCK

import kmint

Call = Callable[[], object]
SGLANG_MOE = "sglang.srt.layers.moe.moe_runner.triton_utils"


@triton.jit
def _read(
    first: tl.tensor,
    second: tl.tensor,
    experts: tl.tensor,
    first_blocks: tl.constexpr,
    second_blocks: tl.constexpr,
    block: tl.constexpr,
) -> None:
    expert, index = tl.load(experts + tl.program_id(1)), tl.program_id(0)
    if index < first_blocks:
        words = first.to(tl.pointer_type(tl.int32)) + (expert * first_blocks + index) * block
    else:
        words = second.to(tl.pointer_type(tl.int32)) + (expert * second_blocks + index - first_blocks) * block
    at = tl.multiple_of(words, 16) + tl.arange(0, block)
    seen = tl.load(at)
    tl.store(at, seen, mask=seen == 0x7FC1A5A5)  # keeps the loads: random data all but never matches


def read_floor(gate_up: Weight, down: Weight, routing: Routing) -> Call:
    """One kernel that only reads the chosen experts' two weights, with 16-byte loads."""
    chosen = routing.counts.nonzero().flatten()
    blocks = [weight.values[0].nbytes // (4 * READ_BLOCK) for weight in (gate_up, down)]
    return lambda: _read[sum(blocks), len(chosen)](gate_up.values, down.values, chosen, *blocks, READ_BLOCK)


_SGLANG_SETTINGS = contextlib.ExitStack()


def _best_table(tables: types.ModuleType) -> Callable[..., str]:
    """SGLang has FP8 tables for these layers only on an H200. An H100 has the same SMs, so it gets those."""
    own_name = tables.get_config_file_name

    def name(*arguments: object, **keywords: object) -> str:
        own: str = own_name(*arguments, **keywords)
        return own.replace("H100_80GB_HBM3", "H200") if "fp8" in own else own

    return name


@functools.lru_cache(maxsize=1)
def _sglang_in_mode(deterministic: bool) -> types.ModuleType:
    """SGLang's expert module, set up as in a server on one GPU until the other mode is asked for."""
    layer = importlib.import_module(SGLANG_MOE + ".fused_moe")
    tables = importlib.import_module(SGLANG_MOE + ".fused_moe_triton_config")
    tables.get_moe_configs.cache_clear()
    importlib.import_module(
        "sglang.kernels.ops.moe.fused_moe_triton_kernels"
    ).should_enable_swap_ab.cache_clear()
    context = importlib.import_module("sglang.srt.runtime_context").get_context()
    invariant = importlib.import_module("sglang.srt.batch_invariant_ops.batch_invariant_ops")
    alone = {
        "get_parallel": mock.Mock(),
        "is_allocation_symmetric": bool,
        "use_symmetric_memory": mock.MagicMock(),
    }
    _SGLANG_SETTINGS.close()
    _SGLANG_SETTINGS.enter_context(context.override_server_args(enable_deterministic_inference=deterministic))
    _SGLANG_SETTINGS.enter_context(mock.patch.object(invariant, "_batch_invariant_MODE", deterministic))
    _SGLANG_SETTINGS.enter_context(mock.patch.multiple(layer, **alone))
    _SGLANG_SETTINGS.enter_context(mock.patch.object(tables, "get_config_file_name", _best_table(tables)))
    return layer


def sglang_layer(
    x: torch.Tensor, gate_up: Weight, down: Weight, routing: Routing, deterministic: bool
) -> Call:
    """Its Triton layer, with its tuned tables unless it is deterministic. No expert is on another rank."""
    fp8 = gate_up.scales is not None

    return lambda: _sglang_in_mode(deterministic).fused_experts_impl(
        x,
        gate_up.values,
        down.values,
        routing.weights,
        routing.experts,
        use_fp8_w8a8=fp8,
        w1_scale=gate_up.scales,
        w2_scale=down.scales,
        block_shape=[BLOCK, BLOCK] if fp8 else None,
        filter_expert=False,
    )


def _rows(weight: Weight, *shape: int) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Random rows for a weight. Their scales have the rows adjacent, which every contender likes best."""
    k = weight.values.shape[2]
    rows = torch.randn(*shape, k, device="cuda", dtype=torch.bfloat16).to(weight.values.dtype)
    if weight.scales is None:
        return rows, None
    return rows, torch.rand(*shape[:-1], k // BLOCK, shape[-1], device="cuda").mT


def _out(weight: Weight, *shape: int) -> torch.Tensor:
    return torch.empty(*shape, weight.values.shape[1], device="cuda", dtype=torch.bfloat16)


def kmint_product(weight: Weight, routing: Routing) -> Call:
    rows, scales = _rows(weight, routing.experts.numel())
    offsets, out = routing.counts.cumsum(0).int(), _out(weight, len(rows))
    return lambda: kmint.grouped_matmul(
        rows, weight.values.mT, offsets=offsets, a_scale=scales, b_scale=weight.scales, out=out
    )


def torch_product(weight: Weight, routing: Routing) -> Call:
    """BF16 only."""
    rows, _ = _rows(weight, routing.experts.numel())
    return functools.partial(torch._grouped_mm, rows, weight.values.mT, routing.counts.cumsum(0).int())


def deepgemm_product(weight: Weight, routing: Routing, masked: bool) -> Call:
    """With its dependent launch, on rows that are already padded as it wants them."""
    deep_gemm = importlib.import_module("deep_gemm")
    deep_gemm.set_pdl(True)
    experts = len(routing.counts)
    padded = (routing.counts + BLOCK - 1) // BLOCK * BLOCK
    shape = (experts, int(padded.max())) if masked else (int(padded.sum()),)
    (rows, scales), out = _rows(weight, *shape), _out(weight, *shape)
    operands = (rows, weight.values) if scales is None else ((rows, scales), (weight.values, weight.scales))
    kind = "bf16" if scales is None else "fp8"
    if masked:
        expected = -(-routing.experts.numel() // experts)
        product = getattr(deep_gemm, f"{kind}_m_grouped_gemm_nt_masked")
        return functools.partial(product, *operands, out, routing.counts, expected)
    owners = torch.arange(experts, device="cuda").repeat_interleave(padded)
    live = (
        torch.arange(len(owners), device="cuda") - (padded.cumsum(0) - padded)[owners]
        < routing.counts[owners]
    )
    product = getattr(deep_gemm, f"m_grouped_{kind}_gemm_nt_contiguous")
    return functools.partial(product, *operands, out, torch.where(live, owners, -1).int())
