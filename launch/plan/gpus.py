"""Common GPUs, in nodes that give each a 400 Gb/s network card. It needs no torch."""

from typing import NamedTuple

from fp8dist.diagnostics.peaks import peak_tflops

_NETWORK_GB_PER_S = 50


class Gpu(NamedTuple):
    """A device's peak figures. A speed of 0 is unknown, and counts as infinitely fast."""

    memory_gib: float = 0
    tflops: float = 0
    """Dense, in the job's dtype. Float8 is taken to be twice as fast."""
    network_gb_per_s: float = 0
    """What it can send to other nodes."""
    node_gb_per_s: float = 0
    nvfp4_speedup: float = 1
    """Over the job's dtype, whose tensor cores emulate NVFP4 on most devices."""


def _gpu(name: str, *, memory_gib: float, node_gb_per_s: float, nvfp4_speedup: float = 1) -> Gpu:
    return Gpu(memory_gib, peak_tflops(name) or 0, _NETWORK_GB_PER_S, node_gb_per_s, nvfp4_speedup)


GPUS = {
    "h100": _gpu("H100", memory_gib=78, node_gb_per_s=450),
    "h200": _gpu("H200", memory_gib=139, node_gb_per_s=450),
    "b200": _gpu("B200", memory_gib=167, node_gb_per_s=900, nvfp4_speedup=4),
    "mi300x": _gpu("MI300X", memory_gib=178, node_gb_per_s=448),
}
