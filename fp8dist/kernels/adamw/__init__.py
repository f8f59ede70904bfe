"""AdamW's step on float8 moments.

A moment is MXFP8: e4m3 codes, and an e8m0 scale for every 32 of them along a row. Three things
keep it close to float32:

- The second moment is stored as its root, which spans half as many binades.
- A root that is not zero never becomes zero, which would give a huge step.
- Rounding is stochastic, since a slow moment moves far less in a step than the distance between
  two codes. The noise is a hash of the step and the global index, so every layout rounds alike.
"""

from collections.abc import Callable

from torch import Tensor

from fp8dist.kernels import backend
from fp8dist.kernels.adamw import reference
from fp8dist.kernels.adamw.reference import Coefficients, Moments, ShardBounds


def step(
    weight: Tensor,
    grad: Tensor,
    moments: Moments,
    shard: ShardBounds,
    coefficients: Coefficients,
    agree: Callable[[Tensor], Tensor],
    *,
    by_reference: bool = False,
) -> None:
    """Updates a float32 weight and its moments in place.

    If blocks straddle ranks, a first pass finds the new scales, and `agree` takes their maximum.
    """
    run = reference.run_pass
    if not by_reference and weight.is_contiguous() and backend.uses_triton(weight):
        from fp8dist.kernels.adamw.kernels import launch_pass

        run = launch_pass
    agreed = None
    if shard.straddles:
        agreed = moments.exp_avg_scales.new_zeros(2, *moments.exp_avg_scales.shape)
        if weight.numel():
            run(weight, grad, moments, shard, coefficients, agreed, measure=True)
        agreed = agree(agreed)
    if weight.numel():
        run(weight, grad, moments, shard, coefficients, agreed, measure=False)
    if agreed is not None:
        moments.exp_avg_scales.copy_(agreed[0])
        moments.exp_avg_root_scales.copy_(agreed[1])
