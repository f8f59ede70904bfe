"""Float8 or four-bit values with their scales, and the description of a cast."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from fp8dist.kernels.grid import Block, contiguous_strides, round_up
from fp8dist.kernels.hardware import DTYPES
from fp8dist.kernels.packing import E2M1, Packing

ScaleRule = Literal["free", "power_of_2", "e8m0", "e4m3", "e4m3_by_power_of_2", "four_over_six"]
"""The last three give e4m3 scales under an outer one, which for the last two is a power of two.
"four_over_six" tries two scales for each block."""
_MANTISSA = 0x007FFFFF
_MAX_BITS: dict[torch.dtype, int] = {
    dtype: struct.unpack("i", struct.pack("f", torch.finfo(dtype).max))[0] for dtype in DTYPES
}


class Swizzled(NamedTuple):
    """A second copy of MX or NVFP4 scales, in the order that Blackwell's matmul reads."""

    source: Tensor
    """The scales that it is a copy of. A `Quantized` with any others must not use it."""
    tiles: Tensor
    dim: int = 1
    """The dim of a matrix that it contracts. Only four-bit casts, with square blocks, track it."""


class Quantized(NamedTuple):
    """A block-scaled array outside autograd. An element's value is `data * scale * outer`.

    - `data` is float8, or with a `packing` holds two values in each uint8.
    - `scale` has the rank of `data` and one entry for each block that `data` touches. It is
      float32, uint8 where it holds e8m0 exponents, or e4m3. In a graph with a dynamic number of
      rows, a cast for a contraction along dim 0 may have one unused block more.
    - `outer` is a second level of scales, in float32, which e4m3 scales need for range. It has one
      for each matrix, and broadcasts to the values. Among tokens that are grouped by expert, each
      row has that of its expert.
    - Blocks lie on the grid of the global tensor, so a shard can start `offset[dim]` elements
      into its first block, and can end inside its last. The offset of a whole dim is 0.
    - `straddles` says that a finite block may run on into a neighbouring shard. Unlike `offset`,
      it is the same on every rank, so that ranks can take the same decision from it.
    - `amax` is the largest magnitude that this rank saw before the cast. Only casts that feed an
      amax history have it.
    - `swizzled` saves the matmul a launch, and may always be dropped.
    """

    data: Tensor
    scale: Tensor
    block: Block
    offset: tuple[int, ...]
    straddles: bool = False
    amax: Tensor | None = None
    outer: Tensor | None = None
    packing: Packing | None = None
    swizzled: Swizzled | None = None

    @property
    def shape(self) -> torch.Size:
        """That of the values, which is all that code outside the kernels should count in."""
        if self.packing is None:
            return self.data.shape
        return self.packing.shape_of_values(self.data.shape)

    def stride(self) -> tuple[int, ...]:
        """That of a tensor of `shape` whose elements lie in the order of the values."""
        strides = self.data.stride()
        if self.packing is None:
            return strides
        if self.data.is_contiguous():
            return contiguous_strides(self.shape)
        step = strides[self.packing.dim]
        return tuple([2 * n if n > step else n for n in strides])

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def dtype(self) -> torch.dtype:
        """That of the values, also while four-bit ones are unpacked."""
        return self.data.dtype if self.outer is None else E2M1

    @property
    def ndim(self) -> int:
        return len(self.block)

    @property
    def parts(self) -> tuple[Tensor, ...]:
        """The tensors that hold the values."""
        if self.outer is None:
            return self.data, self.scale
        return self.data, self.scale, self.outer

    @property
    def grid(self) -> tuple[Any, ...]:
        """The rest of what defines the values, which is no tensor."""
        return self.block, self.offset, self.straddles, self.packing

    @property
    def fields(self) -> tuple[Any, ...]:
        """All but the one that may be dropped."""
        return self[:-1]

    def map(self, function: Callable[[Tensor], Tensor], *grid: Any) -> "Quantized":
        """`function` of each part. It must keep the grid, or else `grid` gives its new start."""
        parts = [function(part) for part in self.parts]
        return from_parts(parts, grid + self.grid[len(grid) :], self.amax)

    def t(self) -> "Quantized":
        """The transpose of a matrix, or of each in a stack, as a view."""
        data, scale, block, offset, straddles, amax, outer, packing, swizzled = self
        if swizzled is not None and outer is not None:
            swizzled = Swizzled(swizzled.source, swizzled.tiles, 1 - swizzled.dim)
        if len(block) == 3:
            return self.permute((0, 2, 1))._replace(swizzled=swizzled)
        packing = None if packing is None else Packing(1 - packing.dim, packing.spare)
        outer = None if outer is None else outer.t()
        scale = scale if block == (None, None) else scale.t()
        return Quantized(
            data.t(), scale, block[::-1], offset[::-1], straddles, amax, outer, packing, swizzled
        )

    def permute(self, dims: Sequence[int]) -> "Quantized":
        dims, packing = [dim % self.ndim for dim in dims], self.packing
        block, offset = tuple([self.block[d] for d in dims]), tuple([self.offset[d] for d in dims])
        if packing is not None:
            packing = Packing(dims.index(packing.dim), packing.spare)
        return self.map(lambda part: part.permute(*dims), block, offset, self.straddles, packing)

    def swizzled_scale(self) -> Tensor | None:
        """The scales for a matmul along the last dim, if the cast has written them.

        Square blocks have a row of them for each row of the data.
        """
        if self.swizzled is None or self.swizzled.dim != 1:
            return None
        source, tiles, _ = self.swizzled
        scale = self.scale
        if source is scale:
            return tiles
        is_transpose = source.data_ptr() == scale.data_ptr() and source.numel() == scale.numel()
        return tiles if is_transpose else None


