"""Which ranks share what."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from fp8dist.launch.distributed.mesh import Mesh
from fp8dist.launch.job.layout import Layout
from fp8dist.launch.training.step import _clip
from tests import ranks


def test_neighbours_form_the_last_axis():
    layout = Layout(pp=2, dp_replicate=3, dp_shard=2, cp=2, tp=4, ep=8)
    assert (layout.world_size, layout.dp, layout.fsdp, layout.efsdp) == (96, 6, 4, 2)
    rank = 48 + 2 * 16 + 4 + 3
    assert layout.coordinates(rank) == {"pp": 1, "dp_replicate": 2, "dp_shard": 0, "cp": 1, "tp": 3}
    assert str(Layout(cp=2)) == "dp_replicate=1 dp_shard=1 cp=2 tp=1"


@ranks.on_ranks(4)
def test_the_norm_counts_each_gradient_once_whatever_its_mesh():
    mesh, rank = Mesh(Layout(cp=2, tp=2, ep=2), "cpu"), dist.get_rank()
    assert mesh.cp.mesh.tolist() == mesh.fsdp.mesh.tolist() == [rank % 2, rank % 2 + 2]
    assert (mesh.dp_rank, mesh.cp_rank) == (0, rank // 2)

    model, grads = nn.ModuleList(), []
    for inner, placement, outer in [
        (None, None, mesh.fsdp),
        (mesh.tp, Shard(1), mesh.fsdp),
        (mesh.tp, Replicate(), mesh.fsdp),
        (mesh.ep, Shard(0), mesh.expert_fsdp),
    ]:
        grads.append(grad := torch.randn(4, 6))
        layer = nn.Module()
        layer.weight = nn.Parameter(distribute_tensor(grad, inner, [placement]) if inner else grad)
        model.append(fully_shard(layer, mesh=outer))
        layer.weight.grad = layer.weight.detach().clone()
    assert _clip(model, 1.0).item() == pytest.approx(torch.stack(grads).norm().item())
    clipped = torch.stack([layer.weight.grad.full_tensor() for layer in model])
    assert clipped.norm().item() == pytest.approx(1.0)
