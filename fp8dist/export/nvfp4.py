"""compressed-tensors' `nvfp4-pack-quantized`: four-bit weights, for activations in 16 bits."""

import torch
from torch import Tensor

from fp8dist import kernels
from fp8dist.export.fused import first_of_fused
from fp8dist.export.serving import ServingPlan
from fp8dist.export.shards import Shard
from fp8dist.export.unwrap import PlainModel
from fp8dist.kernels import Quantized, Target
from fp8dist.kernels.packing import pack
from fp8dist.scaling import dynamic
from fp8dist.tensor.float8_tensor import quantized
from fp8dist.weights import packed
from fp8dist.weights.frozen import FrozenWeight


class SharingScales:
    """Casts the layers that a server fuses under one outer scale, since it keeps only one."""

    def __init__(self, plain: PlainModel, plan: ServingPlan) -> None:
        self.plain, self.plan = plain, plan
        self._sets: dict[str, list[str]] = {}
        for name in plan.casts:
            self._sets.setdefault(first_of_fused(name), []).append(name)
        self._amaxes: dict[str, Tensor | None] = {}

    def cast(self, shard: Shard, name: str) -> Quantized:
        """This rank's part of the weight of a layer."""
        if (first := first_of_fused(name)) not in self._amaxes:
            self._amaxes[first] = self._amax(self._sets[first])
        if (amax := self._amaxes[first]) is None:
            assert isinstance(shard.local, FrozenWeight)
            return quantized(shard.local).map(Tensor.clone)
        values, report = shard.values, self.plan.report
        q = packed.cast_shard(values, Target(self.plan.casts[name], outer_amax=amax), shard.spans)
        if name in report.as_trained and _largest(kernels.dequantize(q) - values, shard) > 0:
            report.as_trained.remove(name)
            report.cast_afresh.append(name)
        return q

    def _amax(self, names: list[str]) -> Tensor | None:
        """`None` if these layers are frozen under one outer scale already, and keep their bytes."""
        amaxes, outers = [], set()
        for name in names:
            shard = self.plain.shard(f"{name}.weight")
            amaxes.append(_largest(shard.values, shard))
            own = shard.local._outer if isinstance(shard.local, FrozenWeight) else None
            outers.add(own.item() if own is not None and name in self.plan.report.as_trained else 0)
        return None if len(outers) == 1 and 0 not in outers else torch.stack(amaxes).amax(0)


def _largest(values: Tensor, shard: Shard) -> Tensor:
    """The amax of a whole matrix, of which `values` lies where `shard` does."""
    groups = [group for span in shard.spans for group in span.groups()]
    return dynamic.all_reduce_amax([kernels.amax(values, (None, None), (0, 0))], groups)[0]


def stored_tensors(key: str, q: Quantized) -> dict[str, Tensor]:
    """What the format holds of a whole weight, which a gather has left unpacked."""
    assert q.outer is not None
    return {
        f"{key}_packed": pack(q.data, 1)[0],
        f"{key}_scale": q.scale.to(torch.float8_e4m3fn),
        f"{key}_global_scale": q.outer.reciprocal().view(1),
    }
