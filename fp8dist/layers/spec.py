"""The description of one call of a float8 matmul."""

from typing import NamedTuple

import torch

from fp8dist.config import Casts
from fp8dist.layers.joint import Joint
from fp8dist.layers.routing import Order, Route
from fp8dist.runtime import ModelState
from fp8dist.scaling.cache import CastCache, KnownCasts
from fp8dist.scaling.spans import MeshAxis, Span
from fp8dist.weights import WeightState


class Scatter(NamedTuple):
    """A reduce-scatter of the output along a token dim, and so a gather of its gradient."""

    dim: int
    axis: MeshAxis


class Routing(NamedTuple):
    """How the rows of a grouped matmul arrive, and how they leave."""

    route: Route
    inputs: Order
    outputs: Order


class MatmulSpec(NamedTuple):
    """All that `y = x Wᵀ`, `dx = g W` and `dW = gᵀ x` need besides their tensors."""

    model: ModelState
    weight: WeightState
    casts: Casts
    """The recipe's, with the amaxes that are known for this call."""
    dtype: torch.dtype
    """Of the output and of all three matmuls."""
    tokens: Span
    ins: Span
    outs: Span
    scatter: Scatter | None
    routing: Routing | None
    """For a stack of weights, of which each row of `x` meets one."""
    needs_dx: bool
    needs_dw: bool
    """Whether a backward may ask for these. A given one may ask for less."""
    trains: bool
    """Whether a call that has no backward still feeds the amax histories."""
    keeps_weight_cast: bool
    """Whether backward gets the weight's cast, or the weight to cast again."""
    weight_casts: KnownCasts | None
    """Those of earlier calls, if the recipe reuses them."""
    cache: CastCache | None
    """The forward pass's, in which a producer leaves its casts of the gradient."""
    joint: Joint | None = None
    """If its gradients may be pending, so that it can run its backward with other layers."""
