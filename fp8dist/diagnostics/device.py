"""The device that `doctor` and `bench` examine, and the recipes that are native on it."""

import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fp8dist.config import MATMULS, Float8LinearConfig
from fp8dist.diagnostics.peaks import peak_tflops
from fp8dist.kernels import (
    Quantized,
    Target,
    backend,
    grouped,
    matmul,
    native,
    native_grouped,
    reference,
)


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
    return peak * 1e12 if (peak := peak_tflops(name)) else None


def matmul_path(config: Float8LinearConfig, device: torch.device) -> str:
    """The slowest way in which a float8 matmul of the recipe runs: native, Triton or emulated."""
    if config.emulate:
        return "emulated"
    cases = [
        (native.kind_of(a, b), a.data.dtype, b.data.dtype) for a, b in _operands(config, device)
    ]
    others = [case for case in cases if not matmul.is_native(*case, device)]
    if not others:
        return "native"
    has_triton = backend.uses_triton(torch.empty(0, device=device))
    suits = has_triton and all(matmul.suits_triton(*case, device) for case in others)
    return "Triton" if suits else "emulated"


def grouped_path(config: Float8LinearConfig, device: torch.device) -> str:
    """The same for the matmuls of experts: native, Triton or loop."""
    if config.emulate:
        return "loop"
    pairs, dtype = _operands(config, device), torch.bfloat16
    others = [pair for pair in pairs if not native_grouped.kind_of(*pair, 1, dtype, False)]
    if not others:
        return "native"
    return "Triton" if all(grouped.suits_triton(*pair, dtype, False) for pair in others) else "loop"


def _operands(
    config: Float8LinearConfig, device: torch.device
) -> Iterator[tuple[Quantized, Quantized]]:
    """Stand-ins for those of each float8 matmul. No kernel runs to make them."""
    for pair in matmul_targets(config):
        casts = reference.quantize(torch.empty(512, 512, device="meta"), pair, (0, 0))
        a, b = (q._replace(data=torch.empty_like(q.data, device=device)) for q in casts)
        yield a, b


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
