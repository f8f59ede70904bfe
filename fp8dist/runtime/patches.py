"""Every change that the library makes to PyTorch. docs/limits.md lists them for users."""

import contextlib
import functools
import sys
from collections.abc import Iterator

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from fp8dist import compat
from fp8dist.runtime.model import (
    ModelState,
    weights_under,
)
from fp8dist.tensor.casts import dequantize_dtensor

# DTensor inherits a `dequantize` that has neither a sharding rule nor a derivative, and it offers
# the tensor inside no way to supply one.
DTensor.dequantize = dequantize_dtensor  # type: ignore[method-assign, assignment]
compat.finish_cpu_gathers_at_once()


@contextlib.contextmanager
def _forgetting_amaxes() -> Iterator[None]:
    """`make_graphed_callables` warms up on sample inputs and uninitialised gradients."""
    histories = [h for m in ModelState.live for w in m.weights() for h in w.histories.values()]
    before = [history.pending.clone() for history in histories]
    try:
        yield
    finally:
        for history, pending in zip(histories, before, strict=True):
            history.pending.copy_(pending)


compat.around_graphed_callables(_forgetting_amaxes)


def watch_pipelines() -> None:
    """Patches `torch.distributed.pipelining`, if the program uses it. Importing it is slow."""
    if "torch.distributed.pipelining" in sys.modules:
        _patch_pipelines()


@functools.cache
def _patch_pipelines() -> None:
    compat.after_pipeline_trial(_forget_trial)
    compat.before_split_backward(_gather_stage)
    compat.before_pipeline_split(_refuse_exported_pipeline)


def _forget_trial(stage: nn.Module) -> None:
    """A stage learns its shapes by a step on uninitialised inputs and gradients of 1."""
    for weight in weights_under(stage.modules()):
        for history in weight.histories.values():
            history.discard_pending()


def _gather_stage(stage: nn.Module) -> None:
    """A split backward looks for `stage.parameters()` in the graph, which has the gathered ones.

    It runs no hook of a parameter either, and reduces the gradients of an FSDP root only.
    """
    sharded = [module for module in stage.modules() if isinstance(module, FSDPModule)]
    if isinstance(stage, DistributedDataParallel) or (sharded and sharded[0] is not stage):
        raise RuntimeError(
            "A zero-bubble schedule would leave this stage's gradients unreduced. Apply "
            "fully_shard to the stage's module itself, in place of any DDP, or use "
            "ScheduleInterleaved1F1B."
        )
    for module in sharded:
        module.unshard()


def _refuse_exported_pipeline(model: nn.Module) -> None:
    if any(weights_under(model.modules())):
        raise RuntimeError(
            "pipelining.pipeline() exports the model, which drops Float8Linear's backward. Split "
            "the model yourself and use PipelineStage."
        )
