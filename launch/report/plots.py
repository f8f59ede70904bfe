"""The report's plots, as SVG whose labels stay text."""

import io
import math
import warnings
from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from fp8dist.diagnostics.numerics import WEAK_DB, harm
from fp8dist.launch.report.runs import Curve, Results, gap
from fp8dist.text import printable

_WIDTH = 11
_BEST_DB = 2 * WEAK_DB
_MAX_POINTS = 500
_MAX_COLUMNS = 200
_ROW_INCHES = 0.16

# A name may hold dollar signs, which matplotlib would read as a formula.
_STYLE = matplotlib.RcParams({"svg.fonttype": "none", "text.parse_math": False, "font.size": 9})


@matplotlib.rc_context(_STYLE)
def loss_curves(runs: Sequence[Results], baseline: Results | None) -> str:
    """Training losses as lines and validation losses as dots, and their gaps to the baseline."""
    has_gaps = baseline is not None and len(runs) > 1
    figure = Figure((_WIDTH, 3.6 + 0.2 * math.ceil(len(runs) / 3)), layout="constrained")
    panels = figure.subplots(1, 1 + has_gaps, sharex=True, squeeze=False)[0]
    colors = ["black" if run is baseline else f"C{at}" for at, run in enumerate(runs)]
    for run, color in zip(runs, colors, strict=True):
        _draw(panels[0], run.losses["loss"], run.losses["val_loss"], color)
        if baseline is not None and run is not baseline:
            _draw(panels[1], gap(run, baseline, "loss"), gap(run, baseline, "val_loss"), color)
    for axes, label in zip(panels, ("loss", "above the baseline, %"), strict=False):
        axes.set(xlabel="step", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    if has_gaps:
        panels[1].axhline(0, color="black", linewidth=1)
    handles = [Line2D([], [], color=color) for color in colors]
    figure.legend(handles, [run.name for run in runs], loc="outside lower center", ncols=3)
    return _svg(figure)


def _draw(axes: Axes, training: Curve, validation: Curve, color: str) -> None:
    if training:
        # A long run is drawn as means over equal stretches. One NaN leaves a hole in the line.
        stretches = np.array_split(sorted(training.items()), min(len(training), _MAX_POINTS))
        steps, losses = np.array([stretch.mean(0) for stretch in stretches]).T
        axes.plot(steps, losses, color=color, linewidth=1, marker="." if len(steps) < 20 else "")
    axes.plot(list(validation), list(validation.values()), "o", color=color, mec="white", zorder=3)


@matplotlib.rc_context(_STYLE)
def heat_map(run: Results) -> str:
    """Each layer's worst channel at each monitored step."""
    steps = sorted(run.casts)
    names = dict.fromkeys(cast.layer for step in steps for cast in run.casts[step])
    rows = {name: row for row, name in enumerate(names)}
    # Steps share a column only as their minimum, so that no bad one is lost in the drawing.
    stride = math.ceil(len(steps) / _MAX_COLUMNS)
    grid = np.full((len(rows), len(steps[::stride])), np.inf)
    for column, step in enumerate(steps):
        for cast in run.casts[step]:
            is_usual = cast.bits == 4 and not harm(cast)  # of which some channels are always lost
            snr = cast.snr_db if is_usual else cast.worst_channel_snr_db
            at = rows[cast.layer], column // stride
            grid[at] = min(grid[at], -1 if math.isnan(snr) else min(max(snr, 0), _BEST_DB))

    figure = Figure((_WIDTH, 1.5 + _ROW_INCHES * len(rows)), layout="constrained")
    heights = [0.12, _ROW_INCHES * len(rows)]
    bar, axes = figure.subplots(2, 1, height_ratios=heights)
    colors = matplotlib.colormaps["RdYlBu"].with_extremes(under="black", bad="0.85")
    image = axes.imshow(grid, colors, vmin=0, vmax=_BEST_DB, aspect="auto", interpolation="none")
    figure.colorbar(image, bar, location="top", label="SNR of the layer's worst channel, dB")
    axes.set_yticks(range(len(rows)), list(map(printable, rows)))
    ticks = range(0, grid.shape[1], math.ceil(grid.shape[1] / 12))
    axes.set_xticks(ticks, [str(steps[tick * stride]) for tick in ticks])
    axes.tick_params(top=True, labeltop=True)
    axes.set_xlabel("step")
    return _svg(figure)


def _svg(figure: Figure) -> str:
    text = io.StringIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser's fonts draw the text
        figure.savefig(text, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Type"]))
    return "<svg" + text.getvalue().partition("<svg")[2]
