"""Packs 4-bit weights from their tensors as checkpoints hold them.

The parameters have those tensors' names, and any of them may have experts in front. `dtype` is that of the
model's activations, to which INT4's scales are rounded; by default they keep their own. ModelOpt's and
DeepSeek-V4's tensors need no converting: give them to `pack_weight`.
"""

import torch
from torch import Tensor

from ._packed import PackedWeight, pack_weight

__all__ = ["from_awq", "from_compressed_tensors", "from_gpt_oss", "from_gptq"]

# Which nibble of an AWQ word holds each of its eight columns.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]


def _bytes(op: str, name: str, words: Tensor) -> Tensor:
    """The bytes of int32 words, lowest first, along the last dimension."""
    if words.dtype != torch.int32:
        raise TypeError(f"{op}: {name} is {words.dtype}; it must be int32")
    return words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], 4 * words.shape[-1])


def _nibbles(packed: Tensor) -> Tensor:
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def _refuse_act_order(op: str, g_idx: Tensor | None, groups: int) -> None:
    """A shard's groups may be numbered from any start. Loaders leave an unused `g_idx` empty, or at -1."""
    if g_idx is None or not g_idx.numel() or (g_idx == -1).all():
        return
    k = g_idx.shape[-1]
    if (g_idx.diff() < 0).any():
        raise NotImplementedError(
            f"{op}: g_idx is out of order, so the checkpoint uses act-order (desc_act, or actorder: group); "
            "kmint needs each group to be a run of K"
        )
    if k % groups or (g_idx - g_idx[..., :1] != torch.arange(k, device=g_idx.device) // (k // groups)).any():
        raise ValueError(
            f"{op}: g_idx does not cut K into {groups} equal groups; a shard must hold whole groups"
        )


def _int4(codes: Tensor, scales: Tensor, zeros: Tensor | None, dtype: torch.dtype | None) -> PackedWeight:
    return pack_weight(codes, scales.to(dtype or scales.dtype), format="int4", zeros=zeros)


def from_gptq(
    qweight: Tensor,
    scales: Tensor,
    qzeros: Tensor | None = None,
    g_idx: Tensor | None = None,
    *,
    checkpoint_format: str = "gptq",
    dtype: torch.dtype | None = None,
) -> PackedWeight:
    """`qweight` is `[K / 8, N]`, `scales` `[groups, N]` and `qzeros` `[groups, N / 8]`.

    `checkpoint_format` is the config's: `"gptq"` stores each zero point less 1, and `"gptq_v2"` as it is.
    Zero points that are all 8, as in a symmetric checkpoint, are dropped.
    """
    if checkpoint_format not in ("gptq", "gptq_v2"):
        raise ValueError(
            f"from_gptq: checkpoint_format is {checkpoint_format!r}; it must be 'gptq' or 'gptq_v2'"
        )
    _refuse_act_order("from_gptq", g_idx, scales.shape[-2])
    zeros = None
    if qzeros is not None:
        stored = _nibbles(_bytes("from_gptq", "qzeros", qzeros)).mT
        zeros = (stored + 1) & 15 if checkpoint_format == "gptq" else stored
        zeros = None if (zeros == 8).all() else zeros
    return _int4(_bytes("from_gptq", "qweight", qweight.mT), scales.mT, zeros, dtype)


def from_awq(
    qweight: Tensor, scales: Tensor, qzeros: Tensor, *, dtype: torch.dtype | None = None
) -> PackedWeight:
    """Version `gemm`: `qweight` is `[K, N / 8]`, `scales` `[groups, N]` and `qzeros` `[groups, N / 8]`."""

    def rows(name: str, words: Tensor) -> Tensor:
        eights = _nibbles(_bytes("from_awq", name, words)).view(*words.shape, 8)
        return eights[..., _AWQ_NIBBLES].flatten(-2).mT

    codes = rows("qweight", qweight)
    return _int4(codes[..., ::2] | codes[..., 1::2] << 4, scales.mT, rows("qzeros", qzeros), dtype)


def from_compressed_tensors(
    weight_packed: Tensor,
    weight_scale: Tensor,
    weight_zero_point: Tensor | None = None,
    weight_global_scale: Tensor | None = None,
    weight_g_idx: Tensor | None = None,
    *,
    dtype: torch.dtype | None = None,
) -> PackedWeight:
    """`pack-quantized` INT4, `mxfp4-pack-quantized` or `nvfp4-pack-quantized`, as the tensors' dtypes show.

    `weight_global_scale` divides. Where layers are fused, give each row its own layer's.
    """
    op = "from_compressed_tensors"
    _refuse_act_order(op, weight_g_idx, weight_scale.shape[-1])
    if weight_packed.dtype != torch.int32:
        return pack_weight(
            weight_packed,
            weight_scale,
            format="nvfp4" if weight_scale.dtype == torch.float8_e4m3fn else "mxfp4",
            zeros=weight_zero_point,
            global_scale=None if weight_global_scale is None else weight_global_scale.float().reciprocal(),
        )
    if weight_global_scale is not None:
        raise ValueError(f"{op}: weight_global_scale is given; INT4 has none")
    zeros = None
    if weight_zero_point is not None:
        zeros = _nibbles(_bytes(op, "weight_zero_point", weight_zero_point.mT)).mT[
            ..., : weight_packed.shape[-2], :
        ]
    return _int4(_bytes(op, "weight_packed", weight_packed), weight_scale, zeros, dtype)


def from_gpt_oss(blocks: Tensor, scales: Tensor) -> PackedWeight:
    """`blocks` is `[E, N, K / 32, 16]`. Rows keep their order, which the activation `"gpt_oss"` expects."""
    return pack_weight(blocks.flatten(-2), scales, format="mxfp4")
