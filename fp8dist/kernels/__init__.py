"""Operations on plain local tensors, each in a folder of its own.

A folder's `__init__.py` chooses between its reference, which is plain PyTorch and defines the
result, and its Triton kernels. It imports those only where it has chosen them, since Triton is
slow to import and may be missing.
"""

from fp8dist.kernels.cast import amax, amax_many, quantize, record
from fp8dist.kernels.cast.nvfp4 import amax_with_rotated
from fp8dist.kernels.cast.reference import dequantize
from fp8dist.kernels.copy import gathered, take_rows
from fp8dist.kernels.decode import decode
from fp8dist.kernels.grid import Block
from fp8dist.kernels.matmul.dense import scaled_mm
from fp8dist.kernels.matmul.grouped import grouped_mm
from fp8dist.kernels.quantized import Format, Operand, Quantized, Target, all_span_rows, needs_amax
from fp8dist.kernels.rows import Groups, Rows
