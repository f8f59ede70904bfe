"""Four-bit values, two to a byte.

They are e2m1, which is ±{0, 0.5, 1, 1.5, 2, 3, 4, 6}. Each of those is an e4m3 value too, so code
that must cut or join inside a byte unpacks to float8, does what it does for float8, and packs.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8dist.kernels.padding import pad

E2M1 = torch.float4_e2m1fn_x2
"""Names the format. The bytes are held as `uint8`, since few ops take this dtype."""
E2M1_MAX = 6.0


class Packing(NamedTuple):
    """Neighbours along `dim` share a byte, the earlier in its low half."""

    dim: int
    spare: int = 0
    """1 if the length is odd. The last byte's high half may then hold anything."""

    def shape_of_values(self, data: torch.Size) -> torch.Size:
        return self._with(data, 2 * data[self.dim] - self.spare)

    def shape_of_bytes(self, values: torch.Size) -> torch.Size:
        return self._with(values, (values[self.dim] + 1) // 2)

    def _with(self, shape: torch.Size, length: int) -> torch.Size:
        return torch.Size([*shape[: self.dim], length, *shape[self.dim + 1 :]])


def pack(values: Tensor, dim: int) -> tuple[Tensor, Packing]:
    """The bytes of e4m3 `values`, all of which are e2m1 values."""
    spare = values.shape[dim] % 2
    bits = pad(values.view(torch.uint8), dim, 0, spare)
    size = (bits & 0x7F) >> 2  # 0, 12, and 14 to 19, since 0.5 is subnormal in e2m1
    codes = (size.clamp_min(13) - 12) * (size > 0) | (bits & 0x80) >> 4
    low, high = codes.unflatten(dim, (bits.shape[dim] // 2, 2)).unbind(dim + 1)
    return (low | high << 4).contiguous(), Packing(dim, spare)


def unpack(data: Tensor, packing: Packing) -> Tensor:
    """The inverse of `pack`."""
    dim, spare = packing
    codes = torch.stack([data & 0xF, data >> 4], dim + 1).flatten(dim, dim + 1)
    codes = codes.narrow(dim, 0, codes.shape[dim] - spare)
    size = codes & 7
    bits = torch.where(size < 2, size * 12, size + 12) << 2 | (codes & 8) << 4
    return bits.view(torch.float8_e4m3fn)
