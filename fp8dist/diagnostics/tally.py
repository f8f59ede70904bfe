"""Sums over casts, from which the monitor's figures follow.

Every figure is a maximum or a ratio of sums. So shards simply add up, and a cast that all
replicas make, or that a recomputation repeats, changes nothing.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from fp8dist import compat, kernels
from fp8dist.diagnostics.numerics import LOST_DB, WEAK_DB, CastFigures
from fp8dist.kernels import Operand, Quantized
from fp8dist.kernels.cast import reference
from fp8dist.kernels.grid import spread
from fp8dist.kernels.packing import E2M1_MAX
from fp8dist.scaling.dynamic import all_reduce_amax
from fp8dist.scaling.spans import Spans

_COUNTS = 5
# A dynamic scale takes amax to the format's maximum only up to float32's rounding.
_ROUNDING = 1 + 2.0**-20
# A four-bit block's scale may be rounded down by half a step, and its amax with it.
_ROUNDING_OF_E4M3 = _ROUNDING + 2.0**-4


class Tally:
    """The sums for one operand of one layer. They stay on the device until `figures`."""

    def __init__(self, channels: int, device: torch.device) -> None:
        self.channels = channels
        self.amax = torch.zeros(1, dtype=torch.float32, device=device)
        # Float64, since the square of a small gradient underflows in float32.
        self.sums = torch.zeros(_COUNTS + 2 * channels, dtype=torch.float64, device=device)
        """Values seen, non-zero, flushed, clipped and not finite; channels' signal and noise."""

    def add(
        self, source: Operand, q: Quantized, spans: Spans, channel_dim: int, is_padded: bool
    ) -> Tensor:
        """Enters the cast `q` of a shard, and returns whether the shard was finite.

        The matrices of a stack share their channels. If `is_padded`, rows of zeros do not count.
        """
        x = kernels.dequantize(source) if isinstance(source, Quantized) else source.float()
        values = kernels.dequantize(q)
        clipped = x.abs() > _limits(q)
        flushed, non_finite = (values == 0) & (x != 0), ~x.isfinite()
        counts = torch.stack([mask.count_nonzero() for mask in (x, flushed, clipped, non_finite)])
        self.sums[0] += x.any(-1).sum() * x.shape[-1] if is_padded else x.numel()
        self.sums[1:_COUNTS] += counts

        span = spans[channel_dim]
        start = span.bounds()[0] if span.axes else 0
        powers = self.sums[_COUNTS:].view(2, -1).narrow(1, start, x.shape[channel_dim])
        others = [dim for dim in range(-x.ndim, 0) if dim != channel_dim]
        for power, part in zip(powers, (x, values - x), strict=True):
            power += torch.linalg.vector_norm(part, dim=others, dtype=power.dtype) ** 2
        self.amax = torch.maximum(self.amax, reference.amax(x.flatten(), (None,), (0,)).flatten())
        return counts[-1] == 0

    def figures(self, layer: str, recipe: str, operand: str, bits: int) -> CastFigures:
        sums = self.sums.cpu()
        seen, non_zero, flushed, clipped, non_finite = sums[:_COUNTS].tolist()
        signal, noise = sums[_COUNTS:].view(2, -1)
        by_channel = _decibels(signal, noise)
        worst = int(by_channel.argmin())  # NaN counts as the least
        return CastFigures(
            layer,
            recipe,
            operand,
            self.amax.item(),
            flushed / max(non_zero, 1),
            clipped / max(seen, 1),
            non_finite / max(seen, 1),
            snr_db=_decibels(signal.sum(), noise.sum()).item(),
            worst_channel_snr_db=by_channel[worst].item(),
            worst_channel=worst,
            weak_channels=int((by_channel < (LOST_DB if bits == 4 else WEAK_DB)).sum()),
            channels=self.channels,
            bits=bits,
        )


def combine(tallies: Sequence[Tally], group: dist.ProcessGroup) -> None:
    """Gives each tally the totals of all ranks, in two all-reduces."""
    sums = compat.all_reduce(torch.cat([t.sums for t in tallies]), "sum", group.group_name)
    (amaxes,) = all_reduce_amax([torch.cat([t.amax for t in tallies])], [group.group_name])
    parts = sums.cpu().split([len(tally.sums) for tally in tallies])
    for tally, part, amax in zip(tallies, parts, amaxes.cpu().split(1), strict=True):
        tally.sums, tally.amax = part, amax


def _limits(q: Quantized) -> Tensor:
    """For each value, the magnitude beyond which the cast clips, and does not just round."""
    scale = spread(reference.float_scale(q.scale), q.shape, q.block, q.offset)
    if q.outer is None:
        return scale * (torch.finfo(q.dtype).max * _ROUNDING)
    return scale * q.outer * (E2M1_MAX * _ROUNDING_OF_E4M3)


def _decibels(signal: Tensor, noise: Tensor) -> Tensor:
    """A cast without error has infinitely many, also for a channel of zeros."""
    return torch.where(noise == 0, torch.inf, 10 * (signal / noise).log10())
