"""What to cast, and how."""

import enum
import functools
import math
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import ClassVar, Literal, NamedTuple

import torch

from fp8dist.kernels import Format, Target
from fp8dist.kernels.quantized import ScaleRule

FLOAT8_DTYPES = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2fnuz": torch.float8_e5m2fnuz,
}
DTYPE_NAMES = {dtype: name for name, dtype in FLOAT8_DTYPES.items()}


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


class Float8LinearRecipeName(enum.Enum):
    """The named recipes, for scripts that prefer an enum to a string."""

    TENSORWISE = "tensorwise"
    DELAYED = "delayed"
    ROWWISE = "rowwise"
    ROWWISE_WITH_GW_HP = "rowwise_with_gw_hp"
    BLOCKWISE = "blockwise"
    MXFP8 = "mxfp8"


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
    """`None` is e4m3 for inputs and weights and e5m2 for gradients, in the device's form."""
    _: KW_ONLY
    static_scale: float | None = None
    """The multiplier of static scaling."""
    round_scales_to_power_of_2: bool = False

    def __post_init__(self) -> None:
        _check_type(self, "scaling_type", ScalingType)
        _check_type(self, "scaling_granularity", ScalingGranularity)
        _check_type(self, "round_scales_to_power_of_2", bool)
        if self.target_dtype is not None and self.target_dtype not in FLOAT8_DTYPES.values():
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

    def short_str(self) -> str:
        """Scaling type, granularity and dtype, such as `dyn_axs_e4m3`."""
        label = _GRANULARITIES[self.scaling_granularity].label
        dtype = DTYPE_NAMES[self.target_dtype or native_dtype("e4m3")]
        return f"{self.scaling_type.value[:3]}_{label}_{dtype}"


def cast_format(
    cast: CastConfig, dim: int, dtype: str, *, power_of_2: bool = False, margin: int = 0
) -> Format:
    """The format of a matrix whose `dim` is contracted. `dtype` serves if `cast` names none."""
    _, across, along, rule = _GRANULARITIES[cast.scaling_granularity]
    power_of_2 = power_of_2 or cast.round_scales_to_power_of_2
    delayed, static_scale = cast.scaling_type is ScalingType.DELAYED, cast.static_scale
    if static_scale is not None and power_of_2:
        static_scale = 2.0 ** (math.frexp(static_scale)[1] - 1)
    return Format(
        cast.target_dtype or native_dtype(dtype),
        (across, along) if dim == 1 else (along, across),
        rule or ("power_of_2" if power_of_2 else "free"),
        margin if delayed else 0,
        static_scale,
        delayed,
    )


@dataclass(frozen=True)
class Float8GemmConfig:
    """Options of one matmul."""

    use_fast_accum: bool = False
    """Allows the GPU's faster, less exact accumulation, where its kernel has one."""

    def __post_init__(self) -> None:
        _check_type(self, "use_fast_accum", bool)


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


