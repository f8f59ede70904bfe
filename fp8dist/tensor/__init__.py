"""Float8Tensor, its ATen ops and collectives, and the casts."""

from fp8dist.tensor import ops  # fills the table of ops
from fp8dist.tensor.casts import grad_to_float8, to_float8
from fp8dist.tensor.float8_tensor import Float8Tensor
