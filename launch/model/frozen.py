"""Loads a weight that is stored as its cast, with its checkpoint's own bytes where they fit."""

import warnings
from collections.abc import Callable

import torch
from torch import Tensor

from fp8dist import kernels
from fp8dist.kernels import Target
from fp8dist.kernels.packing import pack
from fp8dist.launch.model.stored import (
    ConvertedTensor,
    Nvfp4Tensor,
    Region,
    ScaledTensor,
    StoredTensor,
)
from fp8dist.weights.frozen import FrozenWeight, frozen_shard


@torch.no_grad()
def load(shard: FrozenWeight, region: Region, source: StoredTensor) -> None:
    """All ranks that hold a part of the weight call this together."""
    assert shard.table is not None
    target = shard.table.target
    if isinstance(source, ScaledTensor) and source.fits(target.format):
        shard.load_bytes(source.data[region], source.scales())
    elif (outer := _outer_scales(source, target)) is not None:
        data, scales = shard._data, shard._scale
        if shard.numel():
            values = _each(source, Nvfp4Tensor.codes)[region].to(torch.float8_e4m3fn)
            data, scales = pack(values, target.dim)[0], _block_scales(source, region, target)
        shard.load_bytes(data, scales, outer)
    else:  # also for an empty shard, since the ranks agree on the scales
        shard.copy_(source[region].float() if shard.numel() else torch.empty(shard.shape))


def as_trained(parameter: Tensor, source: StoredTensor) -> Tensor:
    """The whole values of a frozen parameter, which are rounded if it is stored in NVFP4."""
    values, shard = source.whole().to(parameter.dtype), frozen_shard(parameter)
    if shard is None or shard.table is None or shard.table.outer is None:
        return values
    if _outer_scales(source, target := shard.table.target) is not None:
        return values
    (cast,) = kernels.quantize(values, [target], (0,) * values.ndim)
    return kernels.decode(cast, parameter.dtype)


def _outer_scales(source: StoredTensor, target: Target) -> Tensor | None:
    """One for each matrix, if the files hold NVFP4 bytes that suit `target`. Alike on all ranks."""
    matrices = source.matrices() if isinstance(source, ConvertedTensor) else [source]
    parts = [m.parts() if isinstance(m, ConvertedTensor) else [m] for m in matrices]
    outers = [{p.outer.item() for p in each if isinstance(p, Nvfp4Tensor)} for each in parts]
    if target.format.outer_block is None or not any(outers):
        return None
    if 1 not in target.format.block[-2:]:
        warnings.warn(
            "The recipe rounds the NVFP4 weights of model.name a second time, to square tiles, "
            "unless it has trained them. lora.frozen_format=nvfp4 keeps them as they are.",
            stacklevel=1,
        )
        return None
    is_whole = all(isinstance(part, Nvfp4Tensor) for each in parts for part in each)
    is_whole = is_whole and len(matrices) == (1 if len(source.shape) == 2 else source.shape[0])
    if is_whole and all(len(each) == 1 for each in outers) and _keeps_blocks(matrices[0], target):
        scales = torch.tensor([each.pop() for each in outers], dtype=torch.float32)
        return scales.view(*source.shape[:-2], 1, 1)
    warnings.warn(
        "Some NVFP4 weights of model.name are rounded a second time, since the model joins "
        "matrices that have different global scales there, such as an expert's gate and up, or "
        "rearranges their blocks. lora.frozen_format=float8 rounds them far less.",
        stacklevel=1,
    )
    return None


def _keeps_blocks(matrix: StoredTensor, target: Target) -> bool:
    """Whether the columns of the files are the dim that the matmul contracts, in their order."""
    if not isinstance(matrix, ConvertedTensor):
        return target.dim == 1

    def columns(part: Nvfp4Tensor, region: Region) -> Tensor:
        return torch.arange(part.shape[1]).expand(part.shape)[region]

    found = _each(matrix, columns).whole().movedim(target.dim, -1)
    return bool((found == torch.arange(found.shape[-1])).all())


def _block_scales(source: StoredTensor, region: Region, target: Target) -> Tensor:
    """Those of the blocks that `region` touches."""
    dim, extent = target.dim, target.format.block[target.dim]
    assert extent is not None
    start, stop = region[dim].start, region[dim].stop
    firsts = (torch.arange(start - start % extent, stop, extent) - start).clamp_min(0)
    return _each(source, Nvfp4Tensor.scales)[region].index_select(dim, firsts)


def _each(source: StoredTensor, read: Callable[[Nvfp4Tensor, Region], Tensor]) -> StoredTensor:
    """`source`, with what `read` says of each value in its place, and arranged by the same rule."""
    if isinstance(source, ConvertedTensor):
        parts = {key: _each(source.sources[key], read) for key in source.conversion.sources}
        return ConvertedTensor(source.conversion, source.key, source.shape, parts)
    assert isinstance(source, Nvfp4Tensor)
    return _Read(source, read)


class _Read(StoredTensor):
    def __init__(self, source: Nvfp4Tensor, read: Callable[[Nvfp4Tensor, Region], Tensor]) -> None:
        self.source, self.read, self.shape = source, read, source.shape

    def __getitem__(self, region: Region) -> Tensor:
        return self.read(self.source, region)