@dataclass(frozen=True)
class Float8LinearConfig:
    """A recipe: how a linear layer runs its three matmuls. docs/recipes.md lists the fields."""

    cast_config_input: CastConfig = field(default_factory=CastConfig)
    cast_config_input_for_grad_weight: CastConfig | None = None
    cast_config_weight: CastConfig = field(default_factory=CastConfig)
    cast_config_weight_for_grad_input: CastConfig | None = None
    cast_config_grad_output: CastConfig = field(default_factory=CastConfig)
    cast_config_grad_output_for_grad_weight: CastConfig | None = None
    gemm_config_output: Float8GemmConfig = field(default_factory=lambda: Float8GemmConfig(True))
    gemm_config_grad_input: Float8GemmConfig = field(default_factory=Float8GemmConfig)
    gemm_config_grad_weight: Float8GemmConfig = field(default_factory=Float8GemmConfig)
    enable_fsdp_float8_all_gather: bool = False
    pad_inner_dim: bool = False
    """Accepted for ported scripts. Operands are always padded as needed."""
    emulate: bool = False
    force_recompute_fp8_weight_in_bwd: bool = False
    round_scales_to_power_of_2: bool = False
    _: KW_ONLY
    requantize_for_backward: bool = False
    reuse_weight_cast: bool = False
    reduce_amax_over_data_parallel: bool = False
    amax_history_len: int = 1024
    amax_margin: int = 0
    amax_compute_algo: Literal["max", "most_recent"] = "max"
    layers: tuple[tuple[str, "Float8LinearConfig | None"], ...] = ()
    """Pairs of a name pattern and the recipe, or `None`, for the layers that match it."""
    _casts: ClassVar[Casts]  # set on each instance; as a field, it would be part of the recipe

    def __post_init__(self) -> None:
        for first, second in SECOND_CASTS.items():
            default = native_dtype("e5m2" if first == "grad_output" else "e4m3")
            for name in (f"cast_config_{first}", f"cast_config_{second}"):
                if getattr(self, name) is None:
                    object.__setattr__(self, name, getattr(self, f"cast_config_{first}"))
                _check_type(self, name, CastConfig)
                if (cast := getattr(self, name)).target_dtype is None:
                    object.__setattr__(self, name, replace(cast, target_dtype=default))
        self._check_options()
        object.__setattr__(self, "_casts", Casts(*map(self._target, Casts._fields)))
        self._check_casts()

    @staticmethod
    def from_recipe_name(recipe_name: str | Float8LinearRecipeName) -> "Float8LinearConfig":
        """One of the recipes that ship with the library."""
        from fp8dist.recipes import named_recipe  # which builds on this module

        return named_recipe(getattr(recipe_name, "value", recipe_name))

    def to_yaml(self) -> str:
        """The text of a recipe file that loads as an equal config."""
        from fp8dist.recipes import to_yaml

        return to_yaml(self)

    def _target(self, operand: str) -> Target | None:
        cast: CastConfig = getattr(self, f"cast_config_{operand}")
        if cast.scaling_type is ScalingType.DISABLED:
            return None
        dim = 1 if operand in SECOND_CASTS else 0
        power_of_2, margin = self.round_scales_to_power_of_2, self.amax_margin
        return Target(cast_format(cast, dim, "e4m3", power_of_2=power_of_2, margin=margin), dim)

    def _check_options(self) -> None:
        for name, option in self.__dataclass_fields__.items():
            if option.type in (bool, int, Float8GemmConfig):
                _check_type(self, name, option.type)
        if self.amax_history_len < 1:
            raise ValueError(f"amax_history_len must be at least 1, not {self.amax_history_len}.")
        if not 0 <= self.amax_margin <= 32:
            raise ValueError(f"amax_margin must be from 0 to 32, not {self.amax_margin}.")
        if self.amax_compute_algo not in ("max", "most_recent"):
            raise ValueError(
                f"amax_compute_algo must be 'max' or 'most_recent', not {self.amax_compute_algo!r}."
            )
        if self.reuse_weight_cast and self.force_recompute_fp8_weight_in_bwd:
            raise ValueError(
                "reuse_weight_cast keeps the weight's cast and force_recompute_fp8_weight_in_bwd "
                "drops it. Set one of them."
            )
        layers = tuple(dict(self.layers).items())
        object.__setattr__(self, "layers", layers)
        for pattern, config in layers:
            plain = config is None or (isinstance(config, Float8LinearConfig) and not config.layers)
            if not isinstance(pattern, str) or not plain:
                raise ValueError(
                    f"layers[{pattern!r}] must map a name pattern to None, or to a "
                    "Float8LinearConfig that has no layers of its own."
                )

    def _check_casts(self) -> None:
        for left, right in MATMULS:
            a, b = getattr(self._casts, left), getattr(self._casts, right)
            fields = f"cast_config_{left} and cast_config_{right} feed one matmul"
            if (a is None) != (b is None):
                raise ValueError(f"{fields}, so disable both or neither.")
            if a and not self.emulate and all("e5m2" in str(t.format.dtype) for t in (a, b)):
                raise ValueError(
                    f"{fields}, and no GPU multiplies e5m2 by e5m2. Give one of them an e4m3 "
                    "target_dtype, or set emulate=True."
                )
        for first, second in SECOND_CASTS.items():
            a, b = getattr(self._casts, first), getattr(self._casts, second)
            derived = self.requantize_for_backward and a and b and a.format != b.format
            if derived and "free" in (a.format.rule, b.format.rule):
                raise ValueError(
                    f"requantize_for_backward derives cast_config_{second} from the bytes of "
                    f"cast_config_{first}, which loses precision unless scales are powers of two. "
                    "Set round_scales_to_power_of_2=True, or requantize_for_backward=False."
                )


def travels_as_float8(config: Float8LinearConfig, tensor: str, *, both_casts: bool = True) -> bool:
    """Whether the first cast of `input`, `weight` or `grad_output` is all that a gather must carry.

    `both_casts` says that the second cast is needed too, so that it must follow from the bytes.
    """
    first, second = getattr(config._casts, tensor), getattr(config._casts, SECOND_CASTS[tensor])
    # Tokens are gathered before they are flattened, which leaves no rows for a tile to span.
    if first is None or (tensor != "weight" and first.format.block[0] not in (1, None)):
        return False
    if not both_casts:
        return True
    return second is not None and (config.requantize_for_backward or first.format == second.format)


def _check_type(config: object, name: str, kind: type) -> None:
    value = getattr(config, name)
    if not isinstance(value, kind) or (kind is int and isinstance(value, bool)):
        raise ValueError(f"{name} must be of type {kind.__name__}, not {value!r}.")
