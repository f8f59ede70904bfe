"""The bytes that kernels read and write outside matmuls and attention, and the matmuls' FLOPs."""

import contextlib
import ctypes
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from triton.backends.nvidia.driver import CudaLauncher

from benchmarks.phantom.values import PlainOps, host_view, on_gpu

_MATMULS = {
    *("mm", "addmm", "addmm_", "bmm", "_scaled_mm", "_scaled_mm_v2"),
    *("_grouped_mm", "_scaled_grouped_mm", "grouped_mm", "blockwise_mm", "emulated_bf16_mm"),
    *("_scaled_grouped_mm_v2", "nvfp4_mm"),
}
_OVERWRITES_ITS_FIRST = {"copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"}
_READS_WHAT_IT_WRITES = {"embedding", "index_select", "gather", "nll_loss_forward"}


@dataclass
class Traffic:
    """A kernel is taken to read or write each of its tensors once."""

    moved: Counter[str] = field(default_factory=Counter)
    """Bytes, by the op or Triton kernel."""
    flops: Counter[str] = field(default_factory=Counter)
    """Of `attention`, and of the matmuls in `float8` and in `high precision`."""


@contextlib.contextmanager
def counting() -> Iterator[Traffic]:
    """Inductor's kernels are seen only if its `use_static_cuda_launcher` is off."""
    traffic, launch = Traffic(), CudaLauncher.__call__

    def counted(launcher: CudaLauncher, *args: Any) -> None:
        name = ctypes.string_at(args[4]).decode()  # the phantom's handle of a kernel
        if name != "matmul":
            traffic.moved[f"triton {name}"] += _size(args)
        launch(launcher, *args)

    with mock.patch.object(CudaLauncher, "__call__", counted), _Counter(traffic):
        yield traffic


class _Counter(PlainOps):
    def __init__(self, traffic: Traffic) -> None:
        super().__init__()
        self.traffic = traffic

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name, out = op._opname, op(*args, **kwargs)
        if name in _MATMULS:
            a = args[name.startswith("addmm")]
            is_packed = a.dtype in (torch.uint8, torch.float4_e2m1fn_x2)  # bf16 for an H100
            precision = "float8" if a.element_size() == 1 and not is_packed else "high precision"
            self.traffic.flops[precision] += (4 if is_packed else 2) * a.numel() * out.shape[-1]
        elif "attention" in name:
            named = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
            # Forward has two matmuls, and backward five.
            self.traffic.flops["attention"] += (10 if "backward" in name else 4) * _products(named)
        else:
            self.traffic.moved[name] += _moved(name, args, kwargs, out)
        return out


def _products(call: dict[str, Any]) -> int:
    """The multiplications in an attention kernel's first matmul."""
    query = call["query"]
    if "bounds" not in call:
        return query.numel() * query.shape[-2] // (2 if call.get("is_causal") else 1)
    lengths = host_view(call["bounds"]).diff().long()
    seen = lengths.clamp_max(call["window"]) if call["window"] else lengths
    return query[0].numel() * int((seen * lengths - seen * (seen - 1) // 2).sum())


def _moved(name: str, args: Sequence[Any], kwargs: dict[str, Any], out: Any) -> int:
    if name == "all_gather_copy_in":  # into a slice of a larger buffer
        return 2 * _size(args[0])
    written = _size(kwargs.get("out", args[0]) if out is None else out)
    if name in _READS_WHAT_IT_WRITES:
        return 2 * written
    if name == "_fused_adamw_":  # and both moments
        written *= 3
    only_shaped_by_first = name.endswith("_like") or name.startswith("new_")
    inputs = args[1:] if only_shaped_by_first or name in _OVERWRITES_ITS_FIRST else args
    return written + _size((inputs, {key: x for key, x in kwargs.items() if key != "out"}))


def _size(tree: Any) -> int:
    return sum(_elements(x) * x.element_size() for x in on_gpu(tree))


def _elements(x: torch.Tensor) -> int:
    """An expanded dim counts once."""
    return math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)
