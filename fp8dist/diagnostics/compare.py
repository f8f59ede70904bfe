"""The inputs of the doctor's checks, and how they compare a device's results."""

from typing import TypeVar

import torch
from torch import Tensor

from fp8dist.kernels import Operand, Quantized

T = TypeVar("T", Tensor, Quantized, Operand)


class Mismatch(Exception):
    """A result on the device differs from the reference."""


def sample_matrix(rows: int, cols: int) -> Tensor:
    """Magnitudes differ by row and by column, so that a scale in the wrong place shows."""
    generator = torch.Generator().manual_seed(rows * cols)
    noise = torch.randn(rows + 1, cols + 1, generator=generator)
    return noise[1:, 1:] * (noise[:1, 1:] + noise[1:, :1]).exp()


def moved_to(x: T, device: torch.device | str) -> T:
    return x.map(lambda part: part.to(device)) if isinstance(x, Quantized) else x.to(device)


def compare_bits(what: str, actual: Tensor, expected: Tensor) -> None:
    """Devices differ in the sign and payload of a NaN, and may differ in nothing else."""
    actual, expected = actual.cpu().float(), expected.float()
    same = actual.view(torch.int32) == expected.view(torch.int32)
    _require(what, same | (actual.isnan() & expected.isnan()), actual, expected)


def compare_values(what: str, actual: Tensor, expected: Tensor, bound: Tensor) -> None:
    _require(what, (actual - expected).abs() <= bound, actual, expected)


def _require(what: str, right: Tensor, actual: Tensor, expected: Tensor) -> None:
    if not right.all():
        raise Mismatch(
            f"{int((~right).sum())} of {right.numel()} {what} are wrong, "
            f"such as {actual[~right][0].item()} for {expected[~right][0].item()}."
        )
