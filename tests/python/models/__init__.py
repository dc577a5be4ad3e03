"""Tests of `patch_model`."""
