"""Buffers of zeros for kernels that raise an amax with atomics, at no launch of their own.

A kernel cannot clear the buffer that it adds to, since its programs run in any order. It clears a
spare one instead, which the next kernel on the same stream takes. Each buffer is taken once, and
then belongs to whoever took it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fp8dist import compat

_spares: dict[tuple[object, ...], Tensor] = {}


def capacity(size: int) -> int:
    """The length of a buffer for `size` values. Powers of two keep the spares few."""
    return 1 << (size - 1).bit_length()


def launch_with(
    launch: Callable[..., None], length: int, x: Tensor, *others: Tensor | None
) -> Tensor:
    """Calls `launch(x, *others, zeros, spare)`, which must clear `spare`, and returns `zeros`.

    Both are float32 columns of `length`, which is a `capacity`.
    """
    device, stream = x.device, 0
    if x.is_cuda:
        if torch.cuda.is_current_stream_capturing():
            # Every replay must clear its own buffer, and may run on any stream.
            zeros, spare = _buffers(None, length, device)
            launch(x, *others, zeros, spare)
            return zeros
        stream = compat.raw_stream(device.index)
    # Autograd refuses to save a tensor that was made in inference mode.
    key = (device, stream, length, torch.is_inference_mode_enabled())
    zeros, spare = _buffers(_spares.pop(key, None), length, device)
    launch(x, *others, zeros, spare)
    _spares[key] = spare
    return zeros


def _buffers(zeros: Tensor | None, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    if compat.current_dispatch_mode() is not None:
        # Selective checkpointing could hand out a buffer twice, and expects the same ops each time.
        with compat.without_dispatch_modes():
            return _buffers(zeros, length, device)
    if zeros is None:
        zeros = torch.zeros(length, 1, dtype=torch.float32, device=device)
    return zeros, torch.empty_like(zeros)
