"""Casts a rank's part of an input or a gradient as one device would, and gathers the bytes."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import Quantized, Target
from fp8dist.kernels.quantized import NVFP4_BLOCK, Position
from fp8dist.scaling.cache import KnownCasts
from fp8dist.scaling.dynamic import CastRequest, cast_together
from fp8dist.scaling.spans import Span, Spans
from fp8dist.tensor import blocks, collectives


def start_cast_and_gather(
    local: Tensor,
    targets: tuple[Target, ...],
    spans: Spans,
    dim: int,
    whole: Span,
    known: KnownCasts | None = None,
) -> Callable[[], list[Quantized]]:
    """Casts a shard, and starts to gather its `dim`, which is `whole`. Returns what waits for it.

    The first cast has the rank of `local`. A second, if `can_gather_both`, is a matrix.
    """
    assert whole.size is not None
    (axis,), is_tokens = whole.axes, dim != local.ndim - 1
    if targets[0].format.stochastic or targets[-1].format.stochastic:
        position = Position(_rows_among_all(local, dim, whole) if is_tokens else None)
        targets = tuple([target._replace(position=position) for target in targets])
    casts: list[Any] = cast_together(CastRequest(blocks.as_matrix(local), targets, spans, known))[0]
    first = blocks.from_matrix(casts[0]._replace(data=casts[0].data.contiguous()), local.shape)
    arriving = [collectives.start_gather(first, dim, whole.size, axis)]
    if len(casts) > 1 and is_tokens:
        arriving.append(collectives.start_gather_rows(casts[1], math.prod(local.shape[:dim]), axis))
    elif len(casts) > 1:
        arriving.append(collectives.start_gather(casts[1], 1, whole.size, axis))
    return lambda: [finish() for finish in arriving]


def can_gather_both(shape: Sequence[int], dim: int, ranks: int) -> bool:
    """Whether the shards of `dim` hold whole four-bit blocks. If not, it warns of the cost."""
    run = shape[dim] // ranks * math.prod(shape[dim + 1 : -1])
    if math.prod(shape) == 0:
        return False
    return (shape[dim] % ranks == 0 and run % NVFP4_BLOCK == 0) or _warn_of_cut_blocks(ranks)


@compat.constant_result  # so that it warns while compiling, without a graph break
def _warn_of_cut_blocks(ranks: int) -> bool:
    warnings.warn(
        f"Tensor parallelism cuts NVFP4's blocks of {NVFP4_BLOCK} tokens, so it gathers in high "
        f"precision. The results are the same. For a four-bit gather, pad the sequence to a "
        f"multiple of {NVFP4_BLOCK * ranks}.",
        stacklevel=1,
    )
    return False


def _rows_among_all(local: Tensor, dim: int, whole: Span) -> Tensor:
    """Where each of a shard's flattened tokens lies among those of the whole tensor."""
    assert whole.size is not None
    shape = [*local.shape[:dim], whole.size, *local.shape[dim + 1 : -1]]
    rows = torch.arange(math.prod(shape), dtype=torch.int32, device=local.device)
    return rows.view(shape).narrow(dim, *whole.bounds()).flatten()
