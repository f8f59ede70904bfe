"""The block that the benchmarks measure, and how each library converts and splits it."""

import dataclasses

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, parallel

from fp8dist import parallel_styles

Styles = tuple[type, ...]
"""To prepare the input, then colwise and rowwise."""

_FLOAT8_NAMES = ("PrepareFloat8ModuleInput", "Float8ColwiseParallel", "Float8RowwiseParallel")
PLAIN_STYLES = (parallel.PrepareModuleInput, parallel.ColwiseParallel, parallel.RowwiseParallel)
OUR_STYLES = tuple(getattr(parallel_styles, name) for name in _FLOAT8_NAMES)


class SwiGLU(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.gate = nn.Linear(width, hidden, bias=False)
        self.up = nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


def sequence_parallel(blocks: nn.Sequential, mesh: DeviceMesh, styles: Styles) -> None:
    prepare, colwise, rowwise = styles
    plan = {
        "*": prepare(input_layouts=Shard(1), desired_input_layouts=Replicate()),
        "*.gate": colwise(),
        "*.up": colwise(),
        "*.down": rowwise(output_layouts=Shard(1)),
    }
    parallel.parallelize_module(blocks, mesh, plan)


def with_torchao(model: nn.Module, recipe: str, *, float8_gather: bool = False) -> nn.Module:
    import torchao.float8

    config = torchao.float8.Float8LinearConfig.from_recipe_name(recipe)
    config = dataclasses.replace(config, emulate=True, enable_fsdp_float8_all_gather=float8_gather)
    return torchao.float8.convert_to_float8_training(model, config=config)


def torchao_styles(recipe: str) -> Styles:
    """Its own styles are for tensorwise scaling only."""
    from torchao.float8 import float8_tensor_parallel

    own = tuple(getattr(float8_tensor_parallel, name) for name in _FLOAT8_NAMES)
    return own if recipe == "tensorwise" else PLAIN_STYLES
