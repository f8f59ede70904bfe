"""The versions and settings that a bug report needs."""

import importlib.metadata
import os
import platform
import shutil
import subprocess

import torch

from fp8dist.config import native_dtype
from fp8dist.diagnostics.device import device_name
from fp8dist.kernels import backend

# Only these, since the rest of the environment can hold secrets.
_VARIABLES = ("FP8DIST_", "NCCL_", "TORCH_NCCL_", "PYTORCH_", "CUDA_VISIBLE_", "HIP_VISIBLE_")


def summary(device: torch.device) -> dict[str, str]:
    """The device, the main versions, and who runs the casts."""
    triton = backend.uses_triton(torch.empty(0, device=device), [native_dtype("e4m3")])
    runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return {
        "device": device_name(device),
        "python": platform.python_version(),
        "torch": torch.__version__ + (f", {runtime}" if device.type == "cuda" else ""),
        "triton": _version("triton"),
        "fp8dist": _version("fp8dist"),
        "casts": "Triton kernels" if triton else "PyTorch reference",
    }


def details(device: torch.device) -> dict[str, str]:
    """What else can explain a failure."""
    found = {"system": platform.platform()}
    found |= {name: _version(name) for name in ("transformers", "numpy", "torchao")}
    compilers = map(shutil.which, (os.environ.get("CC") or "gcc", "clang"))
    found["C compiler"] = next(filter(None, compilers), "none")
    if os.path.isdir("/dev/shm"):
        usage = shutil.disk_usage("/dev/shm")
        found["/dev/shm"] = f"{usage.free >> 20} of {usage.total >> 20} MiB free"
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
        found["GPUs"] = f"{torch.cuda.device_count()}, this one with {memory >> 20} MiB"
        found["driver"] = _nvidia_driver()
        if torch.distributed.is_nccl_available():
            found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found | {
        name: os.environ[name] for name in sorted(os.environ) if name.startswith(_VARIABLES)
    }


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _nvidia_driver() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True, timeout=30).partition("\n")[0]
    except (OSError, subprocess.SubprocessError):
        return "unknown"
