"""The way of tokens to their experts and back, on one rank or across several.

A token makes `k` choices of an expert. The experts' matmuls work on one matrix, in which the rows
of each expert lie together, padded to whole tiles. A `Route` moves rows into that matrix and out of
it. Each move's gradient is the other move.
"""

import enum
from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8dist import compat, kernels
from fp8dist.kernels import Groups, Operand, Quantized, Rows, Target
from fp8dist.kernels.grid import ceil_div
from fp8dist.kernels.quantized import data_of, from_parts
from fp8dist.kernels.rows import TILE
from fp8dist.scaling.dynamic import CastRequest, cast_together
from fp8dist.scaling.grouped import TokenGroups
from fp8dist.scaling.spans import MeshAxis, Span
from fp8dist.tensor import collectives

StatedSizes = Callable[[int, int], list[list[int]]]
stated_sizes: ContextVar[StatedSizes | None] = ContextVar("stated_sizes", default=None)
"""For a step without values: from the ranks and the choices, the rows to send and to receive."""


class Order(enum.Enum):
    """What the rows of a tensor are."""

    TOKENS = "one for each token"
    CHOICES = "one for each choice of each token"
    MESSAGE = "as they travel between ranks; on one rank, as CHOICES"
    GROUPS = "grouped by expert, and padded"


class _Sorted(NamedTuple):
    """Items in the order of their experts. Those that go to none come last."""

    experts: Tensor
    items: Tensor
    starts: Tensor
    """The position of each expert's first item, and then that of the first without one."""


class _Placement(NamedTuple):
    """Where items lie among the rows of a matrix. Both indices are -1 for none."""

    item_of_row: Tensor
    row_of_item: Tensor


class _Exchange(NamedTuple):
    """The all-to-all between the ranks of tokens and those of experts."""

    axis: MeshAxis
    message: _Placement
    """Of the choices among the rows that this rank sends."""
    experts: Tensor
    """Of each row that it sends."""
    sends: list[int]
    receives: list[int]

    def to_experts(self, rows: Tensor) -> Callable[[], list[Tensor]]:
        return collectives.start_all_to_all([rows], self.sends, self.receives, self.axis.group)

    def to_tokens(self, rows: Tensor) -> Callable[[], list[Tensor]]:
        return collectives.start_all_to_all([rows], self.receives, self.sends, self.axis.group)


class Route(NamedTuple):
    """The moves of one call of an expert layer."""

    choices_per_token: int
    total: int
    """The number of experts on all ranks."""
    first: int
    """The index of this rank's first expert."""
    groups: Groups
    placement: _Placement
    """Of the choices, or across ranks of the rows that arrive, among the grouped rows."""
    exchange: _Exchange | None

    def token_groups(self, batch_axes: tuple[MeshAxis, ...]) -> TokenGroups:
        """The expert of each tile of grouped rows, for their casts."""
        owners, own = self.groups.owners, self.groups.ends.shape[0]
        if self.exchange is not None:
            owners = torch.where(owners < own, owners + self.first, self.total)
        return TokenGroups(owners, TILE, self.total, batch_axes)

    def enter(
        self, x: Operand, order: Order, cast: Target | None, batch_axes: tuple[MeshAxis, ...]
    ) -> Callable[[], Operand | Rows]:
        """Returns what waits for `x` as grouped rows, with zeros for padding.

        Between ranks it travels as `cast`.
        """
        if isinstance(x, Quantized):
            assert order is Order.GROUPS
            return lambda: x
        items = self.placement.item_of_row
        if order is Order.GROUPS:  # a bias or an activation may have filled the padding
            rows = torch.arange(items.shape[0], device=items.device)
            return lambda: Rows(x, torch.where(items >= 0, rows, -1))
        exchange = self.exchange
        index = items if exchange is None else exchange.message.item_of_row
        if order is Order.TOKENS:
            index = index // self.choices_per_token  # which keeps -1
        if exchange is None:
            return lambda: Rows(x, index)
        sent = x if order is Order.MESSAGE else Rows(x, index)
        if cast is None:
            values = exchange.to_experts(data_of(kernels.gathered(sent)))
            return lambda: Rows(values()[0], items)
        groups = TokenGroups(exchange.experts, 1, self.total, (exchange.axis, *batch_axes))
        ((q,),) = cast_together(CastRequest(sent, (cast,), groups=groups))
        assert isinstance(q, Quantized)
        # One message for data and scales would take a copy of the data, and misalign its rows.
        parts, grid, amax = [exchange.to_experts(part) for part in q.parts], q.grid, q.amax

        def finish() -> Quantized:
            # Each is dropped once it is copied.
            copies = [kernels.take_rows(parts.pop(0)()[0], items) for _ in range(len(parts))]
            q = from_parts(copies, grid, amax)
            if cast.format.block[0] is None:  # all rows of an expert have the same scale
                return q._replace(scale=q.scale[::TILE], block=(TILE, q.block[1]))
            return q

        return finish

    def leave(self, grouped: Tensor, order: Order) -> Callable[[], Tensor]:
        """Returns what waits for grouped rows in `order`. A token gets the sum of its choices."""
        if order is Order.GROUPS:
            return lambda: grouped
        index, exchange = self.placement.row_of_item, self.exchange
        if exchange is None:
            rows = self._pick(grouped, index, order)
            return lambda: rows
        returning = exchange.to_tokens(kernels.take_rows(grouped, index))
        if order is Order.MESSAGE:
            return lambda: returning()[0]
        return lambda: self._pick(returning()[0], exchange.message.row_of_item, order)

    def _pick(self, rows: Tensor, row_of_choice: Tensor, order: Order) -> Tensor:
        if order is Order.TOKENS:
            row_of_choice = row_of_choice.view(-1, self.choices_per_token)
        return kernels.take_rows(rows, row_of_choice)

    def rows(self, order: Order) -> int:
        """The number of rows of a tensor in `order`."""
        if order is Order.GROUPS:
            return self.placement.item_of_row.shape[0]
        placement = self.placement if self.exchange is None else self.exchange.message
        if order is Order.MESSAGE and self.exchange is not None:
            return placement.item_of_row.shape[0]
        choices = placement.row_of_item.shape[0]
        return choices // self.choices_per_token if order is Order.TOKENS else choices

    def rows_of_choices(self, order: Order) -> Tensor:
        """Where each choice lies in a tensor in `CHOICES` or `MESSAGE`, or -1."""
        if order is Order.MESSAGE and self.exchange is not None:
            return self.exchange.message.row_of_item
        return torch.arange(self.rows(Order.CHOICES), device=self.groups.ends.device)


