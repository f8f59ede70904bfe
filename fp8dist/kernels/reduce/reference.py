"""The messages in plain PyTorch, which defines their bytes."""

from typing import NamedTuple

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels.cast.reference import dequantize, quantize
from fp8dist.kernels.grid import round_up
from fp8dist.kernels.padding import ALIGNMENT, pad
from fp8dist.kernels.quantized import MX_BLOCK, MXFP8, Quantized, Target


class Part(NamedTuple):
    """One parameter's gradient."""

    length: int
    """The elements of each rank's shard."""
    in_float8: bool

    @property
    def padded_length(self) -> int:
        return round_up(self.length, ALIGNMENT * MX_BLOCK if self.in_float8 else ALIGNMENT)

    def message_bytes(self, dtype: torch.dtype) -> int:
        """What it takes of each row of a message, for gradients of this dtype."""
        values = self.padded_length
        return values + values // MX_BLOCK if self.in_float8 else values * dtype.itemsize


def encode(gradients: Tensor, parts: tuple[Part, ...]) -> Tensor:
    ranks, pieces = len(gradients), []
    for part, rows in zip(parts, gradients.split([p.length for p in parts], dim=1), strict=True):
        rows = pad(rows, 1, 0, part.padded_length - part.length)
        if part.in_float8:
            # With a block to each row, its scale is a plain broadcast.
            by_row = Target(MXFP8._replace(block=(1, None)))
            (q,) = quantize(rows.reshape(-1, MX_BLOCK), [by_row], (0, 0))
            pieces += [q.data.view(torch.uint8).view(ranks, -1), q.scale.view(ranks, -1)]
        else:
            pieces.append(rows.view(torch.uint8))
    return torch.cat(pieces, dim=1)


def decode_sum(message: Tensor, parts: tuple[Part, ...], factor: float, out: Tensor) -> None:
    pieces = message.split([part.message_bytes(out.dtype) for part in parts], dim=1)
    shards = out.split([part.length for part in parts])
    for part, rows, shard in zip(parts, pieces, shards, strict=True):
        terms = _dequantize(rows, part) if part.in_float8 else rows.view(out.dtype)
        torch.mul(_sum_in_order(terms[:, : part.length]), factor, out=shard)


def _sum_in_order(terms: Tensor) -> Tensor:
    dtype = torch.promote_types(terms.dtype, torch.float32)
    if not compat.has_memory(terms):  # a dry run has no values, and may have thousands of ranks
        return terms.sum(0, dtype=dtype)
    total = torch.zeros_like(terms[0], dtype=dtype)
    for term in terms:
        total += term
    return total


def _dequantize(rows: Tensor, part: Part) -> Tensor:
    data, scale = rows.tensor_split([part.padded_length], dim=1)
    blocks = data.view(MXFP8.dtype).unflatten(1, (-1, MX_BLOCK))
    q = Quantized(blocks, scale[..., None], (1, 1, None), (0, 0, 0))
    return dequantize(q).flatten(1)
