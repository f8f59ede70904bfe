"""A model for serving, in high precision or in float8: as tensors, or as a Hugging Face folder."""

from fp8dist.export.folder import export_model
from fp8dist.export.weights import serving_weights

__all__ = ["export_model", "serving_weights"]
