"""Makes a `transformers` model round as a serving engine with kmint does."""

from .patch import patch_model

__all__ = ["patch_model"]
