"""The numerics monitor. It hangs a probe on each cast of each layer, for the length of a block."""

import functools
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fp8dist import compat, text
from fp8dist.config import SECOND_CASTS, Casts, recipe_name
from fp8dist.diagnostics import numerics
from fp8dist.diagnostics.numerics import CastFigures, NonFinite
from fp8dist.diagnostics.tally import Tally, combine
from fp8dist.kernels import Operand, Quantized
from fp8dist.names import unwrapped
from fp8dist.runtime import weights_of
from fp8dist.runtime.model import weights_under
from fp8dist.scaling.spans import Spans
from fp8dist.weights import WeightState

_Key = tuple[str, str]
"""A layer's name and one of its operands."""

_SHOWN_LAYERS = 10
_NOT_COMPILED = (
    "The monitor cannot see casts inside a compiled graph, and running one eagerly would change "
    "its results. Monitor a run without torch.compile."
)
_NOT_REPLAYED = "Monitor a step that runs eagerly, outside any CUDA graph."


@dataclass
class Numerics:
    """What `monitor_numerics` found. It is filled in as the block ends, the same on every rank."""

    casts: list[CastFigures] = field(default_factory=list)
    first_non_finite: NonFinite | None = None
    _is_writer: bool = field(default=False, repr=False, compare=False)

    def save(self, folder: str | os.PathLike[str], step: int) -> None:
        """Adds a line to the folder's numerics.jsonl, for `fp8dist report`. Only rank 0 writes."""
        if self._is_writer:
            Path(folder).mkdir(parents=True, exist_ok=True)
            with Path(folder, numerics.FILE).open("a") as file:
                file.write(numerics.to_line(step, self.casts, self.first_non_finite))

    def __str__(self) -> str:
        worst = list(numerics.worst_by_layer(self.casts).values())[:_SHOWN_LAYERS]
        table = text.table([numerics.HEADINGS, *map(numerics.cells, worst)])
        return f"{table}\n{self.first_non_finite or ''}".rstrip()


@contextmanager
def monitor_numerics(
    model: nn.Module, *, enabled: bool = True, group: dist.ProcessGroup | None = None
) -> Iterator[Numerics]:
    """Measures every cast that `model` makes inside the block, and changes none of them.

    Put one step's forward and backward passes in the block, on every rank.

    Args:
        enabled: if false, nothing is measured or saved. It must be the same on every rank.
        group: the ranks whose figures are combined. The default is all of them.
    """
    found = Numerics()
    if not enabled:
        yield found
        return
    layers = _layers(model)
    watch = _Watch(layers)
    for name, layer in layers.items():
        probes = {op: functools.partial(watch.see, (name, op)) for op in _operands(layer)}
        if "grad_output" in probes:  # a layer whose input needs no gradient makes only this cast
            probes.setdefault("grad_output_for_grad_weight", probes["grad_output"])
        layer.probes.update(probes)
    try:
        yield found
    finally:
        watch.is_open = False
        for layer in layers.values():
            layer.probes.clear()
    group = group or (dist.group.WORLD if dist.is_initialized() else None)
    found.casts, found.first_non_finite = _conclude(watch, group)
    found._is_writer = group is None or group.rank() == 0


class _Watch:
    """What this rank has seen."""

    def __init__(self, layers: dict[str, WeightState]) -> None:
        self.layers = layers
        self.is_open = True
        self.tallies: dict[_Key, Tally] = {}
        self.in_four_bits: set[_Key] = set()
        self.events: list[tuple[_Key, Tensor]] = []
        """Each cast in turn, and whether its source was finite. Asking at once stalls a GPU."""

    @compat.never_compiled
    def see(self, key: _Key, source: Operand, q: Quantized, spans: Spans) -> None:
        if not self.is_open:  # a backward pass that came after the block
            return
        compat.refuse_capture("The monitor keeps its tallies in Python", _NOT_REPLAYED)
        # Selective checkpointing replays ops by their count, so it must not meet these.
        with compat.without_dispatch_modes(), torch.inference_mode(False), torch.no_grad():
            dim = -2 if key[1].startswith("weight") else -1
            is_padded = numerics.module_of(key[0]) != key[0] and dim == -1
            if key not in self.tallies:
                channels = spans[dim].size if spans[dim].axes else q.shape[dim]
                self.tallies[key] = Tally(channels or 1, q.data.device)
                self.in_four_bits |= {key} if q.outer is not None else set()
            self.events.append((key, self.tallies[key].add(source, q, spans, dim, is_padded)))

    def summary(self) -> "_Summary":
        finite = torch.stack([flag for _, flag in self.events]).tolist() if self.events else []
        turn = finite.index(False) if False in finite else None
        return _Summary(
            {name: _recipe(layer) for name, layer in self.layers.items()},
            {key: tally.channels for key, tally in self.tallies.items()},
            None if turn is None else (turn, self.events[turn][0]),
            self.in_four_bits,
        )


