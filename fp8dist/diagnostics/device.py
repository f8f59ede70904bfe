"""The device that `doctor` and `bench` examine, and the recipes that are native on it."""

import platform
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch

from fp8dist.config import MATMULS, Float8LinearConfig
from fp8dist.diagnostics.peaks import peak_tflops
from fp8dist.kernels import Quantized, Target, backend, quantize
from fp8dist.kernels.matmul import dense, grouped, native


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
    """How the recipe's float8 matmuls run: native, Triton or emulated, or as in native+Triton."""

    def way(a: Quantized, b: Quantized, fast_accum: bool) -> str:
        case = native.kind_of(a, b), a.dtype, b.dtype, device
        chosen = dense.choose(*case, torch.bfloat16, fast_accum, backend.uses_triton(a.data))
        return "native" if chosen == "scaled after" else chosen

    return "emulated" if config.emulate else _joined(way(*x) for x in _matmuls(config, device, 512))


def grouped_path(
    config: Float8LinearConfig, device: torch.device, sizes: Sequence[int] = (2048,)
) -> str:
    """The same for experts that have one of `sizes` in each dim, which may also take a loop."""

    def way(a: Quantized, b: Quantized, fast_accum: bool) -> str:
        if grouped.native_kind(a, b, 1, torch.bfloat16, fast_accum, False):
            return "native"
        if not grouped.suits_triton(a, b, torch.bfloat16, False):
            return "loop"
        return "emulated" if grouped.is_decoded(a, b) else "Triton"

    ways = (way(*x) for size in sizes for x in _matmuls(config, device, size))
    return "loop" if config.emulate else _joined(ways)


def _joined(ways: Iterable[str]) -> str:
    order = ["native", "Triton", "emulated", "loop"]
    return "+".join(sorted(set(ways), key=order.index)) or "native"


def _matmuls(
    config: Float8LinearConfig, device: torch.device, size: int
) -> Iterator[tuple[Quantized, Quantized, bool]]:
    """Stand-ins for the operands of each float8 matmul, and whether it accumulates fast."""
    options = (
        config.gemm_config_output,
        config.gemm_config_grad_input,
        config.gemm_config_grad_weight,
    )
    in_float8 = [
        o for o, names in zip(options, MATMULS, strict=True) if getattr(config._casts, names[0])
    ]
    for pair, option in zip(matmul_targets(config), in_float8, strict=True):
        casts = quantize(torch.empty(size, size, device="meta"), pair)
        a, b = (q._replace(data=torch.empty_like(q.data, device=device)) for q in casts)
        yield a, b, option.use_fast_accum


def matmul_targets(config: Float8LinearConfig) -> Iterator[list[Target]]:
    """The two casts of each float8 matmul, turned so that both contract dim 1."""
    for operands in MATMULS:
        if all(pair := [getattr(config._casts, name) for name in operands]):
            blocks = (t.format.block if t.dim == 1 else t.format.block[::-1] for t in pair)
            formats = (t.format._replace(rotated=False) for t in pair)  # which would mix the rows
            yield [Target(f._replace(block=b)) for f, b in zip(formats, blocks, strict=True)]


@contextmanager
def quiet_emulation() -> Iterator[None]:
    """Silences the warning about an emulated matmul, for a command whose table says the same."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*will not be faster")
        yield
