"""Float8 with Lightning and Fabric: convert in the hook that shards, just before sharding.

A precision plugin would come too late, since ModelParallelStrategy calls it after that hook.

torchrun --nproc-per-node 2 examples/with_lightning.py
"""

import lightning
import torch
from lightning.fabric.strategies import ModelParallelStrategy as FabricStrategy
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from fp8dist import convert_to_float8_training
from fp8dist.parallel_styles import fully_shard_float8

BATCH = torch.linspace(-1, 1, 8 * 64).view(8, 64)


def build() -> nn.Sequential:
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)) for _ in range(2))
    return nn.Sequential(*blocks)


def parallelize(model: nn.Sequential, mesh: DeviceMesh) -> nn.Module:
    convert_to_float8_training(model, config="rowwise")
    for module in (*model, model):
        fully_shard_float8(module, mesh=mesh["data_parallel"])
    return model


class Autoencoder(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model: nn.Module | None = None
        self.losses: list[float] = []

    def configure_model(self) -> None:
        if self.model is None:  # Lightning calls this again for each stage, such as validation
            self.model = parallelize(build(), self.device_mesh)

    def training_step(self, x: torch.Tensor) -> torch.Tensor:
        loss = (self.model(x) - x).square().mean()
        self.losses.append(loss.item())
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=5e-3)


def with_trainer(ranks: int = 2) -> list[float]:
    strategy = ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    module = Autoencoder()
    lightning.Trainer(devices=ranks, strategy=strategy, max_steps=5, **quiet).fit(
        module, iter([BATCH] * 5)
    )
    return module.losses


def with_fabric(ranks: int = 2) -> list[float]:
    strategy = FabricStrategy(parallelize, data_parallel_size=ranks, tensor_parallel_size=1)
    fabric = lightning.Fabric(devices=ranks, strategy=strategy)
    fabric.launch()
    model, x, losses = fabric.setup_module(build()), BATCH.to(fabric.device), []
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), lr=5e-3))
    for _ in range(5):
        loss = (model(x) - x).square().mean()
        fabric.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    print(with_trainer(), with_fabric())
