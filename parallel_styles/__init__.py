"""Tensor-parallel styles and FSDP2 sharding that communicate in float8."""
