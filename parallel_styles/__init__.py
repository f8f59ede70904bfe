"""Tensor-parallel styles and FSDP2 sharding that communicate in float8."""

from fp8dist.parallel_styles.expert_parallel import Float8ExpertParallel
from fp8dist.parallel_styles.fsdp import fully_shard_float8
from fp8dist.parallel_styles.plans import transformers_plan
from fp8dist.parallel_styles.tensor_parallel import (
    Float8ColwiseParallel,
    Float8RowwiseParallel,
    PrepareFloat8ModuleInput,
)

__all__ = [
    "Float8ColwiseParallel",
    "Float8ExpertParallel",
    "Float8RowwiseParallel",
    "PrepareFloat8ModuleInput",
    "fully_shard_float8",
    "transformers_plan",
]
