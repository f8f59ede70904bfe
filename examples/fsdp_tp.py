"""A plain training loop under FSDP2 and tensor parallelism, with a float8 all-gather in both.

torchrun --nproc-per-node 4 examples/fsdp_tp.py
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module

from fp8dist import convert_to_float8_training
from fp8dist.parallel_styles import (
    Float8ColwiseParallel,
    Float8RowwiseParallel,
    PrepareFloat8ModuleInput,
    fully_shard_float8,
)


class MLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, 4 * width, bias=False)
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.mlp = MLP(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.mlp(x)


def main(device: str) -> list[float]:
    mesh = init_device_mesh(device, (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    torch.manual_seed(0)
    model = nn.Sequential(Block(64), Block(64)).to(device)

    convert_to_float8_training(model, config="rowwise")
    for block in model:
        plan = {
            "mlp": PrepareFloat8ModuleInput(
                input_layouts=Shard(1), desired_input_layouts=Replicate()
            ),
            "mlp.gate": Float8ColwiseParallel(),
            "mlp.up": Float8ColwiseParallel(),
            "mlp.down": Float8RowwiseParallel(output_layouts=Shard(1)),
        }
        parallelize_module(block, mesh["tp"], plan)
        fully_shard_float8(block, mesh=mesh["dp"])
    fully_shard_float8(model, mesh=mesh["dp"])

    # From here on, nothing is particular to float8.
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    torch.manual_seed(dist.get_rank())
    for _ in range(20):
        x = torch.randn(8, 16, 64, device=device)  # this rank's batch and part of the sequence
        loss = F.mse_loss(model(x), x.abs())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    history = main("cuda" if on_gpu else "cpu")
    if dist.get_rank() == 0:
        print(f"loss: {history[0]:.3f} -> {history[-1]:.3f}")
    dist.destroy_process_group()
