"""Buffers of zeros for kernels that raise an amax with atomics, at no launch of their own.

A kernel cannot clear the buffer that it adds to, since its programs run in any order. It clears a
spare one instead, which the next kernel on the same stream takes. Each buffer is taken once, and
then belongs to whoever took it.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from fp8dist import compat

_spares: dict[object, Tensor] = {}


def capacity(size: int) -> int:
    """The length of a buffer for `size` values. Powers of two keep the spares few."""
    return 1 << (size - 1).bit_length()


def launch_with(
    launch: Callable[..., None], length: int, x: Tensor, *others: Tensor | None, keep: bool = True
) -> Tensor:
    """Calls `launch(x, *others, zeros, spare)`, which must clear `spare`, and returns `zeros`.

    Both are float32 columns of `length`, which is a `capacity`. An op in a compiled graph must not
    `keep` the spare: with Inductor's CUDA graphs, even its warm-up allocates from their pool.
    """
    device, key = x.device, None
    on_gpu = x.is_cuda
    # Each replay of a CUDA graph must clear its own buffer, and may run on any stream.
    if keep and not (on_gpu and torch.cuda.is_current_stream_capturing()):
        stream = compat.raw_stream(device.index) if on_gpu else 0
        # Autograd refuses to save a tensor that was made in inference mode.
        key = (device, stream, length, torch.is_inference_mode_enabled())
    zeros = _spares.pop(key, None)
    if compat.count_dispatch_modes():
        # Selective checkpointing could hand out a buffer twice, and expects the same ops each time.
        with compat.without_dispatch_modes():
            zeros, spare = _buffers(zeros, length, device)
    else:
        zeros, spare = _buffers(zeros, length, device)
    launch(x, *others, zeros, spare)
    if key is not None:
        _spares[key] = spare
    return zeros


def _buffers(zeros: Tensor | None, length: int, device: torch.device) -> tuple[Tensor, Tensor]:
    if zeros is None:
        zeros = torch.zeros(length, 1, dtype=torch.float32, device=device)
    return zeros, torch.empty_like(zeros)
