"""Host time and CPU step time of a SwiGLU block, beside torchao and the plain block.

Run as `python -m benchmarks.cpu`.
"""

import copy
import dataclasses
import statistics
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torchao.float8
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)
from torch.testing._internal.distributed.fake_pg import FakeStore
from torchao.float8 import float8_tensor_parallel as torchao_styles

import fp8dist
from fp8dist import parallel_styles

PLAIN_STYLES = (PrepareModuleInput, ColwiseParallel, RowwiseParallel)
STYLE_NAMES = ("PrepareFloat8ModuleInput", "Float8ColwiseParallel", "Float8RowwiseParallel")


class SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down(F.silu(self.gate(x)) * self.up(x))
        return out


def contenders(plain: nn.Module, recipe: str) -> dict[str, nn.Module]:
    config = torchao.float8.Float8LinearConfig.from_recipe_name(recipe)
    config = dataclasses.replace(config, emulate=True)
    return {
        "plain": copy.deepcopy(plain),
        "torchao": torchao.float8.convert_to_float8_training(copy.deepcopy(plain), config=config),
        "fp8dist": fp8dist.convert_to_float8_training(copy.deepcopy(plain), config=recipe),
    }


def parallelize(models: dict[str, nn.Module], recipe: str) -> None:
    mesh = init_device_mesh("cpu", (2,))
    # torchao's own styles are for tensorwise scaling only.
    libraries = {"fp8dist": parallel_styles, "torchao": recipe == "tensorwise" and torchao_styles}
    for name, model in models.items():
        library = libraries.get(name)
        styles = [getattr(library, style) for style in STYLE_NAMES] if library else PLAIN_STYLES
        prepare, colwise, rowwise = styles
        plan = {
            "0": prepare(input_layouts=Shard(1), desired_input_layouts=Replicate()),
            "0.gate": colwise(),
            "0.up": colwise(),
            "0.down": rowwise(output_layouts=Shard(1)),
        }
        parallelize_module(model, mesh, plan)


def compare(title: str, models: dict[str, nn.Module], x: Tensor, rounds: int) -> None:
    """Takes turns, so that all see the same machine, and counts only this thread's CPU time."""
    times: dict[str, list[float]] = {name: [] for name in models}
    grad = torch.randn_like(x)
    for _ in range(rounds + 2):
        for name, model in models.items():
            model.zero_grad()
            start = time.thread_time()
            model(x.detach().requires_grad_()).backward(grad)
            times[name].append(time.thread_time() - start)
    plain, peer, ours = (statistics.median(series[2:]) for series in times.values())
    print(f"{title:<34}{peer / plain:>15.2f}{ours / plain:>15.2f}{ours / peer:>17.2f}")


def main() -> None:
    torch.set_num_threads(1)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    print(f"{'':<34}{'torchao/plain':>15}{'fp8dist/plain':>15}{'fp8dist/torchao':>17}")
    for recipe in ("tensorwise", "rowwise"):
        small = nn.Sequential(SwiGLU(16, 16))
        compare(f"host, {recipe}", contenders(small, recipe), torch.randn(16, 16), 300)
        models = contenders(nn.Sequential(SwiGLU(16, 32)), recipe)
        parallelize(models, recipe)
        compare(f"host under TP and SP, {recipe}", models, torch.randn(2, 8, 16), 200)
        large = nn.Sequential(SwiGLU(512, 1536))
        compare(f"CPU step, {recipe}", contenders(large, recipe), torch.randn(1024, 512), 7)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
