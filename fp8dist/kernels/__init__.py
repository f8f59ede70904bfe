"""Quantization and the scaled matmul on plain local tensors, and the choice of back end."""

from fp8dist.kernels.backend import amax_many, gathered, record, take_rows
from fp8dist.kernels.grid import Block
from fp8dist.kernels.grouped import grouped_mm
from fp8dist.kernels.groups import Groups, Rows
from fp8dist.kernels.matmul import scaled_mm
from fp8dist.kernels.premade import amax, quantize
from fp8dist.kernels.quantized import Format, Operand, Quantized, Target, all_span_rows, needs_amax
from fp8dist.kernels.reference import dequantize
