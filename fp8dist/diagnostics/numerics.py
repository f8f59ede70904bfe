"""What the monitor found, and the file that holds it. Reading one needs no torch."""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from typing import Any

FILE = "numerics.jsonl"

WEAK_DB = 15.0
"""Rounding alone leaves at least 19 dB, even in e5m2. Less means underflow or clipping."""
LOST_DB = 3.0
"""Under this, the error holds half of a channel's power. Only that is weak in four bits, where any
channel that is a few times smaller than the others in its block lies below `WEAK_DB`."""
FEW_LOST = 0.1
"""Four bits lose a few channels in most layers of a sound model, so this share is no harm."""
_NEARLY_ALL = 0.9
"""The harmless tail of a saturated activation can be over half of its values."""


@dataclass(frozen=True)
class CastFigures:
    """One operand of one layer, over all ranks and micro-batches. Shares run from 0 to 1."""

    layer: str
    """A module's name. For experts, that of the weight follows: `mlp.experts[down_proj]`."""
    recipe: str
    operand: str
    """As in a recipe's `cast_config_*` fields, such as `input` or `input_for_grad_weight`."""
    amax: float
    flushed: float
    clipped: float
    non_finite: float
    snr_db: float
    worst_channel_snr_db: float
    worst_channel: int
    """A feature of an input or a gradient, or a row of a weight."""
    weak_channels: int
    """How many lie below `WEAK_DB`, or in four bits below `LOST_DB`."""
    channels: int
    bits: int = 8


@dataclass(frozen=True)
class NonFinite:
    """The first tensor that held a NaN or an inf before its cast."""

    layer: str
    operand: str
    rank: int

    def __str__(self) -> str:
        return (
            f"The first value that was not finite was in the {self.operand} of "
            f"{self.layer or 'the layer'}, on rank {self.rank}."
        )


def module_of(layer: str) -> str:
    """The name by which a recipe knows a layer."""
    return re.sub(r"\[(gate_up|up|down)_proj\]$", "", layer)


def to_line(step: int, casts: Iterable[CastFigures], first: NonFinite | None) -> str:
    """One step as a line of JSON, which has no NaN or inf: those become "nan" and "inf"."""
    rows = [{key: _plain(value) for key, value in asdict(cast).items()} for cast in casts]
    record = {"step": step, "first_non_finite": first and asdict(first), "casts": rows}
    return json.dumps(record) + "\n"


def from_record(record: dict[str, Any]) -> tuple[list[CastFigures], NonFinite | None]:
    """Undoes `to_line`, once the line is parsed."""
    casts = [_typed(CastFigures, {"bits": 8, **row}) for row in record["casts"]]
    first = record["first_non_finite"]
    return casts, None if first is None else _typed(NonFinite, first)


def harm(cast: CastFigures) -> float:
    """The share of weak channels, or that of flushed values if nearly all of an input is lost.

    One huge token holds nearly all the power of every channel, so no channel shows that the other
    tokens were flushed. In a gradient, that token would outweigh the others anyway.
    """
    lost_tokens = cast.operand.startswith("input") and cast.flushed > _NEARLY_ALL
    weak = cast.weak_channels / max(cast.channels, 1)
    is_usual = cast.bits == 4 and weak <= FEW_LOST
    return max(0 if is_usual else weak, cast.flushed if lost_tokens else 0)


def worst_by_layer(casts: Iterable[CastFigures]) -> dict[str, CastFigures]:
    """Each layer's worst cast, the worst layer first."""
    worst: dict[str, CastFigures] = {}
    for cast in sorted(casts, key=_health):
        worst.setdefault(cast.layer, cast)
    return worst


def _health(cast: CastFigures) -> tuple[bool, float, float]:
    # A channel that is lost has 0 dB whatever else happened, so their number comes first.
    if math.isnan(cast.worst_channel_snr_db):
        return False, 0, 0
    return True, -harm(cast), cast.worst_channel_snr_db


HEADINGS = (
    *("layer", "operand", "amax", "flushed", "clipped"),
    *("SNR, dB", "worst channel, dB", "weak channels"),
)


def cells(cast: CastFigures) -> tuple[str, ...]:
    """A row under `HEADINGS`."""
    return (
        cast.layer,
        cast.operand,
        f"{cast.amax:.3g}",
        f"{cast.flushed:.2%}",
        f"{cast.clipped:.2%}",
        f"{cast.snr_db:.1f}",
        f"{cast.worst_channel_snr_db:.1f} (#{cast.worst_channel})",
        f"{cast.weak_channels} of {cast.channels}",
    )


def _plain(value: Any) -> Any:
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _typed(kind: Any, row: dict[str, Any]) -> Any:
    return kind(*(field.type(row[field.name]) for field in fields(kind)))  # type: ignore[operator]
