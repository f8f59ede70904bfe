"""Finds out whether a model keeps packed documents apart, since one that does not never says so."""

import torch
from torch import Tensor, nn

from fp8dist.launch.job import Job
from fp8dist.launch.model.attention import logits_of
from fp8dist.launch.model.build import constructor
from fp8dist.launch.model.microbatch import MicroBatch
from fp8dist.launch.model.modules import evaluating
from fp8dist.launch.model.stand_in import ROUNDING, agree, standing_in

_LENGTH = 16


def separates(job: Job) -> bool | None:
    """Whether a packed document's logits are those that it has alone. `None` if that is unknown."""
    found = _separates(job)
    if found is None and job.parallel.pp > 1:  # where `check_isolation` cannot run
        plain = job.model_copy(deep=True)
        plain.model.config.pop("attn_implementation", None)
        return None if _separates(plain) else False
    return found


def _separates(job: Job) -> bool | None:
    first, second = torch.arange(16, 16 + _LENGTH).chunk(2)
    rows = torch.stack([torch.cat([first, second]), torch.cat([second, first])])
    construct = constructor(job)
    try:
        with standing_in(job, construct) as model:
            alone, packed = (logits_of(model, _packed(row[None])).float() for row in rows)
    except Exception:  # its kernels may need a GPU
        return None
    is_finite = (packed - alone).isfinite().all()
    return agree(packed.roll(_LENGTH // 2, 1), alone) if is_finite else None


def refusal(job: Job) -> Exception:
    chosen = job.model.config.get("attn_implementation")
    culprit = f"this model with the attn_implementation {chosen}" if chosen else "this model"
    return job.error(
        "data.packing",
        f"packed documents would see each other, because {culprit} does not separate them by "
        f"position_ids. {'Leave that unset, or set' if chosen else 'Set'} data.packing=single "
        "to give each a sequence of its own. A run that began packed has to start again.",
    )


def check_isolation(job: Job, model: nn.Module, top_token: int, device: torch.device) -> None:
    """Tests the kernels of the device: the second of two documents must not notice the first.

    The change is a swap between two sequences, so float8's scales stay as they were.
    """
    half = min(_LENGTH, job.data.sequence_length) // 2
    if not half:
        return
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randint(top_token + 1, (2, 2 * half), generator=generator).to(device)
    inputs[1, half:] = inputs[0, half:]
    with evaluating(model), torch.compiler.set_stance("force_eager"):
        before, after = (
            logits_of(model, _packed(rows, job.parallel.cp)).float()
            for rows in (inputs, inputs.flip(0))
        )
    changed, kept = (after - before).abs().chunk(2, dim=1)
    if kept.mean() > ROUNDING * changed.mean():
        raise refusal(job)


def _packed(rows: Tensor, stretches: int = 1) -> MicroBatch:
    """Two documents in each row. Under context parallelism, each rank has such a stretch."""
    count, half = len(rows), rows.shape[1] // 2
    positions = torch.arange(half, device=rows.device).repeat(count, 2)
    return MicroBatch(rows, rows, positions, 0.0, (0,), (half,) * 2 * count * stretches)
