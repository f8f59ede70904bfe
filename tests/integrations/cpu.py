"""What it takes to run, on CPU ranks, trainers that expect GPUs. Nothing of ours is replaced."""

import contextlib
import os
import runpy
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from fp8dist import kernels
from fp8dist.weights import fsdp

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    """The names of a script in examples/, in the environment that torchrun would give it."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1", TORCHELASTIC_RUN_ID="test")
    return runpy.run_path(str(EXAMPLES / name))


@contextlib.contextmanager
def expecting_float8():
    """Fails unless float8 matmuls ran on weights that FSDP had gathered in float8."""
    with (
        mock.patch.object(fsdp, "before_gather", wraps=fsdp.before_gather) as gather,
        mock.patch.object(kernels, "scaled_mm", wraps=kernels.scaled_mm) as matmul,
    ):
        yield
    assert gather.called
    assert matmul.called


@contextlib.contextmanager
def accelerate_with_fsdp():
    """On CPUs, accelerate would ignore its FSDP plugin and use DDP."""
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState, GradientState

    initialize = AcceleratorState.__init__

    def with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        initialize(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin := fsdp_plugin or vars(state).get("fsdp_plugin"):
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            fsdp_plugin.set_mixed_precision(state.mixed_precision)

    with (
        mock.patch.object(AcceleratorState, "__init__", with_fsdp),
        mock.patch.dict(os.environ, ACCELERATE_USE_CPU="true"),
    ):
        yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
