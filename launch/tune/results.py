"""What a tuning leaves: a table, a plot and a recipe file."""

import dataclasses
import glob
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml
from matplotlib.figure import Figure

from fp8dist.config import Float8LinearConfig, named_recipe, recipe_names
from fp8dist.launch.tune.harm import Gap
from fp8dist.launch.tune.ranking import Ranking

_WORST_SHOWN = 5


class Row(NamedTuple):
    """One choice of the layers that stay in high precision."""

    share: float
    layers: int
    predicted: float
    gap: Gap

    def __str__(self) -> str:
        share, layers, predicted, gap = self
        return (
            f"  {share:5.1f}%  {layers:6}      {predicted:9.5f}   {gap.kl:8.5f}"
            f"     {gap.percent(predicted):9.2f}   {gap.percent(gap.kl):5.2f}"
            f"   {gap.percent(gap.loss):+.2f} ± {gap.percent(gap.loss_error):.2f}"
        )


def table(ranking: Ranking, gaps: Mapping[int, Gap], chosen: int, tail: Row | None) -> str:
    """The worst layers, and a row for each count that was measured, and for the recipe's tail."""
    lines = ["The recipe harms these most, for their work:"]
    for unit in ranking.units[:_WORST_SHOWN]:
        names = ", ".join([unit.layers[0], *(name.rpartition(".")[2] for name in unit.layers[1:])])
        harm = unit.harm / (ranking.predicted[0] or 1)
        lines.append(f"  {names}: {harm:.1%} of the harm, {unit.share:.1f}% of the work")
    lines += [
        f"\nOn held-out text, whose loss is {gaps[0].baseline:.4f} in high precision:",
        "  high precision      KL divergence, nats      gap, % of the loss",
        "  work    layers      predicted   measured     predicted   by KL   by the loss",
    ]
    for count, gap in sorted(gaps.items()):
        row = Row(
            ranking.shares[count], len(ranking.left_out(count)), ranking.predicted[count], gap
        )
        lines.append(str(row) + "  <- chosen" * (count == chosen))
    if tail is not None:
        lines += ["The choice replaces the recipe's high_precision_tail, which gives:", str(tail)]
    return "\n".join(lines)


def plot(
    path: Path, ranking: Ranking, gaps: Mapping[int, Gap], chosen: int, tail: Row | None
) -> None:
    """The gap against the share of the work in high precision."""
    figure = Figure((7, 4), layout="constrained")
    axes, percent = figure.subplots(), gaps[0].percent
    shares = [ranking.shares[count] for count in gaps]
    axes.plot(ranking.shares, [percent(kl) for kl in ranking.predicted], label="predicted")
    axes.plot(shares, [percent(gap.kl) for gap in gaps.values()], "o", label="measured, by KL")
    axes.errorbar(
        shares,
        [percent(gap.loss) for gap in gaps.values()],
        [percent(gap.loss_error) for gap in gaps.values()],
        fmt="x",
        label="measured, by the loss",
    )
    if tail is not None:
        axes.plot(tail.share, percent(tail.gap.kl), "s", label="high_precision_tail, by KL")
    axes.axvline(ranking.shares[chosen], color="black", linestyle=":", label="chosen")
    axes.set(xlabel="matmul work in high precision, %", ylabel="gap, % of the loss")
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=100)


def recipe_text(config: Float8LinearConfig, left_out: Sequence[str]) -> str:
    """The file of a recipe that is `config`, but for the layers `left_out`."""
    general = dataclasses.replace(config, layers=())
    fields = yaml.safe_load(config.to_yaml())
    # The first pattern that matches a layer decides.
    layers = dict.fromkeys(map(glob.escape, left_out), "none")
    layers |= {name: own for name, own in fields.pop("layers").items() if name not in layers}
    for name in recipe_names():
        named, tail = named_recipe(name), config.high_precision_tail
        if dataclasses.replace(named, high_precision_tail=tail) == general:
            fields = {"extends": name} | ({} if named == general else {"high_precision_tail": tail})
    text = yaml.safe_dump({**fields, "layers": layers}, sort_keys=False)
    return f"# From `fp8dist tune`. The layers that rounding harms most come first.\n{text}"
