"""Quantization and the scaled matmul on plain local tensors, and the choice of back end."""

from fp8dist.kernels.backend import amax, amax_many, quantize
from fp8dist.kernels.matmul import scaled_mm
from fp8dist.kernels.quantized import Block, Format, Quantized, Target, count_blocks
from fp8dist.kernels.reference import dequantize

__all__ = [
    "Block",
    "Format",
    "Quantized",
    "Target",
    "amax",
    "amax_many",
    "count_blocks",
    "dequantize",
    "quantize",
    "scaled_mm",
]
