"""The settings of PyTorch's CUDA allocator."""

import ctypes
import os

import torch

_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")


def use_expandable_segments(device: torch.device) -> None:
    """Lets freed memory serve tensors of any size, unless the user has set the allocator up."""
    # In a CUDA graph, NCCL would register its buffers, which fails if they are such segments.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    if torch.version.hip or any(map(os.environ.get, _VARIABLES)):
        return
    try:
        ctypes.CDLL("libnvidia-ml.so.1")  # without it, PyTorch would crash in the next lines
        torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        torch.empty(1, device=device)
    except (OSError, RuntimeError):  # some containers and virtual GPUs cannot map memory so
        torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
