"""Writes a model as a Hugging Face folder, in bf16 or in a float8 format for serving."""

from fp8dist.export.folder import export_model

__all__ = ["export_model"]
