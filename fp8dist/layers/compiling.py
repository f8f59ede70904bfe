"""Steps that change no value, and steer the compiler to the graph that we want."""

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import Operand, Quantized
from fp8dist.kernels.cast import reference


def show_flattening(x: Operand, shape: torch.Size) -> Operand:
    """Inductor overlaps a matmul with its scatter only if it sees the tokens being flattened."""
    if not torch.compiler.is_compiling() or not isinstance(x, Quantized) or len(shape) == 2:
        return x
    if x.packing is not None:
        return x
    unflattened = x.data.view(torch.uint8).reshape(shape).view(x.data.dtype)
    return x._replace(data=unflattened.reshape(x.shape))


def written_once(x: Operand) -> Operand:
    """A new cast of a layer's input. Inductor would write it again for each layer that reads it."""
    if not torch.compiler.is_compiling() or compat.is_exporting() or not isinstance(x, Quantized):
        return x
    return x._replace(data=x.data.as_strided(x.data.shape, x.data.stride()))


def not_before(weight: Operand, g: Operand) -> Operand:
    """The weight, as a value that the compiler cannot compute before `g` exists.

    Else it would prepare backward's copy during forward, and that copy outlives FSDP's reshard.
    """
    if not torch.compiler.is_compiling():
        return weight
    source = g.scale if isinstance(g, Quantized) else g
    corner = source[(slice(1),) * source.ndim]
    zero = reference.stored((corner == 0).sum() // 2)  # in a form that Inductor does not fold
    if isinstance(weight, Tensor):
        return weight - zero.to(weight.dtype)
    if weight.outer is not None:  # one op decodes it, which any of its parts holds up
        return weight._replace(outer=weight.outer - zero)
    data = (weight.data.view(torch.uint8) | zero.to(torch.uint8)).view(weight.data.dtype)
    return weight._replace(data=data, scale=weight.scale - zero.to(weight.scale.dtype))
