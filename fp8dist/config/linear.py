"""The config of a layer, which is also called its recipe."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import ClassVar, Literal

from fp8dist.config import recipe_file
from fp8dist.config.casts import (
    MATMULS,
    SECOND_CASTS,
    CastConfig,
    Casts,
    Float8GemmConfig,
    ScalingType,
    cast_format,
    check_type,
    native_dtype,
)
from fp8dist.config.recipe_file import Float8LinearRecipeName
from fp8dist.kernels import Target
from fp8dist.kernels.packing import E2M1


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
    dequantize_for_backward: bool = False
    """Disables backward's four casts, and has it multiply by forward's rounded operands."""
    reuse_weight_cast: bool = False
    reduce_amax_over_data_parallel: bool = False
    amax_history_len: int = 1024
    amax_margin: int = 0
    amax_compute_algo: Literal["max", "most_recent"] = "max"
    high_precision_tail: float = 0.0
    """The share of a model's blocks, from the last, that a conversion leaves in high precision.

    Unless it is 0, the layers outside those blocks, such as the output head, are left too. A
    pattern in `layers` overrules it."""
    layers: tuple[tuple[str, "Float8LinearConfig | None"], ...] = ()
    """Pairs of a name pattern and the recipe, or `None`, for the layers that match it."""
    _casts: ClassVar[Casts]  # set on each instance; as a field, it would be part of the recipe

    def __post_init__(self) -> None:
        for first, second in SECOND_CASTS.items():
            default = native_dtype("e5m2" if first == "grad_output" else "e4m3")
            for name in (f"cast_config_{first}", f"cast_config_{second}"):
                if getattr(self, name) is None:
                    object.__setattr__(self, name, getattr(self, f"cast_config_{first}"))
                check_type(self, name, CastConfig)
                if (cast := getattr(self, name)).target_dtype is None:
                    object.__setattr__(self, name, replace(cast, target_dtype=default))
        self._check_options()
        for operand in (*MATMULS[1], *MATMULS[2]) if self.dequantize_for_backward else ():
            cast = getattr(self, f"cast_config_{operand}")
            disabled = replace(cast, scaling_type=ScalingType.DISABLED, static_scale=None)
            object.__setattr__(self, f"cast_config_{operand}", disabled)
        object.__setattr__(self, "_casts", Casts(*map(self._target, Casts._fields)))
        self._check_casts()
        self._check_four_bits()

    @staticmethod
    def from_recipe_name(recipe_name: str | Float8LinearRecipeName) -> "Float8LinearConfig":
        """One of the recipes that ship with the library."""
        return recipe_file.read_shipped(
            Float8LinearConfig, getattr(recipe_name, "value", recipe_name)
        )

    def to_yaml(self) -> str:
        """The text of a recipe file that loads as an equal config."""
        return recipe_file.dump(self)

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
                check_type(self, name, option.type)
        if self.amax_history_len < 1:
            raise ValueError(f"amax_history_len must be at least 1, not {self.amax_history_len}.")
        if not 0 <= self.amax_margin <= 32:
            raise ValueError(f"amax_margin must be from 0 to 32, not {self.amax_margin}.")
        if self.amax_compute_algo not in ("max", "most_recent"):
            raise ValueError(
                f"amax_compute_algo must be 'max' or 'most_recent', not {self.amax_compute_algo!r}."
            )
        tail = self.high_precision_tail
        if not isinstance(tail, int | float) or isinstance(tail, bool) or not 0 <= tail < 1:
            raise ValueError(
                f"high_precision_tail is a share of the blocks, from 0 to below 1, not {tail!r}."
            )
        object.__setattr__(self, "high_precision_tail", float(tail))
        if self.reuse_weight_cast and self.force_recompute_fp8_weight_in_bwd:
            raise ValueError(
                "reuse_weight_cast keeps the weight's cast and force_recompute_fp8_weight_in_bwd "
                "drops it. Set one of them."
            )
        layers = tuple(dict(self.layers).items())
        for pattern, config in layers:
            plain = config is None or (isinstance(config, Float8LinearConfig) and not config.layers)
            if not isinstance(pattern, str) or not plain:
                raise ValueError(
                    f"layers[{pattern!r}] must map a name pattern to None, or to a "
                    "Float8LinearConfig that has no layers of its own."
                )
        # A pattern names its layers outright, so the tail of a named recipe does not come along.
        layers = tuple((key, own and replace(own, high_precision_tail=0)) for key, own in layers)
        object.__setattr__(self, "layers", layers)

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
            if derived and E2M1 in (a.format.dtype, b.format.dtype):
                raise ValueError(
                    f"requantize_for_backward would round cast_config_{second} twice, since a cast "
                    "to NVFP4 always rounds. Set requantize_for_backward=False."
                )
            if derived and "free" in (a.format.rule, b.format.rule):
                raise ValueError(
                    f"requantize_for_backward derives cast_config_{second} from the bytes of "
                    f"cast_config_{first}, which loses precision unless scales are powers of two. "
                    "Set round_scales_to_power_of_2=True, or requantize_for_backward=False."
                )

    def _check_four_bits(self) -> None:
        formats = {name: t.format for name, t in self._casts._asdict().items() if t is not None}
        for name, format in formats.items():
            is_tile = format.dtype == E2M1 and 1 not in format.block
            for is_set, field_name, allowed, which in (
                (format.rotated, "hadamard_rotation", name in MATMULS[2], "the operands of dW"),
                (format.stochastic, "stochastic_rounding", name.startswith("grad"), "gradients"),
                (is_tile, "nvfp4_2d", name.startswith("weight"), "weights"),
            ):
                if is_set and not allowed:
                    raise ValueError(f"cast_config_{name} has {field_name}, which is for {which}.")
        for left, right in [pair for pair in MATMULS if pair[0] in formats]:
            a, b = formats[left], formats[right]
            fields = f"cast_config_{left} and cast_config_{right} feed one matmul"
            if (a.dtype == E2M1) != (b.dtype == E2M1):
                raise ValueError(f"{fields}, so cast both to NVFP4, or neither.")
            if a.rotated != b.rotated:
                raise ValueError(f"{fields}, so set hadamard_rotation for both, or for neither.")


_OFF = CastConfig(ScalingType.DISABLED)
HIGH_PRECISION = Float8LinearConfig(_OFF, None, _OFF, None, _OFF)
"""The recipe that casts nothing."""


def travels_as_float8(config: Float8LinearConfig, tensor: str, *, both_casts: bool = True) -> bool:
    """Whether the first cast of `input`, `weight` or `grad_output` is all that a gather must carry.

    `both_casts` says that the second cast is needed too, so that it must follow from the bytes.
    """
    first, second = getattr(config._casts, tensor), getattr(config._casts, SECOND_CASTS[tensor])
    # Tokens are gathered before they are flattened, which leaves no rows for a tile to span.
    if first is None or (tensor != "weight" and first.format.block[0] not in (1, None)):
        return False
    if not both_casts or config.dequantize_for_backward:
        return True
    return second is not None and (config.requantize_for_backward or first.format == second.format)


def casts_to_gather(config: Float8LinearConfig, tensor: str, *, both_casts: bool = True) -> int:
    """How many casts of `input` or `grad_output` a gather carries. 0 is high precision.

    Backward's four-bit cast cannot follow from forward's bytes, but the two are small together.
    """
    if travels_as_float8(config, tensor, both_casts=both_casts):
        return 1
    casts = getattr(config._casts, tensor), getattr(config._casts, SECOND_CASTS[tensor])
    return 2 if all([t is not None and t.format.dtype == E2M1 for t in casts]) else 0  # noqa: C419
