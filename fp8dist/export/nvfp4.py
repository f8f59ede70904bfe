"""compressed-tensors' `nvfp4-pack-quantized`: four-bit weights, for activations in 16 bits."""

import warnings

import torch
from torch import Tensor

from fp8dist import kernels
from fp8dist.export.fused import first_of_fused
from fp8dist.export.serving import ServingPlan
from fp8dist.export.shards import Shard
from fp8dist.export.unwrap import PlainModel
from fp8dist.kernels import Format, Quantized
from fp8dist.kernels.cast.nvfp4.reference import outer_scale
from fp8dist.kernels.packing import E2M1_MAX, pack
from fp8dist.kernels.quantized import FOUR_OVER_SIX
from fp8dist.scaling import dynamic
from fp8dist.text import printable
from fp8dist.weights.frozen import FrozenWeight, frozen_shard


class SharingScales:
    """Casts the layers that a server fuses under one outer scale, since it keeps only one.

    That is the largest of their own. Those are powers of two, so the others' block scales only
    change their exponents, and no value changes unless its scale leaves e4m3's range.
    """

    def __init__(self, plain: PlainModel, plan: ServingPlan) -> None:
        self.plain, self.plan = plain, plan
        self._sets: dict[str, list[str]] = {}
        for name in plan.casts:
            self._sets.setdefault(first_of_fused(name), []).append(name)
        self._outers: dict[str, Tensor] = {}

    def cast(self, shard: Shard, name: str) -> Quantized:
        """This rank's part of the weight of a layer."""
        if (first := first_of_fused(name)) not in self._outers:
            self._outers[first] = torch.stack([*map(self._own_outer, self._sets[first])])
        outers, format = self._outers[first], self.plan.casts[name]
        is_trained, is_own = name in self.plan.report.as_trained, outers.min() == outers.max()
        if is_trained and is_own and isinstance(shard.local, FrozenWeight):
            return shard.cast(format)
        q = shard.cast(format, _amax_that_gives(outers.amax(0), format))
        weight = self.plain.layers[name].get_parameter("weight")
        is_frozen = format == FOUR_OVER_SIX or frozen_shard(weight) is not None
        if is_trained and (is_frozen or not is_own):
            trained = shard.values if is_frozen else kernels.dequantize(shard.cast(format))
            if _largest(kernels.dequantize(q) - trained, shard) > 0:
                self._report_as_changed(name)
        return q

    def _own_outer(self, name: str) -> Tensor:
        key = f"{name}.weight"
        shard = self.plan.as_forward_casts(key, self.plain.shard(key))
        if name in self.plan.report.as_trained and isinstance(shard.local, FrozenWeight):
            assert shard.local._outer is not None
            return shard.local._outer
        return outer_scale(_largest(shard.values, shard), self.plan.casts[name])

    def _report_as_changed(self, name: str) -> None:
        self.plan.report.as_trained.remove(name)
        self.plan.report.cast_afresh.append(name)
        warnings.warn(
            f"The server will multiply by other values than training does in {printable(name)}, "
            "which the export's global scale cannot hold. It is rounded again.",
            stacklevel=1,
        )


def _amax_that_gives(outer: Tensor, format: Format) -> Tensor:
    top = 4 if format.rule == "four_over_six" else E2M1_MAX
    return outer * (top * torch.finfo(torch.float8_e4m3fn).max)


def _largest(values: Tensor, shard: Shard) -> Tensor:
    """The amax of a whole matrix, of which `values` lies where `shard` does."""
    groups = [group for span in shard.spans for group in span.groups()]
    return dynamic.all_reduce_amax([kernels.amax(values, (None, None), (0, 0))], groups)[0]


def stored_tensors(key: str, q: Quantized) -> dict[str, Tensor]:
    """What the format holds of a whole weight, which a gather has left unpacked."""
    assert q.outer is not None
    scale = q.scale.repeat_interleave(q.block[0] or 1, 0)[: q.shape[0]]  # a tile's, for each row
    return {
        f"{key}_packed": pack(q.data, 1)[0],
        f"{key}_scale": scale.to(torch.float8_e4m3fn),
        f"{key}_global_scale": q.outer.reciprocal().view(1),
    }
