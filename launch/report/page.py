"""A short table for the terminal, and one page that needs no other file."""

import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jinja2

from fp8dist import text
from fp8dist.diagnostics.numerics import FEW_LOST, HEADINGS, LOST_DB, WEAK_DB, cells
from fp8dist.launch.job import JobError
from fp8dist.launch.job.disk import replace_text
from fp8dist.launch.report import plots
from fp8dist.launch.report.advice import findings, recipe_lines
from fp8dist.launch.report.runs import EXPERT_FIGURES, Curve, Results, differences, gap, load_runs

Table = list[tuple[str, ...]]
"""The first row holds the headings."""

_PRINTED_LAYERS = 5
_LISTED_LAYERS = 15
_AVERAGED_STEPS = 20


class _Layers(NamedTuple):
    """The part of the report on one monitored run."""

    run: Results
    verdict: str
    worst: Table
    lines: str
    has_four_bits: bool


def report(folders: Sequence[Path], baseline_folder: Path | None, out: Path) -> str:
    """Writes the page, and returns the text to print."""
    runs, baseline = load_runs(folders, baseline_folder)
    summary, notes = _summary(runs, baseline), [*map(text.printable, _notes(runs, baseline))]
    experts, validation = _experts(runs), _validation(runs)
    monitored = [_layers(run) for run in runs if run.casts]
    template = Path(__file__).with_name("page.html").read_text()
    page = jinja2.Template(template, autoescape=True, undefined=jinja2.StrictUndefined).render(
        printable=text.printable,
        summary=summary,
        experts=experts,
        validation=validation,
        notes=notes,
        averaged=_AVERAGED_STEPS,
        weak_db=WEAK_DB,
        lost_db=LOST_DB,
        few_lost=FEW_LOST,
        curves=any(run.losses["loss"] for run in runs) and plots.loss_curves(runs, baseline),
        monitored=[(part, plots.heat_map(part.run)) for part in monitored],
    )
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        replace_text(out, page)
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", "it names no file")
        raise JobError(f"Could not write {out}: {cause}. Choose another --out.") from None

    paragraphs = [*map(text.table, filter(None, (summary, validation, experts))), "\n".join(notes)]
    for run, verdict, worst, lines, _ in monitored:
        paragraphs.append(f"{run.name}: {verdict}\n{text.table(worst[: 1 + _PRINTED_LAYERS])}")
        is_short = lines.count("\n") <= _LISTED_LAYERS
        paragraphs.append(lines.strip() if is_short else "The page has the recipe's lines.")
    return "\n\n".join([*filter(None, paragraphs), text.printable(f"Wrote {out}")])


def _summary(runs: list[Results], baseline: Results | None) -> Table:
    rows: Table = [("run", "recipe", "steps", "loss", "gap", "validation", "gap")]
    for run in runs:
        row = [run.name, run.recipe, str(max([*run.losses["loss"], *run.casts], default="-"))]
        for kind, count in (("loss", _AVERAGED_STEPS), ("val_loss", 1)):
            row.append(_mean_of_last(run.losses[kind], count, "{:.4f}"))
            gaps = {} if baseline is None else gap(run, baseline, kind)
            row.append("baseline" if run is baseline else _mean_of_last(gaps, count, "{:+.2f}%"))
        rows.append(tuple(row))
    return rows


def _validation(runs: list[Results]) -> Table:
    """Where each job's validation loss began, its lowest since, and the checkpoint that is best."""
    rows: Table = []
    for run in (run for run in runs if run.keys):
        curve = {
            step: loss for step, loss in run.losses["val_loss"].items() if not math.isnan(loss)
        }
        if lowest := min(curve.keys() - {0}, key=lambda step: (curve[step], -step), default=0):
            step, best = next(iter(run.checkpoints.items()), (None, None))
            first, kept = (f"{curve[at]:.4f}" if at in curve else "-" for at in (0, step))
            name = best.name if best else "-"
            rows.append((run.name, name, kept, first, f"{curve[lowest]:.4f}", str(lowest)))
    headings = ("run", "best checkpoint", "its validation", "at step 0", "lowest", "at step")
    return [headings, *rows] if rows else []


def _experts(runs: list[Results]) -> Table:
    """How evenly each mixture's experts were loaded of late. Without a mixture it is empty."""
    rows: Table = []
    for run in (run for run in runs if run.experts):
        curves = ((run.experts.get(kind, {}), form) for kind, form in EXPERT_FIGURES.items())
        rows.append((run.name, *(_mean_of_last(c, _AVERAGED_STEPS, form) for c, form in curves)))
    return [("run", *(kind.replace("_", " ") for kind in EXPERT_FIGURES)), *rows] if rows else []


def _mean_of_last(curve: Curve, count: int, form: str) -> str:
    last = [curve[step] for step in sorted(curve)[-count:]]
    if not last:
        return "-"
    # A skipped step has its own note, and should not hide the steps around it.
    finite = list(filter(math.isfinite, last))
    return "not finite" if math.isnan(last[-1]) else form.format(statistics.fmean(finite))


def _notes(runs: list[Results], baseline: Results | None) -> Iterator[str]:
    if baseline is None:
        yield "There is no baseline. Add a run with float8.recipe=none, or name one in --baseline."
    for run in runs:
        if baseline is not None and (keys := differences(run, baseline)):
            yield (
                f"{run.name}: it differs from the baseline in {', '.join(keys)}, so its gap is "
                "not the recipe's alone."
            )
        failed = {step for step, loss in run.losses["loss"].items() if math.isnan(loss)}
        if failed := failed | run.non_finite.keys():
            first = min(failed)
            others = f", the first of {len(failed)}" if len(failed) > 1 else ""
            cause = run.non_finite.get(first, "")
            yield f"{run.name}: step {first} was not finite{others}. {cause}".strip()
        if not run.casts and run is not baseline and run.recipe != "none":
            yield f"{run.name}: set log.numerics_every to see its layers."


def _layers(run: Results) -> _Layers:
    found = findings(run)
    weak = sum(finding.remedy is not None for finding in found)
    verdict = f"{weak} of {len(found)} layers had a weak cast."
    worst: Table = [(*HEADINGS, "step", "move to")]
    worst += [(*cells(f.cast), str(f.step), f.remedy or "-") for f in found[:_LISTED_LAYERS]]
    if not found:
        verdict = "No monitored step was finite."
    return _Layers(
        run, verdict, worst, recipe_lines(run, found), any(f.cast.bits == 4 for f in found)
    )
