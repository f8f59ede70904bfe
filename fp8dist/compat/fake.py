"""Fake tensors and fake ranks, for dry runs."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses.fake_tensor import unset_fake_temporarily

real_tensors = unset_fake_temporarily
NEEDS_VALUES_ERRORS = (
    torch._subclasses.fake_tensor.DataDependentOutputException,
    torch._subclasses.fake_tensor.DynamicOutputShapeException,
)
"""What a fake tensor raises when code asks for its values."""


def init_fake_world(rank: int, size: int) -> None:
    """Makes this process one rank of a world whose collectives do nothing."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401  (registers the back end)

    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=size)


def fake_tensors() -> Any:
    """A context in which new tensors have no memory."""
    return torch._subclasses.fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)


def is_inferring_shapes() -> bool:
    """Whether DTensor is trying an op on tensors of the global size, to learn its output's."""
    return any(frame.f_code.co_filename.endswith("_sharding_prop.py") for frame in _callers())


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _pipelining_calls(function: str) -> bool:
    if "torch.distributed.pipelining" not in sys.modules:
        return False
    return any(frame.f_code.co_name == function for frame in _callers())


def in_pipeline_rehearsal() -> bool:
    """Whether a pipeline stage is learning its shapes, by a step on made-up tensors (2.13 on)."""
    return _pipelining_calls("_forward_metadata_inference")


def in_pipeline_tracing() -> bool:
    """Whether `pipelining.pipeline` is exporting a model in order to train it."""
    return not torch.compiler.is_dynamo_compiling() and _pipelining_calls("_trace_with_export")


def modules_being_called() -> list[nn.Module]:
    """The modules whose hooks or forward are running, the outermost last."""
    return [f.f_locals["self"] for f in _callers() if f.f_code is nn.Module._call_impl.__code__]
