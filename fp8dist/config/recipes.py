"""From what users call a recipe to its config, and back to a name."""

import os
from pathlib import Path

from fp8dist.config import recipe_file
from fp8dist.config.linear import Float8LinearConfig
from fp8dist.config.recipe_file import Float8LinearRecipeName, recipe_names

Recipe = Float8LinearConfig | Float8LinearRecipeName | str | os.PathLike[str]

named_recipe = Float8LinearConfig.from_recipe_name


def load_recipe(recipe: Recipe) -> Float8LinearConfig:
    """The config that a recipe name, the path of a YAML file or a config stands for."""
    if isinstance(recipe, Float8LinearConfig):
        return recipe
    if isinstance(recipe, Float8LinearRecipeName):
        return named_recipe(recipe)
    if not isinstance(recipe, str | os.PathLike):
        raise TypeError(
            "A recipe is a name, a YAML path or an fp8dist.Float8LinearConfig, "
            f"not {type(recipe).__module__}.{type(recipe).__name__}."
        )
    path = Path(recipe)
    if str(recipe).lower() in recipe_names() or not (path.suffix or path.expanduser().is_file()):
        return named_recipe(str(recipe))
    return recipe_file.read(Float8LinearConfig, path)


def recipe_name(config: Float8LinearConfig) -> str:
    """The name of the shipped recipe that casts as `config` does, or `custom`."""
    for name in recipe_names():
        named = named_recipe(name)
        same = named.requantize_for_backward == config.requantize_for_backward
        if same and named._casts == config._casts:
            return name
    return "custom"
