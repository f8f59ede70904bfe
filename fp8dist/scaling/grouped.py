"""Casts of tokens that are grouped by expert, where no scale may cross from one to the next.

A block that would span all tokens spans one expert's. Its scale is repeated for each run of that
expert's rows, so that the result is an ordinary `Quantized` and needs no kernel of its own. So is
the outer scale of a four-bit cast.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8dist import kernels
from fp8dist.kernels import Block, Operand, Quantized, Rows, Target
from fp8dist.kernels.quantized import Position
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
    found: dict[tuple[Block, bool], Tensor] = {}
    for target in targets[::-1]:  # a rotated one is the last, and finds the other's amax too
        block, rotated = _spanning(target, groups), target.format.rotated
        if block is not None and rotated:
            found[block, False], found[block, True] = kernels.amax_with_rotated(source, block)
        elif block is not None and (block, False) not in found:
            found[block, False] = kernels.amax(source, block, (0, 0))
    tables = [_by_expert(amax, groups) for amax in found.values()]
    if tables and groups.axes:
        tables = all_reduce_amax(tables, [axis.group for axis in groups.axes])
    seen = dict(zip(found, tables, strict=True))
    is_noisy = targets[0].format.stochastic or targets[-1].format.stochastic
    position = Position(_index_within_expert(groups) if is_noisy else None)

    in_runs: list[Target] = []
    for target in targets:
        format = target.format._replace(block=_in_runs(target.format.block, groups))
        block, amax, outer = _spanning(target, groups), None, None
        if block is not None and format.outer_block is not None:
            outer = seen[block, format.rotated][groups.experts].repeat_interleave(groups.run, 0)
        elif in_runs and format == in_runs[-1].format:
            amax = in_runs[-1].amax
        elif block is not None:
            amax = _with_history(seen[block, False], target)[groups.experts]
        in_runs.append(Target(format, target.dim, amax, outer_amax=outer, position=position))
    return [
        q._replace(amax=seen[q.block, False][:-1]) if q.amax is not None else q
        for q in kernels.quantize(source, in_runs)
    ]


def _in_runs(block: Block, groups: TokenGroups) -> Block:
    return (block[0] or groups.run, block[1])


def _spanning(target: Target, groups: TokenGroups) -> Block | None:
    """The runs from which to find an amax that spans each expert's tokens, if the cast has one."""
    block = target.format.outer_block or target.format.block
    spans = block[0] is None and target.format.static_scale is None
    return _in_runs(block, groups) if spans else None


def _index_within_expert(groups: TokenGroups) -> Tensor:
    """Of each row. The experts ascend."""
    experts, run = groups.experts, groups.run
    firsts = torch.searchsorted(experts, experts, out_int32=True) * run
    rows = torch.arange(experts.shape[0] * run, dtype=torch.int32, device=experts.device)
    return (rows.view(experts.shape[0], run) - firsts[:, None]).flatten()


def _by_expert(amax: Tensor, groups: TokenGroups) -> Tensor:
    """A row for each expert, and a last one for the rows of none."""
    # As integers, NaN is the largest value on every device.
    bits = amax.view(torch.int32) & 0x7FFFFFFF
    table = bits.new_zeros(groups.total + 1, bits.shape[1])
    index = groups.experts[:, None].expand_as(bits)
    return table.scatter_reduce(0, index, bits, "amax").view(torch.float32)


def _with_history(seen: Tensor, target: Target) -> Tensor:
    """An expert whose history is still empty is scaled dynamically, and so without a margin."""
    if target.amax is None:
        return seen
    history = torch.cat([target.amax, target.amax.new_zeros(1, 1)])
    return torch.where(history > 0, history, seen * 2.0**-target.format.margin)
