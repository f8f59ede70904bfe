"""Tensor parallelism for a layer with a LoRA adapter, `y = W x + B A x`.

| `W` is split by | `A`              | `B`            | what the ranks add up       |
|-----------------|------------------|----------------|-----------------------------|
| its outputs     | whole            | split like `W` | the gradient of `A`         |
| its inputs      | split like `W`   | whole          | `A x`, which is rank wide   |
"""

from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    parallelize_module,
)

from fp8dist import compat
from fp8dist.launch.model import lora
from fp8dist.parallel_styles.plain import PlainParameters, as_dtensor


def with_adapters(model: nn.Module, plan: dict[str, ParallelStyle]) -> dict[str, ParallelStyle]:
    """A plan for the base model, extended to its adapters if it has any."""
    if lora.config_of(model) is None:
        return plan
    return {
        name: _Adapted(style) if isinstance(style, ColwiseParallel | RowwiseParallel) else style
        for name, style in plan.items()
    }


class _Adapted(ParallelStyle):
    """Applies `style` to a layer, and gives its adapter's result the layout of the layer's."""

    def __init__(self, style: ColwiseParallel | RowwiseParallel) -> None:
        self.style = style

    def _apply(self, module: Any, device_mesh: DeviceMesh) -> Any:
        def shard(part: nn.Module, style: ParallelStyle) -> None:
            parallelize_module(part, device_mesh, style, src_data_rank=self.src_data_rank)

        if not hasattr(module, "lora_A"):
            shard(module, self.style)
            return module
        shard(module.base_layer, self.style)
        down, up = module.lora_A[lora.ADAPTER], module.lora_B[lora.ADAPTER]
        (arrives,), (leaves,) = self.style.input_layouts, self.style.output_layouts
        is_colwise = isinstance(self.style, ColwiseParallel)
        tokens: list[int] = []  # the sizes of the running call, which one slice cannot tell

        def enter(_: nn.Module, args: tuple[Tensor]) -> Tensor:
            x = as_dtensor(args[0], device_mesh, arrives)
            tokens[:] = x.shape[:-1]
            if is_colwise:
                return x.redistribute(placements=[Replicate()]).to_local(
                    grad_placements=[Partial()]
                )
            return x.redistribute(placements=[Shard(x.ndim - 1)]).to_local()

        def add_up(_: nn.Module, args: Any, part: Tensor) -> Tensor:
            summed = compat.wrap_local(part, device_mesh, [Partial()], part.shape)
            return summed.redistribute(placements=[leaves]).to_local()

        def leave(_: nn.Module, args: Any, local: Tensor) -> Tensor:
            split = Shard(local.ndim - 1) if is_colwise else leaves
            y = compat.wrap_local(local, device_mesh, [split], (*tokens, up.out_features))
            y = y.redistribute(placements=[leaves])
            return y.to_local() if self.style.use_local_output else y

        module.lora_dropout[lora.ADAPTER].register_forward_pre_hook(enter)
        shard(down, PlainParameters(Replicate() if is_colwise else Shard(1)))
        if is_colwise:
            shard(up, PlainParameters(Shard(0)))
        else:
            down.register_forward_hook(add_up)
            if leaves.is_shard():  # each rank sees its own tokens
                shard(up, PlainParameters(Replicate()))
        up.register_forward_hook(leave)
        return module