def find_route(choices: Tensor, count: int, axis: MeshAxis | None) -> Route:
    """The route for `choices`, of shape (tokens, k), among `count` experts that `axis` splits.

    A choice of `count` or more goes to no expert. On one rank, nothing is read from the device.
    """
    per_token, experts = choices.shape[1], choices.reshape(-1).long().clamp_max(count)
    first, own, exchange = 0, count, None
    if axis is not None:
        first, own = Span(count, (axis,)).bounds()
        exchange, experts = _plan_exchange(_sort(experts, count), count, axis)
    groups, placement = _pad_groups(_sort(experts, own), own)
    return Route(per_token, count, first, groups, placement, exchange)


def _sort(experts: Tensor, count: int) -> _Sorted:
    experts, items = experts.sort(stable=True)
    starts = torch.searchsorted(experts, torch.arange(count + 1, device=experts.device))
    return _Sorted(experts, items, starts)


def _pad_groups(sorted: _Sorted, count: int) -> tuple[Groups, _Placement]:
    device, items = sorted.items.device, sorted.items.shape[0]
    # An empty expert gets a tile too, which the native matmul needs.
    sizes = sorted.starts[1:] - sorted.starts[:-1]
    lengths = ((sizes + TILE - 1) // TILE).clamp_min(1) * TILE
    ends, tiles = lengths.cumsum(0), items // TILE + count
    owners = torch.searchsorted(ends, torch.arange(tiles, device=device) * TILE, right=True)
    shifts = F.pad(ends - lengths - sorted.starts[:-1], (0, 1))
    rows = torch.arange(items, device=device) + shifts[sorted.experts]
    rows = torch.where(sorted.experts < count, rows, -1)
    return Groups(ends.int(), owners), _placement(sorted.items, rows, tiles * TILE)


def _placement(items: Tensor, rows: Tensor, length: int) -> _Placement:
    """From each item's row, which may be -1."""
    # The spare entry at the end takes the items that have no row.
    item_of_row = items.new_full((length + 1,), -1).index_put((rows,), items)[:length]
    return _Placement(item_of_row, torch.empty_like(items).index_put((items,), rows))


def _plan_exchange(sorted: _Sorted, count: int, axis: MeshAxis) -> tuple[_Exchange, Tensor]:
    """Tells each rank how many rows to expect. Returns the expert here of each row that arrives."""
    device, share = sorted.items.device, ceil_div(count, axis.ranks)
    sizes = F.pad(sorted.starts.diff(), (0, share * axis.ranks - count)).view(axis.ranks, share)
    (arriving,) = collectives.swap([sizes], axis.group)
    sends, receives = _message_sizes(torch.stack([sizes, arriving]).sum(2), len(sorted.items))
    rows = torch.arange(sorted.items.shape[0], device=device)
    message = _placement(sorted.items, torch.where(sorted.experts < count, rows, -1), sum(sends))
    here = torch.arange(share, device=device).repeat(axis.ranks)
    here = here.repeat_interleave(arriving.view(-1), output_size=sum(receives))
    return _Exchange(axis, message, sorted.experts[: sum(sends)], sends, receives), here


def _message_sizes(counts: Tensor, choices: int) -> list[list[int]]:
    """The one read from the device."""
    if stated := stated_sizes.get():
        return stated(counts.shape[1], choices)
    compat.refuse_capture(
        "Float8ExpertParallel reads the sizes of its messages on the host",
        "Turn graphs off, or shard the experts with FSDP alone.",
    )
    return counts.tolist()
