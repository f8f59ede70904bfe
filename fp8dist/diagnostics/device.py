"""The device that `doctor` and `bench` examine, and the recipes that are native on it."""

import platform
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fp8dist import kernels
from fp8dist.config import MATMULS, Float8LinearConfig
from fp8dist.kernels import Target, matmul, native

# The makers' figures for dense bf16 matmuls, in TFLOP/s. The first name that matches counts.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL|H200 NVL": 835,
    "H100|H200|GH200": 989,
    "B200": 2250,
    "GB200": 2500,
    "A100": 312,
    "L40S": 362,
    "L4": 121,
    "MI300X|MI325X": 1307,
    "MI355X": 2500,
}


def find_device(name: str | None) -> torch.device:
    """The named device, or else the GPU if there is one. A `ValueError` if it cannot compute."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"Cannot use the device '{name}': {str(error).splitlines()[0]}") from None
    return device


def device_name(device: torch.device) -> str:
    if device.type != "cuda":
        return f"{device} ({platform.machine()}, {torch.get_num_threads()} threads)"
    gpu = torch.cuda.get_device_properties(device)
    architecture = gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return f"{device} ({gpu.name}, {architecture})"


def peak_bf16_flops(device: torch.device) -> float | None:
    """The device's peak in operations a second, if it is known."""
    name = torch.cuda.get_device_properties(device).name if device.type == "cuda" else ""
    peaks = (peak for pattern, peak in _PEAKS.items() if re.search(rf"\b({pattern})\b", name))
    return None if "MIG" in name else next((peak * 1e12 for peak in peaks), None)


def runs_natively(config: Float8LinearConfig, device: torch.device) -> bool:
    """Whether each float8 matmul of the recipe has a native kernel on `device`."""
    x = torch.empty(512, 512, device="meta")
    pairs = (kernels.quantize(x, pair) for pair in matmul_targets(config))
    return not config.emulate and all(
        matmul.is_native(native.kind_of(a, b), a.data.dtype, b.data.dtype, device) for a, b in pairs
    )


def matmul_targets(config: Float8LinearConfig) -> Iterator[list[Target]]:
    """The two casts of each float8 matmul, turned so that both contract dim 1."""
    for operands in MATMULS:
        if all(pair := [getattr(config._casts, name) for name in operands]):
            blocks = (t.format.block if t.dim == 1 else t.format.block[::-1] for t in pair)
            yield [Target(t.format._replace(block=b)) for t, b in zip(pair, blocks, strict=True)]


@contextmanager
def quiet_emulation() -> Iterator[None]:
    """Silences the warning about an emulated matmul, for a command whose table says the same."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*will not be faster")
        yield
