"""From a layer's DTensors to local tensors and back."""

from typing import NamedTuple

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from fp8dist import compat
from fp8dist.layers.joint import Joint, share_of
from fp8dist.layers.spec import Scatter
from fp8dist.scaling.spans import MeshAxis, Span, matrix_spans, mesh_axis


class Local(NamedTuple):
    """A rank's part of one call."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    tokens: tuple[MeshAxis, ...] = ()
    outs: Span = Span()
    ins: Span = Span()
    scatter: Scatter | None = None
    mesh: DeviceMesh | None = None
    output_placements: tuple[Placement, ...] = ()
    experts: Span = Span()
    joint: Joint | None = None


class _Rule(NamedTuple):
    """Placements on one mesh axis."""

    x: Placement
    x_grad: Placement
    weight_grad: Placement
    bias: Placement
    bias_grad: Placement
    output: Placement


def _rule(weight: Placement, x: Placement, last: int) -> _Rule:
    if isinstance(weight, Shard) and weight.dim == 0:
        return _Rule(Replicate(), Partial(), weight, Shard(0), Shard(0), Shard(last))
    if isinstance(weight, Shard):
        return _Rule(Shard(last), Shard(last), weight, Replicate(), Replicate(), Partial())
    if not weight.is_replicate():
        raise ValueError(f"Float8Linear needs a sharded or replicated weight, not {weight}.")
    if isinstance(x, Shard) and x.dim != last:
        return _Rule(x, x, Partial(), Replicate(), Partial(), x)
    return _Rule(*[Replicate()] * 6)


def to_local(x: Tensor, weight: Tensor, bias: Tensor | None, scatter_dim: int | None) -> Local:
    """Brings the input to the layout that the weight calls for, and unwraps the DTensors."""
    if not isinstance(x, DTensor) and not isinstance(weight, DTensor):
        return Local(x, weight, bias)
    if not isinstance(x, DTensor) or not isinstance(weight, DTensor):
        raise TypeError(
            "Float8Linear got a DTensor and a plain tensor as its input and weight. Give the layer "
            "a parallel style, and under FSDP call it through the module that was sharded."
        )
    mesh, last = weight.device_mesh, x.ndim - 1
    rules = [_rule(w, at, last) for w, at in zip(weight.placements, x.placements, strict=True)]
    outs, ins = matrix_spans(mesh, weight.placements, weight.shape)
    tokens = tuple(
        mesh_axis(mesh, mesh_dim)
        for mesh_dim, rule in enumerate(rules)
        if rule.weight_grad.is_partial() and mesh.size(mesh_dim) > 1
    )
    placements, scatter = tuple(rule.output for rule in rules), None
    if scatter_dim is not None and ins.axes and scatter_dim % x.ndim != last:
        scatter = Scatter(scatter_dim % x.ndim, ins.axes[0])
        placements = (Shard(scatter.dim),)
    if isinstance(bias, DTensor):
        bias = _local(bias, [rule.bias for rule in rules], [rule.bias_grad for rule in rules])
    if (share := share_of(x, weight)) is not None:
        rest = bias, tokens, outs, ins, scatter, mesh, placements
        return Local(share.x, share.weight, *rest, joint=share.joint)
    return Local(
        _local(x, [rule.x for rule in rules], [rule.x_grad for rule in rules]),
        weight.to_local(grad_placements=[rule.weight_grad for rule in rules]),
        bias,
        tokens,
        outs,
        ins,
        scatter,
        mesh,
        placements,
    )


def from_local(y: Tensor, local: Local, x: Tensor, weight: Tensor) -> Tensor:
    if local.mesh is None:
        return y
    shape = (*x.shape[:-1], weight.shape[0])
    return compat.wrap_local(y, local.mesh, local.output_placements, shape)


def _local(tensor: DTensor, placements: list[Placement], grad: list[Placement]) -> Tensor:
    if list(tensor.placements) != placements:
        tensor = tensor.redistribute(placements=placements, async_op=True)
    return tensor.to_local(grad_placements=grad)
