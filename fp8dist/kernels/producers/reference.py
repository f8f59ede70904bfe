"""The producers in plain PyTorch, which defines their results."""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8dist.kernels.cast.reference import amax, dequantize, quantize
from fp8dist.kernels.grid import Block
from fp8dist.kernels.quantized import Format, Operand, Quantized, Target
from fp8dist.kernels.rope.reference import Rotation, rotate

Activation = Literal["silu", "gelu", "gelu_tanh"]
ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


class Writes(NamedTuple):
    """What one pass over a result makes of it."""

    values: bool
    casts: tuple[Target, ...]
    amaxes: tuple[Block, ...]
    """For the casts that have to wait for the rest of a block."""


class Result(NamedTuple):
    """What was written."""

    values: Tensor | None
    casts: list[tuple[Target, Quantized]]
    amaxes: dict[Block, Tensor]


class Norm(NamedTuple):
    """`x / sqrt(mean(x²) + eps) * (offset + weight)`, as `dtype`."""

    eps: float
    offset: int
    dtype: torch.dtype


class Around(NamedTuple):
    """What a norm's backward does before and after its own work. Each step rounds its result."""

    terms: tuple[Tensor, ...] = ()
    """Are added to the gradient that arrives, from left to right."""
    rotation: Rotation | None = None
    """Of the norm's result."""
    addend: Tensor | None = None
    """Is added to the gradient of the input."""
    amaxes: tuple[Block, ...] = ()
    """To find of that sum. Each block spans a whole row, a whole column, or both."""


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    norm: Norm,
    writes: Writes,
    keep: Format | None,
    rotation: Rotation | None,
) -> tuple[Result, Tensor, Quantized | None]:
    values = x.float()
    inverse_rms = torch.rsqrt(values.square().mean(1, keepdim=True) + norm.eps)
    y = values * inverse_rms
    if weight is not None:
        y = y * (weight.float() + norm.offset)
    y = y.to(norm.dtype)
    if rotation is not None:
        y = rotate(y, rotation, norm.dtype, backward=False)
    return _write(y, writes), inverse_rms, _keep(x, keep)


def rms_norm_backward(
    grad: Tensor,
    x: Operand,
    inverse_rms: Tensor,
    weight: Tensor | None,
    offset: int,
    dtype: torch.dtype,
    around: Around,
) -> tuple[Result, Tensor | None]:
    for term in around.terms:
        grad = grad + term
    if around.rotation is not None:
        grad = rotate(grad, around.rotation, grad.dtype, backward=True)
    normed = (dequantize(x) if isinstance(x, Quantized) else x.float()) * inverse_rms
    g, weight_grad = grad.float(), None
    if weight is not None:
        weight_grad = (g * normed).sum(0).to(weight.dtype)
        g = g * (weight.float() + offset)
    x_grad = ((g - normed * (g * normed).mean(1, keepdim=True)) * inverse_rms).to(dtype)
    x_grad = x_grad if around.addend is None else x_grad + around.addend
    return _write(x_grad, Writes(True, (), around.amaxes)), weight_grad


def gated(
    gate: Tensor, up: Tensor, activation: Activation, writes: Writes, keep: Format | None
) -> tuple[Result, Quantized | None, Quantized | None]:
    y = ACTIVATIONS[activation](gate.float()) * up.float()
    return _write(y.to(gate.dtype), writes), _keep(gate, keep), _keep(up, keep)


def gated_backward(
    grad: Tensor, gate: Quantized, up: Quantized, activation: Activation, writes: list[Writes]
) -> list[Result]:
    g, z = grad.float(), dequantize(gate)
    gate_grad = _times_derivative(g * dequantize(up), z, activation).to(grad.dtype)
    up_grad = (g * ACTIVATIONS[activation](z)).to(grad.dtype)
    if len(writes) == 1:
        return [_write(torch.cat([gate_grad, up_grad], dim=1), writes[0])]
    return [_write(gate_grad, writes[0]), _write(up_grad, writes[1])]


def _times_derivative(g: Tensor, z: Tensor, activation: Activation) -> Tensor:
    if activation == "silu":
        return torch.ops.aten.silu_backward(g, z)  # type: ignore[no-any-return]
    approximate = "tanh" if activation == "gelu_tanh" else "none"
    return torch.ops.aten.gelu_backward(g, z, approximate=approximate)  # type: ignore[no-any-return]


def _write(values: Tensor, writes: Writes) -> Result:
    casts = quantize(values, writes.casts, (0, 0))
    return Result(
        values if writes.values else None,
        [(target, casts[at]) for at, target in enumerate(writes.casts)],
        {block: amax(values, block, (0, 0)) for block in writes.amaxes},
    )


def _keep(x: Tensor, format: Format | None) -> Quantized | None:
    return None if format is None else quantize(x, [Target(format)], (0, 0))[0]
