"""What a model is given at once."""

from typing import NamedTuple

from torch import Tensor

from fp8dist.launch.attention.reach import Documents


class MicroBatch(NamedTuple):
    """Three tensors of (sequences, length), or of this rank's stretch of each sequence."""

    inputs: Tensor
    targets: Tensor
    """The token after each input, or `words.IGNORE` where that is no target."""
    positions: Tensor
    """They count from 0 in each sequence, and again in each packed document."""
    weight: float | Tensor
    """Scales the summed loss of the targets, so that the average over ranks is the global mean."""
    seed: tuple[int, ...]
    """Seeds dropout. Tensor-parallel ranks share it, as they share the sequences."""
    documents: tuple[int, ...] | None = None
    """If they are packed, their lengths: in the whole sequences, and padding counts as one."""
    target_count: int | None = None
    """How many of `targets` are not `words.IGNORE`, if the host knows."""
    most_documents: int = 0
    """For CUDA graphs: no micro-batch of this step has more, on any rank."""
    fixed_documents: Documents | None = None
    """In a CUDA graph, these take the place of `documents`, as a tensor does that of `weight`."""