def from_parts(
    parts: Sequence[Tensor], grid: Sequence[Any], amax: Tensor | None = None
) -> Quantized:
    """Puts together what `Quantized.parts` and `Quantized.grid` have taken apart."""
    block, offset, straddles, packing = grid
    outer = parts[2] if len(parts) > 2 else None
    return Quantized(parts[0], parts[1], block, offset, straddles, amax, outer, packing)


Operand = Tensor | Quantized
"""What a matmul takes: high precision, or float8."""


class Format(NamedTuple):
    """How a matrix is cast. Two casts of equal format give equal bytes and scales."""

    dtype: torch.dtype
    block: Block
    rule: ScaleRule = "free"
    margin: int = 0
    """The multiplier is lowered by this many powers of two."""
    static_scale: float | None = None
    """A fixed multiplier, which takes the place of the one from amax."""
    observe: bool = False
    """Whether to fill in `Quantized.amax`."""
    rotated: bool = False
    """Whether the cast is of `rotate(x)`. A product along dim 0 of two such casts undoes that."""
    stochastic: bool = False
    """Whether values round up or down by noise, so that their mean is right."""

    @property
    def outer_block(self) -> Block | None:
        """What shares a scale of the second level, if there is one: each matrix."""
        return (*self.block[:-2], None, None) if self.dtype == E2M1 else None

    def shape_of_cast(self, source: Sequence[int]) -> torch.Size:
        """A rotation pads the rows to whole blocks."""
        rows = round_up(source[0], NVFP4_BLOCK) if self.rotated else source[0]
        return torch.Size([rows, *source[1:]])

    def exponent_addend(self) -> int:
        """Added to the bits of amax, this leaves `ceil(log2(amax / MAX)) + margin` as the exponent.

        A division or a logarithm could round across a power of two.
        """
        return (127 + self.margin) * (1 << 23) + _MANTISSA - _MAX_BITS[self.dtype]


MX_BLOCK = 32
MXFP8 = Format(torch.float8_e4m3fn, (1, MX_BLOCK), "e8m0")
"""For gradients on the wire and for AdamW's moments, since its scales span all of float32."""
NVFP4_BLOCK = 16
NVFP4 = Format(E2M1, (1, NVFP4_BLOCK), "e4m3")
FOUR_OVER_SIX = NVFP4._replace(rule="four_over_six")
"""For weights that are cast once, and so can afford the better of two casts for each block."""


class EarlierAmaxes(NamedTuple):
    """A history that was empty when the host last looked. A graph may run after it has filled."""

    values: Tensor
    margin: int

    def or_else(self, found: Tensor) -> Tensor:
        """The amax for a cast without a margin: the history's, or `found` while it has none."""
        largest = self.values.amax()
        return torch.where(largest > 0, largest * 2.0**self.margin, found)


class Position(NamedTuple):
    """Where a matrix lies in the one that a single device would cast, which decides its noise."""

    rows: Tensor | None = None
    """The index there of each row, as int32, if it is not the same as here."""
    first_column: int = 0


class Target(NamedTuple):
    """One of the copies that a call of `quantize` produces."""

    format: Format
    dim: int = 1
    """The dim that the matmul contracts. Four-bit values are packed along it, and a back end may
    make it the contiguous one."""
    amax: Tensor | None = None
    """Float32 block amaxes from other ranks or earlier steps. Without them, the tensor's own."""
    probes: tuple[Callable[..., None], ...] = ()
    """The numerics monitor's. Each is shown the source, its cast and its spans."""
    earlier: EarlierAmaxes | None = None
    """These overrule the tensor's amax. `scaling` applies them, and the kernels do not."""
    outer_amax: Tensor | None = None
    """The same as `amax`, for the format's `outer_block`. It may have an entry for each row."""
    position: Position = Position()

    def for_stack(self) -> "Target":
        """The same cast of a stack, each matrix of which has blocks of its own."""
        return Target(self.format._replace(block=(1, *self.format.block)), self.dim + 1)


def data_of(x: Quantized | Tensor) -> Tensor:
    return x.data if isinstance(x, Quantized) else x


def needs_amax(target: Target) -> bool:
    """Whether the scale of this cast is still to be found from the values."""
    return target.amax is None and target.format.static_scale is None


def all_span_rows(*targets: Target | None) -> bool:
    """Whether each is a cast whose blocks span all rows, or all rows of a group."""
    return all([t is not None and t.format.block[0] is None for t in targets])  # noqa: C419
