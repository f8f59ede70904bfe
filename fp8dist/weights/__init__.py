"""The float8 state of one parameter: its layout, its amaxes, its cached casts, FSDP's gather."""

from fp8dist.weights.state import WeightState
