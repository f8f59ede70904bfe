"""How fast GPUs are at their best. It needs no torch."""

import re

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


def peak_tflops(name: str) -> float | None:
    """For a GPU's name as its driver gives it, if that is known."""
    peaks = (peak for pattern, peak in _PEAKS.items() if re.search(rf"\b({pattern})\b", name))
    return None if "MIG" in name else next(peaks, None)
