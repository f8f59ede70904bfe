"""FSDP's gradient reduce-scatter as an all-to-all of float8, summed in float32.

A reduce-scatter in float8 would round the running sum at every hop. Here a rank sends each part
straight to its owner, so a value is rounded once however many ranks there are.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fp8dist import compat
from fp8dist.kernels.reduce import Part, decode_sum, encode
from fp8dist.tensor import collectives


class AllToAllReduce:
    """A custom reduce-scatter for the parameters that FSDP reduces together."""

    def __init__(self, in_float8: Callable[[nn.Module, str, Tensor], bool]) -> None:
        """`in_float8` gets a parameter's module, its name there, and the sharded parameter."""
        self._in_float8 = in_float8
        self._parts: tuple[Part, ...] = ()

    def expect(self, gradients: Sequence[compat.FsdpGradient]) -> None:
        """Learns what the next buffer holds. Frozen and unused parameters are not in it."""
        self._parts = tuple(
            Part(length, self._in_float8(module, name, parameter))
            for module, name, parameter, length in gradients
            if length > 0
        )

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
        length = sum(part.length for part in parts)
        if length != output_tensor.numel():
            raise RuntimeError(
                f"FSDP reduces {output_tensor.numel()} gradient elements, but its parameters have "
                f"{length}. Turn float8_reduce off with PyTorch {torch.__version__}."
            )
        if not parts:
            return
        factor = _factor(op, ranks)
        message = encode(input_tensor.view(ranks, length), parts)
        (received,) = collectives.swap([message], group.group_name)
        decode_sum(received, parts, factor, output_tensor)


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
