"""AdamW's step in plain PyTorch, which defines its bits, and what a step is given."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fp8dist.kernels.cast import reference as cast
from fp8dist.kernels.grid import count_blocks, spread
from fp8dist.kernels.noise import KEY_STRIDE, as_int32, high_half, mix
from fp8dist.kernels.quantized import MX_BLOCK, MXFP8, Quantized


class Moments(NamedTuple):
    """A rank's state of one parameter, as contiguous bytes."""

    exp_avg_codes: Tensor
    exp_avg_scales: Tensor
    exp_avg_root_codes: Tensor
    exp_avg_root_scales: Tensor


class ShardBounds(NamedTuple):
    """Where a rank's part lies in a stack of matrices. A lone matrix is a stack of one."""

    shape: tuple[int, ...]
    start: tuple[int, ...]
    global_shape: tuple[int, ...]
    straddles: bool
    """Whether a block may lie on two ranks. Each rank then has all the scales of its rows."""

    @property
    def offset(self) -> int:
        """How far into its first block a row begins."""
        return self.start[2] % MX_BLOCK

    @property
    def blocks(self) -> slice:
        """Those of this rank's scales that its codes use, in each row."""
        first = self.start[2] // MX_BLOCK if self.straddles else 0
        return slice(first, first + count_blocks(self.shape[2], MX_BLOCK, self.offset))


class Coefficients(NamedTuple):
    """The numbers of one step."""

    beta1: float
    rest1: float
    beta2: float
    rest2: float
    root_correction: float
    eps: float
    step_size: float
    decay: float
    key: int
    """Seeds the noise."""

    @classmethod
    def of(
        cls, step: int, lr: float, betas: tuple[float, float], eps: float, weight_decay: float
    ) -> "Coefficients":
        beta1, beta2 = betas
        return cls(
            beta1=beta1,
            rest1=1 - beta1,
            beta2=beta2,
            rest2=1 - beta2,
            root_correction=1 / math.sqrt(1 - beta2**step),
            eps=eps,
            step_size=lr / (1 - beta1**step),
            decay=1 - lr * weight_decay,
            key=as_int32(step * KEY_STRIDE),
        )


def run_pass(
    weight: Tensor,
    grad: Tensor,
    moments: Moments,
    shard: ShardBounds,
    c: Coefficients,
    agreed: Tensor | None,
    *,
    measure: bool,
) -> None:
    """With `measure`, it only writes this rank's new scales to `agreed`."""
    codes = [moments.exp_avg_codes, moments.exp_avg_root_codes]
    scales = [s[..., shard.blocks] for s in (moments.exp_avg_scales, moments.exp_avg_root_scales)]
    block = (1,) * (weight.ndim - 1) + (MX_BLOCK,)
    offset = (0,) * (weight.ndim - 1) + (shard.offset,)
    mean, root = (
        cast.dequantize(Quantized(data.view(MXFP8.dtype), scale, block, offset))
        for data, scale in zip(codes, scales, strict=True)
    )
    # Each op rounds once, as in the kernel. A CPU's float32 root may be an ulp off.
    grad = grad.float()
    mean = mean * c.beta1 + grad * c.rest1
    root = (root * root * c.beta2 + grad * grad * c.rest2).double().sqrt().float()

    if agreed is None or measure:
        new = [cast.scales(cast.amax(x, block, offset), MXFP8)[1] for x in (mean, root)]
    else:
        new = list(agreed[..., shard.blocks])
    if measure:
        assert agreed is not None
        agreed[..., shard.blocks] = torch.stack(new)
        return
    weight.mul_(c.decay).sub_(mean * c.step_size / (root * c.root_correction + c.eps))

    noise = _noise(shard, c.key, weight.device).view(weight.shape)
    mean_up, root_up = (
        spread(cast.float_scale(_inverse(scale)), weight.shape, block, offset) for scale in new
    )
    codes[0].copy_(_round(mean * mean_up, noise & 0xFFFF))
    codes[1].copy_(torch.maximum(_round(root * root_up, high_half(noise)), (root > 0).int()))
    for scale, value in zip(scales, new, strict=True):
        scale.copy_(value)


def _inverse(scale: Tensor) -> Tensor:
    """Of an e8m0 scale. NaN is 0xFF, and stays so as the subtraction wraps round."""
    return 254 - scale


def _round(values: Tensor, noise: Tensor) -> Tensor:
    """The e4m3 code below or above each value, by 16 bits of noise, so that its mean is right."""
    magnitude = values.abs()
    # Drops 20 bits of the mantissa, and changes the exponent's bias from 127 to 7.
    normal = ((magnitude.view(torch.int32) + (noise << 4)) >> 20) - (120 << 3)
    subnormal = ((magnitude.clamp(max=1) * 2.0**25).int() + noise) >> 16
    codes = torch.where(magnitude < 2.0**-6, subnormal, normal) | ((values < 0).int() << 7)
    return torch.where(values.isnan(), 0x7F, codes)


def _noise(shard: ShardBounds, key: int, device: torch.device) -> Tensor:
    """32 bits for each element."""
    matrix, row, column = (
        torch.arange(start, start + length, dtype=torch.int32, device=device)
        for start, length in zip(shard.start, shard.shape, strict=True)
    )
    _, rows, columns = shard.global_shape
    return mix(((matrix[:, None] * rows + row)[..., None] * columns + column) ^ key)
