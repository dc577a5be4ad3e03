"""The table that this folder's hooks join."""

from ..hooks import Engine

SGLANG = Engine("SGLang", "sglang", pinned_version="1.0.1")
