"""Views, slices and joins of block-scaled arrays of any rank, each written once.

An op that would cut or join four-bit values inside a byte unpacks them, and so makes a copy.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import Operand, Quantized, padding
from fp8dist.kernels.grid import count_blocks, grid_shape
from fp8dist.kernels.packing import Packing, pack, unpack


def is_tensorwise(q: Quantized) -> bool:
    return all(extent is None for extent in q.block)


def to_matrix(q: Quantized) -> Quantized:
    """Flattens all dims but the last into rows."""
    if q.ndim == 2:
        return q
    shape = (math.prod(q.shape[:-1]), q.shape[-1])
    if q.outer is not None:
        return reshape(q, shape)
    outer = 1 if q.block[0] == 1 else None
    if q.ndim < 2 or any(extent != outer for extent in q.block[:-1]):
        return reshape(q, shape)
    scale = q.scale.reshape(shape[0] if outer else 1, q.scale.shape[-1])
    block, offset = (outer, q.block[-1]), (0, q.offset[-1])
    return q._replace(data=q.data.reshape(shape), scale=scale, block=block, offset=offset)


def as_matrix(operand: Operand) -> Operand:
    """`to_matrix`, also for high precision."""
    if isinstance(operand, Quantized):
        return to_matrix(operand)
    if operand.ndim == 2:
        return operand
    return operand.reshape(math.prod(operand.shape[:-1]), operand.shape[-1] if operand.ndim else 1)


def from_matrix(q: Quantized, shape: Sequence[int]) -> Quantized:
    """The inverse of `to_matrix`."""
    outer, leading = q.block[0], len(shape) - 1
    if leading == 1:
        return q
    if leading < 0 or outer not in (1, None) or q.outer is not None:
        return reshape(q, shape)
    scale = q.scale.reshape(*(shape[:-1] if outer else [1] * leading), q.scale.shape[1])
    block, offset = (outer,) * leading + q.block[1:], (0,) * leading + q.offset[1:]
    return q._replace(data=q.data.reshape(shape), scale=scale, block=block, offset=offset)


def unpacked(q: Quantized) -> Quantized:
    """The same values and scales, with a byte for each value."""
    return q if q.packing is None else q._replace(data=unpack(q.data, q.packing), packing=None)


def packed(q: Quantized, dim: int) -> Quantized:
    """The inverse of `unpacked`."""
    data, packing = pack(q.data, dim)
    return q._replace(data=data, packing=packing)


def _is_packed_along(q: Quantized, dim: int) -> bool:
    return q.packing is not None and q.packing.dim == dim


def refuse_two_levels(q: Quantized, what: str) -> None:
    if q.outer is not None or q.packing is not None:
        raise RuntimeError(
            f"Four-bit values cannot be {what}. Call dequantize() first. If they are a module's "
            "input, prepare it with PyTorch's PrepareModuleInput, not PrepareFloat8ModuleInput."
        )


def reshape(q: Quantized, shape: Sequence[int]) -> Quantized:
    """Raises if the blocks are no blocks in the new shape."""
    if _keeps_four_bit_rows(q, shape):
        *rows, _ = shape
        assert q.outer is not None and q.packing is not None  # noqa: PT018
        return q._replace(
            data=q.data.reshape(*rows, q.data.shape[-1]),
            scale=q.scale.reshape(*rows, q.scale.shape[-1]),
            block=(1,) * len(rows) + q.block[-1:],
            offset=(0,) * len(rows) + q.offset[-1:],
            outer=q.outer.reshape([1] * len(shape)),
            packing=Packing(len(rows), q.packing.spare),
        )
    refuse_two_levels(q, "reshaped")
    data = q.data.reshape(shape)
    shape, rank = data.shape, data.ndim
    block: list[int | None] = [None if is_tensorwise(q) else 1] * rank
    offset = [0] * rank
    if data.numel() == 0 and not is_tensorwise(q):
        block[-1], offset[-1] = q.block[-1], q.offset[-1]
    elif not is_tensorwise(q):
        if rank and shape[-1] == q.shape[-1] == 1:
            block[-1] = q.block[-1]
        for old, new in _matching_dims(q.shape, shape):
            if len(old) == len(new) == 1:
                block[new[0]], offset[new[0]] = q.block[old[0]], q.offset[old[0]]
            elif not _regroup(q, old, new, shape, block, offset):
                raise RuntimeError(
                    f"Reshaping {tuple(q.shape)} to {tuple(shape)} would break up the float8 "
                    f"blocks {q.block}. Reshape before the cast, or call dequantize() first."
                )
    grid = grid_shape(shape, block, offset)
    scale = q.scale.reshape(grid) if data.numel() or is_tensorwise(q) else q.scale.new_ones(grid)
    return q._replace(data=data, scale=scale, block=tuple(block), offset=tuple(offset))


def _keeps_four_bit_rows(q: Quantized, shape: Sequence[int]) -> bool:
    if q.outer is None or q.outer.numel() != 1 or not _is_packed_along(q, q.ndim - 1):
        return False
    return tuple(shape[-1:]) == (q.shape[-1],) and all(extent == 1 for extent in q.block[:-1])


def _matching_dims(old: Sequence[int], new: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of old and new dims that hold the same elements, without dims of size 1."""
    olds, news = ([d for d, size in enumerate(shape) if size != 1] for shape in (old, new))
    runs = []
    while olds:
        a, b = [olds.pop(0)], [news.pop(0)]
        while (excess := math.prod(old[d] for d in a) - math.prod(new[d] for d in b)) != 0:
            if excess < 0:
                a.append(olds.pop(0))
            else:
                b.append(news.pop(0))
        runs.append((a, b))
    return runs


