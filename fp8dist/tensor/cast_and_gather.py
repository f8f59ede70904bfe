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


def cast_local(
    local: Tensor, targets: tuple[Target, ...], spans: Spans, known: KnownCasts | None = None
) -> list[Quantized]:
    """Casts a shard of any rank. The first cast keeps that rank, and a second is a matrix."""
    casts: list[Any] = cast_together(CastRequest(blocks.as_matrix(local), targets, spans, known))[0]
    first = casts[0]._replace(data=casts[0].data.contiguous())
    return [blocks.from_matrix(first, local.shape), *casts[1:]]


def start_cast_and_gather(
    local: Tensor,
    targets: tuple[Target, ...],
    spans: Spans,
    dim: int,
    whole: Span,
    known: KnownCasts | None = None,
) -> Callable[[], list[Quantized]]:
    """`cast_local`, and a gather of `dim`, which is `whole`. Returns what waits for that."""
    assert whole.size is not None
    (axis,), is_tokens = whole.axes, dim != local.ndim - 1
    shape = (*local.shape[:dim], whole.size, *local.shape[dim + 1 :])
    has_four_bit_blocks = len(targets) > 1 if is_tokens else targets[0].format.outer_block
    if has_four_bit_blocks and not _has_whole_blocks(shape, dim, axis.ranks):
        # The casts are still made here, since ranks with other batches may share their all-reduce.
        plain = collectives.start_gather_tensor(local, dim, whole.size, axis)
        after = tuple([span.without(axis.group) for span in spans])
        return lambda: cast_local(plain(), targets, after)
    if targets[0].format.stochastic or targets[-1].format.stochastic:
        position = Position(_rows_among_all(shape, dim, whole, local.device) if is_tokens else None)
        targets = tuple([target._replace(position=position) for target in targets])
    first, *seconds = cast_local(local, targets, spans, known)
    arriving = [collectives.start_gather(first, dim, whole.size, axis)]
    for second in seconds:
        if is_tokens:
            arriving.append(collectives.start_gather_rows(second, math.prod(shape[:dim]), axis))
        else:
            arriving.append(collectives.start_gather(second, 1, whole.size, axis))
    return lambda: [finish() for finish in arriving]


def _has_whole_blocks(shape: Sequence[int], dim: int, ranks: int) -> bool:
    """Whether each shard of `dim` does, in four bits. If not, it warns of the cost."""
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


def _rows_among_all(shape: Sequence[int], dim: int, whole: Span, device: torch.device) -> Tensor:
    """Where each of a shard's flattened tokens lies among those of the whole tensor."""
    rows = torch.arange(math.prod(shape[:-1]), dtype=torch.int32, device=device)
    return rows.view(shape[:-1]).narrow(dim, *whole.bounds()).flatten()
