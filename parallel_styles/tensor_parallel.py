"""Styles for `parallelize_module` that cast before they gather."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel

from fp8dist import compat
from fp8dist.config import travels_as_float8
from fp8dist.convert import LEFT_OUT
from fp8dist.kernels import Target
from fp8dist.linear import Float8Linear
from fp8dist.linear.setup_checks import check_not_sharded, check_same_recipes
from fp8dist.linear.state import LayerState
from fp8dist.scaling.spans import axis_cut
from fp8dist.tensor.casts import cast_and_redistribute, is_float8


class Float8ColwiseParallel(ColwiseParallel):
    """`ColwiseParallel` for a Float8Linear. A sharded input is cast, then gathered."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        _check_layer(self, module, device_mesh)
        return super()._apply(module, device_mesh)

    @staticmethod
    def _prepare_input_fn(
        input_layouts: Any, desired_input_layouts: Any, mod: Any, inputs: Any, device_mesh: Any
    ) -> Tensor:
        x = _as_dtensor(inputs[0], device_mesh, input_layouts[0])
        return x if x.placements[0].is_replicate() else _prepare(x, [mod], Replicate())


class Float8RowwiseParallel(RowwiseParallel):
    """`RowwiseParallel` for a Float8Linear. A sharded output's gradient is cast, then gathered."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        _check_layer(self, module, device_mesh)
        (layout,) = self.output_layouts
        if isinstance(module, Float8Linear) and isinstance(layout, Shard):
            # The layer scatters its own output, so that its backward has the gradient before
            # the cast: the bias needs that, and a second cast or gather may not be avoidable.
            module._float8.scatter_dim = layout.dim
        return super()._apply(module, device_mesh)


class PrepareFloat8ModuleInput(PrepareModuleInput):
    """`PrepareModuleInput` that casts an input once for all the module's layers that read it.

    The module gets a `DTensor(Float8Tensor)`, so only its linear layers may read that input. They
    are taken to be those whose `in_features` match, other than the row-parallel ones. If one of
    them needs high precision, the input is prepared in high precision.
    """

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
        check_same_recipes(layers, device_mesh)
        if layers and not any(isinstance(layer, Float8Linear) for layer in layers):
            _check_converted(self, layers[0])
        hook = functools.partial(self._prepare_inputs, device_mesh)
        module.register_forward_pre_hook(hook, with_kwargs=True)
        module._float8_input_notes = functools.partial(_notes, module)  # type: ignore[assignment]
        return module

    def _prepare_inputs(
        self, mesh: DeviceMesh, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = self.input_layouts or ()
        if self.input_layouts is not None and len(args) != len(given):
            raise ValueError(
                f"{type(module).__name__} got {len(args)} positional inputs, but input_layouts has "
                f"{len(given)}. Use None for an input to leave alone, and input_kwarg_layouts for "
                "those passed by keyword."
            )
        values = _by_key(args, kwargs)
        layouts = _by_key(given, self.input_kwarg_layouts)
        wanted = _by_key(self.desired_input_layouts or (), self.desired_input_kwarg_layouts)
        tensors = {
            key: _as_dtensor(values[key], mesh, layout)
            for key, layout in layouts.items()
            if layout is not None and values.get(key) is not None
        }
        targets = {key: wanted.get(key) or x.placements[0] for key, x in tensors.items()}
        moving = [key for key, x in tensors.items() if x.placements[0] != targets[key]]
        # An input that stays put beside one that moves is a mask or the like.
        widths = {
            key: x.shape[-1]
            for key, x in tensors.items()
            if x.ndim > 0 and x.dtype.is_floating_point and (key in moving or not moving)
        }
        for key, x in tensors.items():
            readers = _readers(module, widths[key]) if key in widths else []
            if readers and list(widths.values()).count(widths[key]) > 1 and _is_delayed(readers[0]):
                readers = []  # nothing tells which reader's history is this input's
            x = _prepare(x, readers, targets[key])
            values[key] = x.to_local() if self.use_local_output else x
        return tuple(values[at] for at in range(len(args))), {key: values[key] for key in kwargs}


def _by_key(positional: tuple[Any, ...], keyword: dict[str, Any]) -> dict[int | str, Any]:
    return dict([*enumerate(positional), *keyword.items()])


def _as_dtensor(x: Any, mesh: DeviceMesh, layout: Placement) -> DTensor:
    if isinstance(x, DTensor):
        return x
    if not isinstance(x, Tensor):
        raise TypeError(f"An input with the layout {layout} must be a tensor, not {type(x)}.")
    return DTensor.from_local(x, mesh, (layout,), run_check=False)


def _prepare(x: DTensor, readers: list[nn.Linear], placement: Placement) -> DTensor:
    if readers and not is_float8(x) and _why_high_precision(readers) is None:
        states = [reader._float8 for reader in readers if isinstance(reader, Float8Linear)]
        batches = states[0].data_parallel_cuts((axis_cut(x.device_mesh, 0),))
        return cast_and_redistribute(x, _shared_cast(states), batches, placement)
    if x.placements[0] == placement:
        return x
    x = x.redistribute(placements=(placement,), async_op=True)
    return compat.with_contiguous_local(x)


def _shared_cast(states: list[LayerState]) -> Target:
    """One cast of an input for all of its readers, whose formats are equal."""
    targets = [t for t in [state.casts().input for state in states] if t is not None]
    probes = tuple([probe for target in targets for probe in target.probes])
    delayed = [target for target in targets if target.amax is not None]
    if len(delayed) < 2:
        return (delayed or targets)[0]._replace(probes=probes)
    # Histories of one input are equal. If a layer reads another input after all, nothing clips.
    amaxes = [target.amax for target in delayed if target.amax is not None]
    return delayed[0]._replace(amax=torch.stack(amaxes).amax(0), probes=probes)


def _readers(module: nn.Module, width: int) -> list[nn.Linear]:
    """The layers that may read an input of this width."""
    layers = [m for m in module.modules() if isinstance(m, nn.Linear) and m.in_features == width]
    return [layer for layer in layers if not _is_row_parallel(layer)] or layers


def _is_delayed(layer: nn.Linear) -> bool:
    first = layer.config._casts.input if isinstance(layer, Float8Linear) else None
    return first is not None and first.format.observe


def _is_row_parallel(layer: nn.Linear) -> bool:
    return isinstance(layer.weight, DTensor) and layer.weight.placements[-1].is_shard(1)


def _why_high_precision(readers: list[nn.Linear]) -> str | None:
    casts = []
    for layer in readers:
        if not isinstance(layer, Float8Linear):
            return "a high-precision layer reads it too"
        if not travels_as_float8(layer.config, "input", both_casts=layer.weight.requires_grad):
            return "a recipe needs it so"
        casts.append(layer.config._casts.input)
    return None if all(cast == casts[0] for cast in casts) else "its readers cast it differently"


def _notes(module: nn.Module) -> dict[nn.Module, str]:
    """For the conversion report."""
    notes: dict[nn.Module, str] = {}
    for layer in module.modules():
        if isinstance(layer, Float8Linear) and not _is_row_parallel(layer):
            reason = _why_high_precision(_readers(module, layer.in_features))
            if reason is not None:
                notes[layer] = f"its input is gathered in high precision, since {reason}"
    return notes


def _check_layer(style: object, module: nn.Module, mesh: DeviceMesh) -> None:
    if not isinstance(module, nn.Linear):
        name = type(style).__name__
        raise ValueError(
            f"{name} is for linear layers, not for {type(module).__name__}. "
            f"Use PyTorch's {name.removeprefix('Float8')} here."
        )
    check_not_sharded([module], "parallelize_module")
    check_same_recipes([module], mesh)
    _check_converted(style, module)


def _check_converted(style: object, layer: nn.Linear) -> None:
    # A layer that the conversion left out is served as the plain style would serve it.
    if not isinstance(layer, Float8Linear) and not hasattr(layer, LEFT_OUT):
        raise ValueError(
            f"{type(style).__name__} found a layer that has not been converted: {layer}. "
            "Move convert_to_float8_training before parallelize_module."
        )