def _regroup(
    q: Quantized,
    old: list[int],
    new: list[int],
    shape: Sequence[int],
    block: list[int | None],
    offset: list[int],
) -> bool:
    """Sets the blocks of the `new` dims, if each block is one run of the flattened `old` dims."""
    run, skip, total = 1, 0, 1
    for dim in reversed(old):
        size, extent, at = q.shape[dim], q.block[dim], q.offset[dim]
        if q.scale.shape[dim] == 1:
            extent, at = size, 0
        assert extent is not None
        ragged = dim != old[0] and (at != 0 or size % extent != 0)
        if extent != 1 and (run != total or ragged):
            return False
        run, skip, total = run * extent, skip + at * run, total * size
    for dim in reversed(new):
        size = shape[dim]
        if run % size == 0 and skip % size == 0:
            block[dim], run, skip = None, run // size, skip // size
        elif dim == new[0] or (size % run == 0 and skip == 0):
            block[dim], offset[dim], run, skip = run, skip, 1, 0
        else:
            return False
    return True


def narrow(q: Quantized, dim: int, start: int, length: int) -> Quantized:
    if not _is_packed_along(q, dim):
        data = q.data.narrow(dim, start, length)
    elif start % 2:
        return packed(narrow(unpacked(q), dim, start, length), dim)
    else:
        data = q.data.narrow(dim, start // 2, (length + 1) // 2)
        q = q._replace(packing=Packing(dim, length % 2))
    if q.outer is not None and q.outer.shape[dim] != 1:
        q = q._replace(outer=q.outer.narrow(dim, start, length))
    if (extent := q.block[dim]) is None:
        return q._replace(data=data)
    at = q.offset[dim] + start if length > 0 else 0
    scale = q.scale.narrow(dim, at // extent, count_blocks(length, extent, at % extent))
    return q._replace(data=data, scale=scale, offset=_with(q.offset, dim, at % extent))


def select(q: Quantized, dim: int, index: int) -> Quantized:
    q = narrow(q, dim, index, 1)
    q = unpacked(q) if _is_packed_along(q, dim) else q
    block, offset = q.block[:dim] + q.block[dim + 1 :], q.offset[:dim] + q.offset[dim + 1 :]
    packing = q.packing and Packing(q.packing.dim - (dim < q.packing.dim), q.packing.spare)
    return q.map(lambda part: part.squeeze(dim), block, offset, q.straddles, packing)


def split(q: Quantized, sizes: Sequence[int], dim: int) -> list[Quantized]:
    starts = [sum(sizes[:index]) for index in range(len(sizes))]
    extent = q.block[dim]
    if extent is not None and any((q.offset[dim] + at) % extent != 0 for at in starts[1:]):
        q = q._replace(straddles=True)
    return [narrow(q, dim, at, size) for at, size in zip(starts, sizes, strict=True)]


def pad(q: Quantized, dim: int, after: int) -> Quantized:
    """Appends zeros."""
    if _is_packed_along(q, dim) and after > 0:
        return packed(pad(unpacked(q), dim, after), dim)
    if q.outer is not None and q.outer.shape[dim] != 1:
        q = q._replace(outer=padding.pad(q.outer, dim, 0, after, 1))
    blocks = count_blocks(q.shape[dim] + after, q.block[dim], q.offset[dim])
    scale = padding.pad(q.scale, dim, 0, blocks - q.scale.shape[dim], 1)
    return q._replace(data=padding.pad(q.data, dim, 0, after), scale=scale)


def refine(q: Quantized, dim: int, extent: int) -> Quantized:
    """The same values with smaller blocks along `dim`, whose scales repeat."""
    old, count = q.block[dim], count_blocks(q.shape[dim], extent)
    if old == extent and q.offset[dim] == 0:
        return q
    starts = torch.arange(count, device=q.scale.device) * extent + q.offset[dim]
    scale = q.scale.view(torch.uint8) if q.scale.element_size() == 1 else q.scale
    scale = scale.index_select(dim, starts * 0 if old is None else starts // old)
    scale = scale if scale.dtype == q.scale.dtype else scale.view(q.scale.dtype)
    return q._replace(
        scale=scale, block=_with(q.block, dim, extent), offset=_with(q.offset, dim, 0)
    )


def joinable(q: Quantized, dim: int, length: int, offset: int = 0) -> Quantized:
    """Pads a shard to `length`, in whole blocks and bytes, so that shards can be laid end to end.

    The first of them starts `offset` into a block.
    """
    q, extent = pad(q, dim, length - q.shape[dim]), q.block[dim]
    assert extent is not None
    if extent != 1 and (offset or length % extent != 0):
        q = refine(q, dim, math.gcd(extent, int(length), offset))
    return unpacked(q) if _is_packed_along(q, dim) and length % 2 else q


def cat(pieces: Sequence[Quantized], dim: int) -> Quantized:
    """Joins arrays. Where a seam falls inside a finite block, the blocks are refined."""
    first = pieces[0]
    refuse_two_levels(first, "concatenated")
    if any(_layout(piece, dim) != _layout(first, dim) for piece in pieces):
        raise RuntimeError(
            "Float8 tensors of different dtypes or blocks cannot be concatenated. "
            "Call dequantize() on them first."
        )
    data = cat_bytes([piece.data for piece in pieces], dim)
    extent = first.block[dim]
    if extent is None:
        return first._replace(data=data, scale=one_scale([p.scale for p in pieces]), amax=None)
    pieces = [piece for piece in pieces if piece.shape[dim] > 0] or [first]
    ends = [piece.offset[dim] + piece.shape[dim] for piece in pieces[:-1]]
    seams = ends + [piece.offset[dim] for piece in pieces[1:]]
    if any(seam % extent != 0 for seam in seams):
        extent = math.gcd(extent, pieces[0].offset[dim], *map(int, seams))
        pieces = [refine(piece, dim, extent) for piece in pieces]
    scale = torch.cat([piece.scale for piece in pieces], dim)
    return pieces[0]._replace(data=data, scale=scale, amax=None)


def cat_bytes(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """`torch.cat` of float8, which not every device has."""
    return torch.cat([tensor.view(torch.uint8) for tensor in tensors], dim).view(tensors[0].dtype)


def one_scale(scales: Sequence[Tensor]) -> Tensor:
    """The scale of a block, from its parts. The device checks that they are equal."""
    if any(scale is not scales[0] for scale in scales):
        stacked = torch.stack(list(scales)).nan_to_num(nan=-1.0)
        compat.assert_async(
            (stacked == stacked[:1]).all(),
            "The parts of a float8 block have different scales. Cast the whole tensor or its "
            "DTensor, not its parts, or call dequantize() on them first.",
        )
    return scales[0]


def _layout(q: Quantized, dim: int) -> tuple[object, ...]:
    return q.data.dtype, q.scale.dtype, q.block, _with(q.offset, dim, 0)


def _with(values: tuple, dim: int, value: int) -> tuple:  # type: ignore[type-arg]
    return (*values[:dim], value, *values[dim + 1 :])
