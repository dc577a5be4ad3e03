"""Plug-ins that put kmint inside unmodified inference engines. docs/serving.md describes them."""
