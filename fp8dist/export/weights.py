"""A model's tensors as a server takes them: under the hub's names, and rounded for serving."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fp8dist.export import hub_keys, merging, nvfp4, rotary
from fp8dist.export.check import check_tensors, model_to_load
from fp8dist.export.serving import ExportReport, plan_serving
from fp8dist.export.shards import Shard, gather_stored
from fp8dist.export.unwrap import PlainModel
from fp8dist.kernels import Operand, Quantized
from fp8dist.names import tied_parameters
from fp8dist.text import printable


def serving_weights(model: nn.Module, *, format: str) -> "ServingWeights":
    """The (hub name, tensor) pairs that `export_model` would write, one at a time, on the device.

    Where the format holds a layer's recipe, its bytes and scales are those of the next forward.
    Each rank casts its own shard before the ranks gather, and every rank gets every whole tensor.
    So call this on all ranks after each optimizer step, and have all of them iterate to the end.

    Args:
        model: as for `export_model`. Enabled PEFT adapters are merged into the tensors.
        format: `compressed-tensors` for `rowwise`, `fp8` for `blockwise`, `nvfp4` for that recipe
            and for weights that are frozen so, `bf16` or `float32`.

    Returns:
        An iterator of new tensors, with the server's `quantization_config` and a `report`.

    Raises:
        ValueError: as `export_model` does. That rounding has taken the adapters' change away is
            known only after the last pair.
    """
    weights = ServingWeights(PlainModel(model), format)
    if weights.plan.casts and (others := weights.plan.not_as_trained):
        warnings.warn(
            f"The server will multiply by other values than training does in {len(others)} "
            f"layers, such as {printable(others[0])}. Print the result's `report` for the "
            "cause. compressed-tensors holds the recipe rowwise, fp8 holds blockwise where a "
            "layer's sides are multiples of 128, and nvfp4 holds nvfp4. None holds a merged "
            "adapter exactly.",
            stacklevel=2,
        )
    if unknown := weights.plan.gathered_outside:
        warnings.warn(
            f"A module around this model has FSDP gather {printable(unknown[0])}. If that is in "
            "bf16, the server will multiply by other values than training does. Apply fully_shard "
            "to the model itself too.",
            stacklevel=2,
        )
    return weights


class ServingWeights(Iterator[tuple[str, Tensor]]):
    """Plans from shapes and recipes alone, and reads the model as it is iterated over."""

    def __init__(self, plain: PlainModel, format: str, *, for_servers: bool = True) -> None:
        self.plain = plain
        is_transformers = hub_keys.is_transformers_model(plain.root)
        self.target = target = model_to_load(plain) if is_transformers else None
        """The meta model that transformers would load these tensors into."""
        self.reordered = getattr(target, "config", None) if for_servers else None
        """The config by which `rotary` reorders rows, if it may."""
        # A weight that the loader ties is stored once, under the name that it ties the others to.
        ties = plain.ties if target is None else tied_parameters(target)
        followers = getattr(target, "all_tied_weights_keys", {})
        aliases = {key for group in ties for key in sorted(group, key=followers.__contains__)[1:]}
        keys = [key for key in plain.shapes if key not in aliases]
        self.shapes: dict[str, Tensor] = {}
        """Of a transformers model, a meta tensor for each key of its checkpoints."""
        if target is None:
            conversions = hub_keys.unchanged(plain.root, keys)
        else:
            conversions = hub_keys.to_hub(target, keys, plain.root)
            for conversion in conversions:
                self.shapes |= conversion.apply(plain.shapes.__getitem__)
            check_tensors(target, self.shapes)
            if format.lower() in ("compressed-tensors", "nvfp4"):
                conversions = list(map(hub_keys.for_compressed_tensors, conversions))
        self.plan = plan_serving(plain, target, conversions, format)
        self._in_nvfp4 = nvfp4.SharingScales(plain, self.plan)
        self._kept: list[Tensor] = []
        self.groups = self._read_all(conversions)
        """The same tensors, each together with its scale."""
        self._pairs = itertools.chain.from_iterable(map(dict.items, self.groups))

    def __next__(self) -> tuple[str, Tensor]:
        return next(self._pairs)

    @property
    def quantization_config(self) -> dict[str, Any] | None:
        """The entry of config.json that a server needs for these tensors, if any is float8."""
        return self.plan.quantization_config if self.plan.casts else None

    @property
    def report(self) -> ExportReport:
        """Which layers are sent as trained, cast afresh or left in bf16. Print it."""
        return self.plan.report

    def _read_all(self, conversions: list[hub_keys.Conversion]) -> Iterator[dict[str, Tensor]]:
        for conversion in conversions:
            groups = self._convert(conversion)[::-1]
            while groups:  # so that each is freed as soon as its reader lets go of it
                yield groups.pop()
        self.report.adapter_lost = merging.check_merge(self._kept, self.report.format)

    @torch.no_grad()
    def _convert(self, conversion: hub_keys.Conversion) -> list[dict[str, Tensor]]:
        source = next(iter(conversion.sources))
        stored = {key: self._read(key, source) for key in conversion.sources}
        casts = {key: q for key, q in stored.items() if isinstance(q, Quantized)}
        tensors = conversion.apply(lambda key: stored[key].data)
        groups = [{key: tensor} for key, tensor in tensors.items()]
        if casts and self.report.format == "nvfp4":
            groups = [nvfp4.stored_tensors(key, casts[source]) for key in tensors]
        elif casts:
            # The rules cut a stack into matrices, and so its grid of scales into theirs.
            scales = conversion.apply(lambda key: self.plan.scales(source, casts[key]))
            groups = [self.plan.with_scales(key, tensors[key], scales[key]) for key in tensors]
        return [{key: _dense(tensor) for key, tensor in group.items()} for group in groups]

    def _read(self, key: str, source: str) -> Operand:
        """The whole tensor, stored in the way of the tensor `source`."""
        shard = self.plain.shard(key)
        stored = self._round(shard, source)
        if self.plain.is_merged(key) and shard.local.is_floating_point():
            base = self.plain.shard(key, adapted=False)
            if base.spans == shard.spans and self.report.format != "float32":
                before = self._round(base, source)
                self._kept.append(merging.kept_share(base, shard, before, stored))
        config = self.reordered
        if rotary.is_reordered(config, key.rpartition(".")[0]):  # which moves rows between blocks
            shard = Shard.of(rotary.interleaved(config, key, shard.whole()))
            stored = self._round(shard, source)
        return gather_stored(stored, shard.spans)

    def _round(self, shard: Shard, source: str) -> Operand:
        if (format := self.plan.cast_of(source)) is None:
            return shard.values.to(self.plan.dtype_of(source, shard.local), copy=True)
        shard = self.plan.as_forward_casts(source, shard)
        if format.outer_block is not None:
            return self._in_nvfp4.cast(shard, source.rpartition(".")[0])
        return shard.cast(format)


def _dense(tensor: Tensor) -> Tensor:
    """`contiguous` leaves a dim of size 1 any stride, on which a view as bytes would fail."""
    return tensor.contiguous().view(-1).view(tensor.shape)