class _Summary(NamedTuple):
    """What ranks must know of each other. Pipeline stages and experts differ in their casts."""

    recipes: dict[str, str]
    channels: dict[_Key, int]
    non_finite: tuple[int, _Key] | None
    """The turn and the key of the first cast whose source was not finite."""
    in_four_bits: set[_Key]


def _layers(model: nn.Module) -> dict[str, WeightState]:
    layers = {}
    for path, module in model.named_modules():
        name = unwrapped(path)
        if compat.is_compiled(module) and any(weights_under(module.modules())):
            raise ValueError(f"{name or 'The model'} is compiled. {_NOT_COMPILED}")
        for key, weight in weights_of(module).items():
            if weight.probes:
                raise ValueError("The model is being monitored already. Use one block at a time.")
            if _operands(weight) or weight.frozen_as:  # experts in high precision have neither
                layers[name if key == "weight" else f"{name}[{key}]"] = weight
    return layers


def _recipe(layer: WeightState) -> str:
    """Empty for a layer that is frozen in NVFP4, which casts nothing."""
    return "" if layer.frozen_as else recipe_name(layer.config)


def _operands(layer: WeightState) -> list[str]:
    """The layer's casts, without those that only repeat a tensor's first."""
    casts = layer.config._casts
    formats = {name: target.format for name, target in casts._asdict().items() if target}
    repeats = [b for a, b in SECOND_CASTS.items() if formats.get(a) == formats.get(b)]
    return [name for name in formats if name not in repeats]


def _conclude(
    watch: _Watch, group: dist.ProcessGroup | None
) -> tuple[list[CastFigures], NonFinite | None]:
    summaries = [watch.summary()] * (1 if group is None else group.size())
    if len(summaries) > 1:
        dist.all_gather_object(summaries, summaries[0], group=group)
    recipes = {name: recipe for summary in summaries for name, recipe in summary.recipes.items()}
    channels = {key: count for summary in summaries for key, count in summary.channels.items()}
    _check(summaries, recipes, channels)
    keys = [(name, op) for name in recipes for op in Casts._fields if (name, op) in channels]
    device = _device(watch)
    tallies = [watch.tallies.get(key) or Tally(channels[key], device) for key in keys]
    if tallies and group is not None and group.size() > 1:
        combine(tallies, group)
    in_four_bits = {key for summary in summaries for key in summary.in_four_bits}
    casts = [
        tally.figures(name, recipes[name], operand, 4 if (name, operand) in in_four_bits else 8)
        for (name, operand), tally in zip(keys, tallies, strict=True)
    ]
    ranks = [0] if group is None else dist.get_process_group_ranks(group)
    return casts, _first_non_finite(dict(zip(ranks, summaries, strict=True)))


def _check(summaries: list[_Summary], recipes: dict[str, str], channels: dict[_Key, int]) -> None:
    if not recipes:
        raise ValueError("The model has no float8 layer. Call convert_to_float8_training first.")
    for summary in summaries:
        if clash := [key[0] for key, count in summary.channels.items() if count != channels[key]]:
            raise ValueError(
                f"The ranks hold different layers under the name '{clash[0]}'. Give each pipeline "
                "stage's layers their names in the whole model, or pass the stage's ranks as group."
            )
    # FSDP casts a weight outside the graph, so that proves nothing about its layer.
    ran = {name for name, operand in channels if operand != "weight"}
    if not ran and any(recipes.values()):
        raise ValueError(
            "The monitor saw no float8 layer run. Put the forward and backward passes inside its "
            f"block. If they are: {_NOT_COMPILED} Nor can it see a replay. {_NOT_REPLAYED}"
        )
    if unseen := [name for name in recipes if recipes[name] and name not in ran]:
        warnings.warn(
            f"{len(unseen)} float8 layers, such as {unseen[0]}, did not run or ran compiled, or "
            "in a CUDA graph, so the monitor has no figures for their inputs and gradients.",
            stacklevel=5,
        )


def _device(watch: _Watch) -> torch.device:
    for tally in watch.tallies.values():
        return tally.sums.device
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def _first_non_finite(summaries: dict[int, _Summary]) -> NonFinite | None:
    # Ranks with the same layers cast in the same order, so the earliest turn is the source.
    stages: dict[tuple[str, ...], list[tuple[int, int, _Key]]] = {}
    for rank, (recipes, _, non_finite, _) in summaries.items():
        if non_finite is not None:
            stages.setdefault(tuple(recipes), []).append((non_finite[0], rank, non_finite[1]))
    firsts = [NonFinite(*key, rank) for _, rank, key in map(min, stages.values())]
    # Between pipeline stages, activations flow to later ranks, and only then gradients flow back.
    forward = [first for first in firsts if not first.operand.startswith("grad_output")]
    return next(iter(forward or reversed(firsts)), None)
