"""How one operand is cast, and the six operands of a layer."""

import enum
import functools
import math
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

import torch

from fp8dist import compat
from fp8dist.kernels import Format, Target
from fp8dist.kernels.packing import E2M1
from fp8dist.kernels.quantized import ScaleRule

FLOAT8_DTYPES = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2fnuz": torch.float8_e5m2fnuz,
}
DTYPES = {**FLOAT8_DTYPES, "e2m1": E2M1}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class ScalingType(enum.Enum):
    """Where an operand's scale comes from. `DISABLED` keeps the operand in high precision."""

    DYNAMIC = "dynamic"
    DELAYED = "delayed"
    STATIC = "static"
    DISABLED = "disabled"


class ScalingGranularity(enum.Enum):
    """Which elements share a scale."""

    TENSORWISE = "tensorwise"
    AXISWISE = "axiswise"
    BLOCKWISE = "blockwise"
    BLOCKWISE_2D = "blockwise_2d"
    MX = "mx"
    NVFP4 = "nvfp4"
    NVFP4_2D = "nvfp4_2d"


class _Granularity(NamedTuple):
    label: str
    across: int | None
    along: int | None
    """The block's extent across, and along, the dim that the matmul contracts."""
    rule: ScaleRule | None = None


_GRANULARITIES = {
    ScalingGranularity.TENSORWISE: _Granularity("ten", None, None),
    ScalingGranularity.AXISWISE: _Granularity("axs", 1, None),
    ScalingGranularity.BLOCKWISE: _Granularity("1x128", 1, 128),
    ScalingGranularity.BLOCKWISE_2D: _Granularity("128x128", 128, 128),
    ScalingGranularity.MX: _Granularity("mx", 1, 32, "e8m0"),
    ScalingGranularity.NVFP4: _Granularity("1x16", 1, 16, "e4m3"),
    ScalingGranularity.NVFP4_2D: _Granularity("16x16", 16, 16, "e4m3"),
}


def native_dtype(name: str) -> torch.dtype:
    """`e4m3` or `e5m2` in the form that this machine's GPUs compute in."""
    return FLOAT8_DTYPES[name + "fnuz" if torch.version.hip and _is_mi300() else name]


@functools.cache
def _is_mi300() -> bool:
    return torch.cuda.is_available() and "gfx94" in torch.cuda.get_device_properties().gcnArchName


