"""The modules that import Triton, which is slow and may be missing. Each loads on first use."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = [
    "adamw_kernels",
    "gradient_kernels",
    "launchers",
    "matmul_launchers",
    "producer_launchers",
]

if TYPE_CHECKING:
    from fp8dist.kernels import (
        adamw_kernels,
        gradient_kernels,
        launchers,
        matmul_launchers,
        producer_launchers,
    )


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(name)
    module = globals()[name] = importlib.import_module(f"fp8dist.kernels.{name}")
    return module
