"""PyTorch's matmuls for NVFP4, which take each operand's scales as [swizzled, outer].

They multiply the outer scales on the device, so nothing waits for it.
"""

import contextlib
import threading
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import hardware
from fp8dist.kernels.packing import E2M1

_LEVELS = [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise]
_SWIZZLES = [F.SwizzleType.SWIZZLE_32_4_4, F.SwizzleType.NO_SWIZZLE]


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scales_a: list[Tensor],
    scales_b: list[Tensor],
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    """`a @ b + bias`, from the bytes of a row-major `a` and a column-major `b`."""
    if not (a.is_cuda and compat.has_memory(a) and hardware.support(a.device).shares_outer_scale):
        return _scaled_mm(a, b, scales_a, scales_b, bias, out_dtype)
    with _shared_outer_scale.turn(a.device) as is_usable:
        if is_usable:
            return _scaled_mm(a, b, scales_a, scales_b, bias, out_dtype)
    out = _scaled_mm(a, b, scales_a[:1], scales_b[:1], None, torch.float32)
    out *= scales_a[1] * scales_b[1]
    return (out if bias is None else out.add_(bias)).to(out_dtype)


def grouped_mm(
    a: Tensor, b: Tensor, scales_a: list[Tensor], scales_b: list[Tensor], ends: Tensor
) -> Tensor:
    """Into bfloat16, with an outer scale for each group. `ends` count values, and not bytes."""
    if a.is_meta:  # which PyTorch's op refuses before 2.14
        shape = (len(a), b.shape[2]) if b.ndim == 3 else (len(ends), len(a), b.shape[1])
        return a.new_empty(shape, dtype=torch.bfloat16)
    a, b = a.view(E2M1), b.view(E2M1)
    out: Tensor = F.scaled_grouped_mm(  # type: ignore[attr-defined]
        a, b, scales_a, _LEVELS, scales_b, _LEVELS, _SWIZZLES, _SWIZZLES, offs=ends
    )
    return out


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scales_a: list[Tensor],
    scales_b: list[Tensor],
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    a, b = a.view(E2M1), b.view(E2M1)
    levels, swizzles = _LEVELS[: len(scales_a)], _SWIZZLES[: len(scales_a)]
    return F.scaled_mm(
        a, b, scales_a, levels, scales_b, levels, swizzles, swizzles, bias, out_dtype
    )


class _SharedOuterScale:
    """Before 2.14, PyTorch copies the product of the outer scales to one float for each process.

    That lies on the first GPU to use it. A matmul on another stream or thread could overwrite it
    before cuBLAS has read it, so they take turns.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._last: torch.cuda.Stream | None = None

    @contextlib.contextmanager
    def turn(self, device: torch.device) -> Iterator[bool]:
        """Yields whether this GPU may use it."""
        with self._lock:
            last = self._last
            is_usable = last is None or last.device_index == device.index
            is_new = last is None or last.cuda_stream != compat.raw_stream(device.index)
            # A capture cannot wait for outside work, and has begun with a synchronization.
            if is_usable and is_new and not compat.is_capturing():
                self._last = torch.cuda.current_stream(device)
                if last is not None:
                    self._last.wait_stream(last)
            yield is_usable


_shared_outer_scale = _SharedOuterScale()
