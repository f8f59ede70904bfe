"""Styles for modules that work on plain tensors between tensor-parallel layers.

A router sorts and scatters, and attention's sinks meet plain scores. DTensor has no rules for much
of that, so these styles unwrap what such a module reads, and say how its gradients add up.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
)
from torch.distributed.tensor.parallel import ParallelStyle, SequenceParallel, parallelize_module

from fp8dist import compat
from fp8dist.layers import Float8Experts, Float8Layer


class PlainTokens(ParallelStyle):
    """Gives a module its first argument as a plain tensor of (batch, sequence, width).

    The argument `arrives` whole or split along the sequence, the module sees it as `inside`, and
    its first result `leaves`. Outside the module, a split sequence is a DTensor.
    """

    def __init__(self, arrives: Placement, inside: Placement, leaves: Placement) -> None:
        self.arrives, self.inside, self.leaves = arrives, inside, leaves

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        first = next(iter(inspect.signature(module.forward).parameters))
        sizes: dict[str, Any] = {}  # those of the running call, which one slice cannot tell

        def enter(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            x = as_dtensor(args[0] if args else kwargs[first], device_mesh, self.arrives)
            local = x.redistribute(placements=[self.inside]).to_local()
            local = local.clone(memory_format=torch.contiguous_format)  # a jitter works in place
            sizes.update(whole=x.shape[:2], local=local.shape[:2])
            return ((local, *args[1:]), kwargs) if args else (args, {**kwargs, first: local})

        def leave(_: nn.Module, args: Any, output: Any) -> Any:
            local = output[0] if isinstance(output, tuple) else output
            width = local.shape[-1]
            local = local.reshape(*sizes["local"], width)  # Llama 4 returns its tokens flattened
            y = compat.wrap_local(local, device_mesh, [self.inside], (*sizes["whole"], width))
            y = y.redistribute(placements=[self.leaves])
            result = y.to_local().contiguous() if self.leaves.is_replicate() else y
            return (result, *output[1:]) if isinstance(output, tuple) else result

        module.register_forward_pre_hook(enter, with_kwargs=True, prepend=True)
        module.register_forward_hook(leave)
        return module


class OwnTokens(PlainTokens):
    """Runs a module on this rank's slice of the sequence, and adds up the ranks' gradients.

    Every rank holds all of its parameters, other than experts, which have a style of their own.
    """

    def __init__(self, arrives: Placement, leaves: Placement) -> None:
        super().__init__(arrives, Shard(1), leaves)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        for name, part in module.named_modules():
            if isinstance(part, Float8Experts):
                _check_share(part, device_mesh.size())
            elif isinstance(part, Float8Layer):
                # From a DTensor the layer learns with which ranks it shares its amaxes.
                style = KeepingFrozen(sequence_dim=0, use_local_output=True)
                parallelize_module(part, device_mesh, style, src_data_rank=self.src_data_rank)
                if name.endswith("down_proj"):  # Llama 4 adds to this result in place
                    part.register_forward_hook(lambda _, args, output: output.clone())
            else:
                plain = PlainParameters(Replicate())
                parallelize_module(part, device_mesh, plain, src_data_rank=self.src_data_rank)
        return super()._apply(module, device_mesh)


class PlainParameters(ParallelStyle):
    """Distributes a module's own parameters, and shows its forward their local tensors.

    Each rank does a part of the work, so the gradients of a replicated parameter are added up.
    """

    def __init__(self, placement: Placement) -> None:
        self.placement = placement

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        names = distribute_parameters(self, module, device_mesh, self.placement)
        gradient = [Partial() if self.placement.is_replicate() else self.placement]

        # An attribute of the instance hides the parameter of that name, and leaves it in place.
        def show(module: nn.Module, args: Any) -> None:
            for name, parameter in module.named_parameters(recurse=False):
                assert isinstance(parameter, DTensor)
                vars(module)[name] = parameter.to_local(grad_placements=gradient)

        def hide(module: nn.Module, args: Any, output: Any) -> None:
            for name in names:
                vars(module).pop(name, None)

        if names:
            module.register_forward_pre_hook(compat.never_compiled(show))
            module.register_forward_hook(compat.never_compiled(hide), always_call=True)
        return module


class SharedByHeads(ParallelStyle):
    """For a layer whose last `width` outputs reach every rank's heads: adds up their gradients."""

    def __init__(self, width: int) -> None:
        self.width = width

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        def add_up(_: nn.Module, args: Any, output: Tensor) -> Tensor:
            rest, shared = output.split([output.shape[-1] - self.width, self.width], dim=-1)
            shared = DTensor.from_local(shared, device_mesh, [Replicate()])
            return torch.cat([rest, shared.to_local(grad_placements=[Partial()])], dim=-1)

        module.register_forward_hook(add_up)
        return module


class KeepingFrozen(SequenceParallel):
    """`SequenceParallel` makes every parameter trainable, also a frozen one."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        trainable = [parameter.requires_grad for parameter in module.parameters()]
        super()._apply(module, device_mesh)
        for parameter, flag in zip(module.parameters(), trainable, strict=True):
            parameter.requires_grad_(flag)
        return module


def as_dtensor(x: Any, mesh: DeviceMesh, layout: Placement) -> DTensor:
    """An input as it is, or if it is a plain tensor, as this rank's part in `layout`."""
    if isinstance(x, DTensor):
        return x
    if not isinstance(x, Tensor):
        raise TypeError(f"An input with the layout {layout} must be a tensor, not {type(x)}.")
    return DTensor.from_local(x, mesh, (layout,), run_check=False)


def distribute_parameters(
    style: ParallelStyle, module: nn.Module, mesh: DeviceMesh, placement: Placement
) -> list[str]:
    """Replaces the module's own parameters by DTensors, and returns their names."""
    wholes = dict(module.named_parameters(recurse=False))
    for name, whole in wholes.items():
        spread = distribute_tensor(whole, mesh, [placement], src_data_rank=style.src_data_rank)
        module.register_parameter(name, nn.Parameter(spread, whole.requires_grad))
    return list(wholes)


def _check_share(experts: Float8Experts, ranks: int) -> None:
    if (declared := experts._float8.ranks_per_batch) != ranks:
        raise ValueError(
            f"{ranks} tensor-parallel ranks share each batch, but the experts were split with "
            f"ranks_per_batch={declared}. Use Float8ExpertParallel(ranks_per_batch={ranks})."
        )
