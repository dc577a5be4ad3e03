"""Just-in-time GPU kernels for PyTorch whose bits do not depend on the batch."""

from importlib.util import find_spec
from typing import TYPE_CHECKING

from . import _native
from ._library import numerics_version, preload, stats
from ._stats import Stats

__version__ = _native.VERSION

__all__ = [
    "Kernel",
    "PackedWeight",
    "Stats",
    "act_and_mul",
    "argmax",
    "attention",
    "batch_invariant",
    "batch_invariant_ops",
    "bmm",
    "bmm_fp8",
    "checkpoints",
    "find_batch_dependence",
    "grouped_matmul",
    "linear",
    "log_softmax",
    "matmul",
    "moe",
    "numerics_version",
    "pack_weight",
    "paged_attention",
    "patch_model",
    "preload",
    "quantize_fp8",
    "rms_norm",
    "rotary",
    "rotary_table",
    "route",
    "sample",
    "softmax_topk",
    "stats",
    "topk",
    "varlen_attention",
]

# A machine that only warms caches has no PyTorch.
if TYPE_CHECKING or find_spec("torch"):
    from . import checkpoints
    from ._attention import attention
    from ._experts import moe
    from ._fp8 import bmm_fp8
    from ._gate import act_and_mul
    from ._grouped import grouped_matmul
    from ._kernel import Kernel
    from ._linear import linear
    from ._matmul import bmm, matmul
    from ._mode import batch_invariant, batch_invariant_ops, find_batch_dependence
    from ._norm import rms_norm
    from ._packed import PackedWeight, pack_weight
    from ._paged_attention import paged_attention, varlen_attention
    from ._quantize import quantize_fp8
    from ._rotary import rotary
    from ._rotary_table import rotary_table
    from ._route import route
    from ._rows import argmax, log_softmax, softmax_topk, topk
    from ._sample import sample
    from .models import patch_model
else:

    def __getattr__(name: str) -> object:
        if name in __all__:
            raise ModuleNotFoundError(f"kmint.{name} needs PyTorch, which is not installed", name="torch")
        raise AttributeError(f"module 'kmint' has no attribute {name!r}")
