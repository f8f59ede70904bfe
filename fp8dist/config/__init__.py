"""What to cast, and how."""

from fp8dist.config.casts import (
    DTYPE_NAMES,
    MATMULS,
    SECOND_CASTS,
    CastConfig,
    Casts,
    Float8GemmConfig,
    ScalingGranularity,
    ScalingType,
    cast_format,
    native_dtype,
)
from fp8dist.config.linear import (
    HIGH_PRECISION,
    Float8LinearConfig,
    casts_to_gather,
    travels_as_float8,
)
from fp8dist.config.recipe_file import Float8LinearRecipeName, recipe_names
from fp8dist.config.recipes import Recipe, load_recipe, named_recipe, recipe_name
