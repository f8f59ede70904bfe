"""Which layers rounding harms, and the lines of a recipe file that would spare them."""

import glob
import math
from dataclasses import dataclass

import yaml

from fp8dist.diagnostics.numerics import LOST_DB, CastFigures, harm, module_of, worst_by_layer
from fp8dist.launch.report.runs import Results

_BLOCK = 128


@dataclass(frozen=True)
class Finding:
    """A layer at its worst."""

    cast: CastFigures
    step: int
    remedy: str | None
    """A recipe's name, or `none` to leave the layer out. `None` if the layer is sound."""


def findings(run: Results) -> list[Finding]:
    """One for each layer, the worst first."""
    # Once one value is NaN, all that follows is. That says nothing about those layers.
    steps = {
        cast: step
        for step, casts in run.casts.items()
        for cast in casts
        if step not in run.non_finite and not math.isnan(cast.snr_db)
    }
    # By module, since both weights of experts share a recipe.
    weak: dict[str, list[CastFigures]] = {}
    for cast in steps:
        if harm(cast):
            weak.setdefault(module_of(cast.layer), []).append(cast)
    return [
        Finding(cast, steps[cast], _remedy(weak[module_of(layer)]) if harm(cast) else None)
        for layer, cast in worst_by_layer(steps).items()
    ]


def _remedy(weak: list[CastFigures]) -> str:
    """The cheapest change that answers all of a layer's weak casts."""
    if any(cast.bits == 4 for cast in weak):  # an nvfp4 export cannot hold a float8 layer
        return "none"
    recipe = weak[0].recipe
    is_coarse = recipe not in ("blockwise", "mxfp8", "custom")
    if not recipe.startswith("rowwise") and all(map(_needs_row_scales, weak)):
        return "rowwise"
    if recipe == "rowwise" and all(cast.operand.endswith("_for_grad_weight") for cast in weak):
        return "rowwise_with_gw_hp"
    # Blocks confine an outlier to its neighbours. They still lose as much, so that must be mild.
    if is_coarse and all(
        cast.weak_channels > _BLOCK and cast.worst_channel_snr_db > LOST_DB for cast in weak
    ):
        return "blockwise"
    return "none"


def _needs_row_scales(cast: CastFigures) -> bool:
    """Those save a weight's small rows and an input's small tokens, and they never clip."""
    lost_tokens = cast.operand == "input" and not cast.weak_channels
    return cast.operand == "weight" or lost_tokens or cast.clipped > 0


def recipe_lines(run: Results, found: list[Finding]) -> str:
    """YAML that applies the remedies, or nothing if there are none."""
    layers = {glob.escape(module_of(f.cast.layer)): f.remedy for f in found if f.remedy is not None}
    if not layers:
        return ""
    is_plain = all(name.isprintable() for name in layers)  # or YAML writes its own escapes
    lines = yaml.safe_dump({"layers": layers}, sort_keys=False, allow_unicode=is_plain)
    recipe = run.keys.get("float8.recipe", "").lower()
    if recipe in {finding.cast.recipe for finding in found}:  # a name, and not a file
        use = "# Save this as a file, and name it in float8.recipe with a new output_dir."
        return f"{use}\nextends: {recipe}\n{lines}"
    return f"# Put these first under `layers` in the run's recipe file.\n{lines}"
