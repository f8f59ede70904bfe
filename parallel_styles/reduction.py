"""FSDP's gradient reduce-scatter as an all-to-all of float8, summed in float32.

A reduce-scatter in float8 would round the running sum at every hop. Here a rank sends each part
straight to its owner, so a value is rounded once however many ranks there are.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fp8dist import compat, kernels
from fp8dist.kernels import Format, Quantized, Target, reference
from fp8dist.kernels.layout import ALIGNMENT

_BLOCK = 32
_FORMAT = Format(torch.float8_e4m3fn, (1, _BLOCK), "e8m0")
"""MXFP8, whose scales span all of float32. Gradients can be far smaller than activations."""
_TILE_WIDTH = 128


class _Part(NamedTuple):
    """One parameter's gradient in FSDP's buffer."""

    length: int
    """The elements of each rank's shard, with FSDP's padding."""
    in_float8: bool


class AllToAllReduce:
    """A custom reduce-scatter for the parameters that FSDP reduces together."""

    def __init__(self, in_float8: Callable[[nn.Module, str, Tensor], bool]) -> None:
        """`in_float8` gets a parameter's module, its name there, and the sharded parameter."""
        self._in_float8 = in_float8
        self._parts: list[_Part] = []

    def expect(self, gradients: Sequence[compat.FsdpGradient]) -> None:
        """Learns what the next buffer holds. Frozen and unused parameters are not in it."""
        self._parts = [
            _Part(length, self._in_float8(module, name, parameter))
            for module, name, parameter, length in gradients
            if length > 0
        ]

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(
        self,
        output_tensor: Tensor,
        input_tensor: Tensor,
        group: dist.ProcessGroup,
        op: Any,
        async_op: bool = False,
    ) -> None:
        """Leaves nothing to wait for: all of it runs in order on FSDP's stream."""
        ranks, parts = group.size(), self._parts
        lengths = [part.length for part in parts]
        if sum(lengths) != output_tensor.numel():
            raise RuntimeError(
                f"FSDP reduces {output_tensor.numel()} gradient elements, but its parameters have "
                f"{sum(lengths)}. Turn float8_reduce off with PyTorch {torch.__version__}."
            )
        if not parts:
            return
        factor = _factor(op, ranks)
        gradients = input_tensor.view(ranks, -1).split(lengths, dim=1)
        messages = [
            _encode(rows) if part.in_float8 else [rows.view(torch.uint8)]
            for part, rows in zip(parts, gradients, strict=True)
        ]
        received = _exchange(messages, group)
        for part, message, out in zip(parts, received, output_tensor.split(lengths), strict=True):
            if part.in_float8:
                terms = _decode(*message)[:, : part.length]
            else:
                terms = message[0].contiguous().view(out.dtype)
            total = terms.sum(0, dtype=torch.promote_types(out.dtype, torch.float32))
            torch.mul(total, factor, out=out)


def reduce_in_float8(module: nn.Module) -> None:
    """Switches the parameters that `fully_shard(module)` took to the float8 reduction."""
    compat.set_reduce_scatter(module, lambda: AllToAllReduce(_is_weight_matrix))


def _is_weight_matrix(module: nn.Module, name: str, parameter: Tensor) -> bool:
    """Norms and biases are small, and their gradients are sums that nearly cancel."""
    is_vector = sum(size > 1 for size in parameter.shape) < 2
    return not (is_vector or name.endswith("bias") or type(module).__name__.endswith("Norm"))


def _factor(op: Any, ranks: int) -> float:
    if op == dist.ReduceOp.SUM:
        return 1.0
    if op == dist.ReduceOp.AVG:
        return 1 / ranks
    if op == dist.ReduceOp.PREMUL_SUM:
        return compat.premul_factor(op)
    raise ValueError(f"Gradients can be summed or averaged in float8, but FSDP asked for {op}.")


def _encode(rows: Tensor) -> list[Tensor]:
    """The bytes and the scales of a gradient that has one row for each rank."""
    ranks, length = rows.shape
    rows = reference.pad(rows, 1, 0, -length % _BLOCK)
    # A few very long rows would leave most of a kernel's tile idle.
    matrix = rows.reshape(-1, math.gcd(rows.numel(), _TILE_WIDTH))
    (q,) = kernels.quantize(matrix, [Target(_FORMAT)])
    return [q.data.view(torch.uint8).reshape(ranks, -1), q.scale.reshape(ranks, -1)]


def _decode(data: Tensor, scale: Tensor) -> Tensor:
    blocks = data.view(_FORMAT.dtype).unflatten(1, (-1, _BLOCK))
    q = Quantized(blocks, scale[..., None], (1, 1, None), (0, 0, 0))
    return kernels.dequantize(q).flatten(1)


def _exchange(messages: list[list[Tensor]], group: dist.ProcessGroup) -> list[list[Tensor]]:
    """Trades row `i` of every byte matrix with rank `i`, all in one call."""
    pieces = [piece for message in messages for piece in message]
    # Every rank's row starts at an aligned address, where a device copies fastest.
    spare = -sum(piece.shape[1] for piece in pieces) % ALIGNMENT
    pieces.append(pieces[0].new_zeros(group.size(), spare))
    sent = torch.cat(pieces, dim=1)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    columns = iter(received.split([piece.shape[1] for piece in pieces], dim=1))
    return [[next(columns) for _ in message] for message in messages]
