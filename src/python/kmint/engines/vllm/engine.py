"""The table that this folder's hooks join."""

from ..hooks import Engine

VLLM = Engine("vLLM", "vllm", pinned_version="0.36.0")
