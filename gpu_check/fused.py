"""Bandwidth of the kernels between the float8 layers, as a share of the device's copy.

python -m gpu_check.fused
"""

from functools import partial

import torch

from fp8dist.config import named_recipe
from fp8dist.config.casts import native_dtype
from fp8dist.diagnostics.device import device_name, find_device
from fp8dist.kernels import Target, combine, decode, loss, producers, quantize, rope
from fp8dist.kernels.quantized import NVFP4
from gpu_check.casts import print_bandwidths
from gpu_check.stages import Size
from gpu_check.turns import building

HEAD, CHOICES, CHUNKS = 128, 8, 4


def cases(sizes, device):
    """The calls of a `rowwise` step, and that of a frozen four-bit weight, by name."""
    tokens, width, hidden, vocabulary = sizes
    new = partial(torch.randn, dtype=torch.bfloat16, device=device)
    casts, kept_as = named_recipe("rowwise")._casts, producers.kept_format(native_dtype("e4m3"))
    forward = producers.Wanted((casts.input,), float8_only=True)
    backward = forward._replace(targets=(casts.grad_output, casts.grad_output_for_grad_weight))

    x, weight, norm = new(tokens, width), new(width), producers.Norm(1e-5, 0, torch.bfloat16)
    yield "norm", (call := partial(producers.rms_norm, x, weight, norm, forward, kept_as))
    _, factor, kept = call()
    grad, *terms, residual = (new(tokens, width) for _ in range(4))
    around = producers.Around(tuple(terms), None, residual, producers.amaxes_for(backward, width))
    saved = kept, factor, weight, 0, x.dtype
    yield "norm, backward", partial(producers.rms_norm_backward, grad, *saved, around)

    rotation = rope.Rotation(new(tokens, HEAD), new(tokens, HEAD), width // HEAD, neighbours=False)
    yield "rotary embedding", partial(rope.rotate, x.view(-1, HEAD), rotation, x.dtype)

    gate, up = new(tokens, hidden), new(tokens, hidden)
    yield "gated", (call := partial(producers.gated, gate, up, "silu", forward, kept_as))
    saved = *call()[1:], "silu", (backward, backward)
    yield "gated, backward", partial(producers.gated_backward, up, *saved)

    logits = new(tokens // CHUNKS, vocabulary)
    targets = torch.randint(vocabulary, logits.shape[:1], device=device)
    yield "loss", (call := partial(loss.statistics, logits, targets, loss.Squash()))
    yield "loss, gradient", partial(loss.gradient, logits, targets, *call(), loss.Squash())

    index = torch.randperm(tokens * CHOICES, device=device).view(tokens, CHOICES)
    chosen = new(tokens * CHOICES, width), index, new(tokens, CHOICES)
    yield "sum of experts", partial(combine.combine, *chosen, x.dtype)
    yield "sum of experts, backward", partial(combine.combine_backward, grad, *chosen)

    (frozen,) = quantize(new(hidden, width), [Target(NVFP4)])
    yield "decoding nvfp4", partial(decode, frozen, x.dtype)


def measure(sizes, device):
    device = find_device(device)
    with building():
        calls = dict(cases(sizes, device))
        copied = torch.empty(sizes[0], sizes[2], dtype=torch.bfloat16, device=device)
    print_bandwidths(calls, copied)


if __name__ == "__main__":
    print(f"{device_name(find_device('cuda'))}, {Size().fused} in bf16\n")
    measure(Size().fused, "cuda")