@dataclass(frozen=True)
class CastConfig:
    """How one operand of one matmul is cast."""

    scaling_type: ScalingType = ScalingType.DYNAMIC
    scaling_granularity: ScalingGranularity = ScalingGranularity.TENSORWISE
    target_dtype: torch.dtype | None = None
    """`None` is e4m3 for inputs and weights and e5m2 for gradients, in the device's form.

    For NVFP4's granularities it is e2m1."""
    _: KW_ONLY
    static_scale: float | None = None
    """The multiplier of static scaling."""
    round_scales_to_power_of_2: bool = False
    """In NVFP4, this rounds the scale of the whole matrix."""
    stochastic_rounding: bool = False
    """For a gradient in NVFP4: rounds up or down by noise, so that the mean is right."""
    hadamard_rotation: bool = False
    """For the NVFP4 operands of `dW`: first mixes each 16 tokens, which spreads their outliers."""

    def __post_init__(self) -> None:
        check_type(self, "scaling_type", ScalingType)
        check_type(self, "scaling_granularity", ScalingGranularity)
        for name in ("round_scales_to_power_of_2", "stochastic_rounding", "hadamard_rotation"):
            check_type(self, name, bool)
        if self.target_dtype is not None and self.target_dtype not in DTYPE_NAMES:
            raise ValueError(
                f"target_dtype must be None or one of {list(DTYPE_NAMES)}, "
                f"not {self.target_dtype!r}."
            )
        if (self.scaling_type is ScalingType.STATIC) != (self.static_scale is not None):
            raise ValueError("Set static_scale if, and only if, scaling_type is STATIC.")
        if self.static_scale is not None:
            scale = self.static_scale
            if not isinstance(scale, int | float | torch.Tensor) or not 1e-37 < scale < 1e37:
                raise ValueError(f"static_scale must be a positive float32 number, not {scale!r}.")
            object.__setattr__(self, "static_scale", float(scale))
        fixed = self.scaling_type in (ScalingType.DELAYED, ScalingType.STATIC)
        if fixed and self.scaling_granularity is not ScalingGranularity.TENSORWISE:
            raise ValueError(
                f"scaling_type {self.scaling_type.name} has one scale for the tensor, but "
                f"scaling_granularity is {self.scaling_granularity.name}. Use TENSORWISE, "
                "or DYNAMIC scaling."
            )
        self._check_four_bits()

    def _check_four_bits(self) -> None:
        is_nvfp4 = _GRANULARITIES[self.scaling_granularity].rule == "e4m3"
        if is_nvfp4 and self.target_dtype is None:
            object.__setattr__(self, "target_dtype", E2M1)
        if is_nvfp4 != (self.target_dtype == E2M1):
            raise ValueError(
                "The target_dtype e2m1 and a scaling_granularity of nvfp4 or nvfp4_2d go together. "
                "Set both, or neither."
            )
        for name in ("stochastic_rounding", "hadamard_rotation"):
            if getattr(self, name) and not is_nvfp4:
                raise ValueError(f"{name} is for casts to NVFP4. Set it to false in this one.")

    def short_str(self) -> str:
        """Scaling type, granularity and dtype, such as `dyn_axs_e4m3`."""
        label = _GRANULARITIES[self.scaling_granularity].label
        dtype = DTYPE_NAMES[self.target_dtype or native_dtype("e4m3")]
        extras = "_rotated" * self.hadamard_rotation + "_stochastic" * self.stochastic_rounding
        return f"{self.scaling_type.value[:3]}_{label}_{dtype}{extras}"


def cast_format(
    cast: CastConfig, dim: int, dtype: str, *, power_of_2: bool = False, margin: int = 0
) -> Format:
    """The format of a matrix whose `dim` is contracted. `dtype` serves if `cast` names none."""
    _, across, along, rule = _GRANULARITIES[cast.scaling_granularity]
    power_of_2 = power_of_2 or cast.round_scales_to_power_of_2
    delayed, static_scale = cast.scaling_type is ScalingType.DELAYED, cast.static_scale
    if static_scale is not None:
        static_scale = compat.specialized(static_scale)
    if static_scale is not None and power_of_2:
        static_scale = 2.0 ** (math.frexp(static_scale)[1] - 1)
    if rule == "e4m3" and power_of_2:
        rule = "e4m3_by_power_of_2"
    return Format(
        cast.target_dtype or native_dtype(dtype),
        (across, along) if dim == 1 else (along, across),
        rule or ("power_of_2" if power_of_2 else "free"),
        margin if delayed else 0,
        static_scale,
        delayed,
        cast.hadamard_rotation,
        cast.stochastic_rounding,
    )


@dataclass(frozen=True)
class Float8GemmConfig:
    """Options of one matmul."""

    use_fast_accum: bool = False
    """Allows the GPU's faster, less exact accumulation, where its kernel has one."""

    def __post_init__(self) -> None:
        check_type(self, "use_fast_accum", bool)


class Casts(NamedTuple):
    """The six operands of `y = x Wᵀ`, `dx = g W` and `dW = gᵀ x`. `None` is high precision."""

    input: Target | None
    weight: Target | None
    grad_output: Target | None
    weight_for_grad_input: Target | None
    grad_output_for_grad_weight: Target | None
    input_for_grad_weight: Target | None


MATMULS = (Casts._fields[0:2], Casts._fields[2:4], Casts._fields[4:6])
SECOND_CASTS = {
    "input": "input_for_grad_weight",
    "weight": "weight_for_grad_input",
    "grad_output": "grad_output_for_grad_weight",
}
"""Each tensor is an operand twice: contracted along dim 1, then along dim 0."""


def check_type(config: object, name: str, kind: type) -> None:
    value = getattr(config, name)
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise ValueError(f"{name} must be of type {kind.__name__}, not {value!r}.")
