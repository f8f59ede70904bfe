"""Host time and CPU step time of a SwiGLU block, beside torchao and the plain block.

Run as `python -m benchmarks.cpu`.
"""

import copy
import statistics
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import fp8dist
from benchmarks.swiglu import (
    OUR_STYLES,
    PLAIN_STYLES,
    SwiGLU,
    sequence_parallel,
    torchao_styles,
    with_torchao,
)


def contenders(plain: nn.Module, recipe: str) -> dict[str, nn.Module]:
    return {
        "plain": copy.deepcopy(plain),
        "torchao": with_torchao(copy.deepcopy(plain), recipe),
        "fp8dist": fp8dist.convert_to_float8_training(copy.deepcopy(plain), config=recipe),
    }


def parallelize(models: dict[str, nn.Module], recipe: str) -> None:
    mesh = init_device_mesh("cpu", (2,))
    styles = {"plain": PLAIN_STYLES, "torchao": torchao_styles(recipe), "fp8dist": OUR_STYLES}
    for name, model in models.items():
        sequence_parallel(model, mesh, styles[name])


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
