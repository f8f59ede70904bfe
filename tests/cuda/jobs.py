"""Steps jobs on the phantom, and reads what they issued."""

import contextlib
import re
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.phantom import device
from benchmarks.phantom.job import take_steps
from benchmarks.phantom.values import Values
from tests.cuda import cards

_ATTENTION = {"flash_fwd": "flash", "flex_attention": "flex", "fmha_cutlassF": "efficient"}


def step_of(job, overrides="", *, world=1, ranks=1, sm=90):
    """What the second step issues: on `ranks` real ranks, or else on the first of `world`.

    No kernel of PyTorch's may get a tensor of tokens × tokens for its attention.
    """
    with tempfile.TemporaryDirectory() as folder:
        return cards.run(_step, job, overrides.split(), Path(folder), world, sm=sm, ranks=ranks)


def _step(job, overrides, folder, world):
    if not dist.is_initialized():
        device.be_alone(world)
    warnings.filterwarnings("error", ".*tokens × tokens mask")
    found, sdpa = [], torch.nn.functional.scaled_dot_product_attention

    @contextlib.contextmanager
    def recorded():
        with device.recording() as issued, Values():
            yield
        found.append(issued)

    def without_a_mask(query, key, value, attn_mask=None, *args, **options):
        assert attn_mask is None or query.is_cpu  # where a job's trials run
        return sdpa(query, key, value, attn_mask, *args, **options)

    with mock.patch("torch.nn.functional.scaled_dot_product_attention", without_a_mask):
        take_steps(job, overrides, folder, [Values(), recorded()])
    has_experts = job == "tiny_moe" or "experts" in " ".join(overrides)  # whose routers have breaks
    assert not torch._dynamo.utils.counters["graph_break"] or has_experts
    return found[0]


def attention(issued):
    """The kinds of attention kernel among them."""
    names = issued.names("torch", "triton")
    return {kind for mark, kind in _ATTENTION.items() if any(mark in name for name in names)}


def float8_matmuls(issued):
    """How many there are of PyTorch's own: cuBLASLt's and CUTLASS's, also in four bits."""
    cutlass = sum(
        event.is_cutlass and bool(re.search("float_e(4m3|2m1)", event.name)) for event in issued
    )
    return cutlass + issued.names("cublas").count("cublasLtMatmul")


def inductors(issued):
    return [name for name in issued.names("triton") if name.startswith("triton_")]
