"""Batch-invariant mode."""
