"""Casts of tokens that are grouped by expert, where no scale may cross from one to the next.

A block that would span all tokens spans one expert's. Its scale is repeated for each run of that
expert's rows, so that the result is an ordinary `Quantized` and needs no kernel of its own.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8dist import kernels
from fp8dist.kernels import Block, Operand, Quantized, Rows, Target
from fp8dist.scaling.spans import MeshAxis

Reduce = Callable[[Sequence[Tensor], Sequence[str]], list[Tensor]]


class TokenGroups(NamedTuple):
    """The expert of each row of a matrix."""

    experts: Tensor
    """The expert of each run of `run` rows, among those of all ranks. `total` stands for none."""
    run: int
    total: int
    axes: tuple[MeshAxis, ...]
    """Those whose ranks hold other tokens of the same experts, and share their amaxes."""


def cast(
    source: Operand | Rows,
    targets: Sequence[Target],
    groups: TokenGroups,
    all_reduce_amax: Reduce,
) -> list[Quantized]:
    """Casts each expert's rows as a layer of its own would.

    A delayed target brings each expert's amax, and its result has the amax that each has seen.
    """
    spanning = [t for t in targets if t.format.block[0] is None and t.format.static_scale is None]
    blocks = list(dict.fromkeys([_in_runs(t.format.block, groups) for t in spanning]))
    tables = [_amax_by_expert(source, block, groups) for block in blocks]
    if tables and groups.axes:
        tables = all_reduce_amax(tables, [axis.group for axis in groups.axes])
    seen = dict(zip(blocks, tables, strict=True))

    in_runs: list[Target] = []
    for target in targets:
        format = target.format._replace(block=_in_runs(target.format.block, groups))
        amax = None
        if in_runs and format == in_runs[-1].format:
            amax = in_runs[-1].amax
        elif target.format.block[0] is None and format.static_scale is None:
            amax = _with_history(seen[format.block], target)[groups.experts]
        in_runs.append(Target(format, target.dim, amax))
    return [
        q._replace(amax=seen[q.block][:-1]) if q.amax is not None else q
        for q in kernels.quantize(source, in_runs)
    ]


def _in_runs(block: Block, groups: TokenGroups) -> Block:
    return (block[0] or groups.run, block[1])


def _amax_by_expert(source: Operand | Rows, block: Block, groups: TokenGroups) -> Tensor:
    """A row for each expert, and a last one for the rows of none."""
    # As integers, NaN is the largest value on every device.
    bits = kernels.amax(source, block, (0, 0)).view(torch.int32) & 0x7FFFFFFF
    table = bits.new_zeros(groups.total + 1, bits.shape[1])
    index = groups.experts[:, None].expand_as(bits)
    return table.scatter_reduce(0, index, bits, "amax").view(torch.float32)


def _with_history(seen: Tensor, target: Target) -> Tensor:
    """An expert whose history is still empty is scaled dynamically, and so without a margin."""
    if target.amax is None:
        return seen
    history = torch.cat([target.amax, target.amax.new_zeros(1, 1)])
    return torch.where(history > 0, history, seen * 2.0**-target.format.margin)
