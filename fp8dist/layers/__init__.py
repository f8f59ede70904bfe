"""The float8 layers, and the one autograd function that runs their matmuls."""

from fp8dist.layers.base import Float8Layer
from fp8dist.layers.experts import Float8Experts
from fp8dist.layers.linear import Float8Conv1D, Float8Linear
