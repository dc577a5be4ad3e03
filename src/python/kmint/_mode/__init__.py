"""Batch-invariant mode: PyTorch's own operators, served by kmint's kernels."""

from .diagnose import find_batch_dependence
from .switch import batch_invariant, batch_invariant_ops

__all__ = ["batch_invariant", "batch_invariant_ops", "find_batch_dependence"]
