"""Styles for `parallelize_module` that cast before they gather."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel

from fp8dist import compat
from fp8dist.kernels import Target
from fp8dist.layers import Float8Linear, joint, readers
from fp8dist.parallel_styles.plain import as_dtensor
from fp8dist.runtime import checks, state_of, weights_of
from fp8dist.runtime.model import ensure_state
from fp8dist.scaling.spans import mesh_axis
from fp8dist.tensor.casts import cast_and_redistribute, is_float8
from fp8dist.text import suggest


class Float8ColwiseParallel(ColwiseParallel):
    """`ColwiseParallel` for a Float8Linear. A sharded input is cast, then gathered."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        _check_layer(self, module, device_mesh)
        return super()._apply(module, device_mesh)

    @staticmethod
    def _prepare_input_fn(
        input_layouts: Any, desired_input_layouts: Any, mod: Any, inputs: Any, device_mesh: Any
    ) -> Tensor:
        x = as_dtensor(inputs[0], device_mesh, input_layouts[0])
        return x if x.placements[0].is_replicate() else _prepare(x, [mod], Replicate())


class Float8RowwiseParallel(RowwiseParallel):
    """`RowwiseParallel` for a Float8Linear. A sharded output's gradient is cast, then gathered."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        _check_layer(self, module, device_mesh)
        (layout,) = self.output_layouts
        if isinstance(module, Float8Linear) and isinstance(layout, Shard):
            # The layer scatters its own output, so that its backward has the gradient before
            # the cast: the bias needs that, and a second cast or gather may not be avoidable.
            ensure_state(module).scatter_dim = layout.dim
        return super()._apply(module, device_mesh)


class PrepareFloat8ModuleInput(PrepareModuleInput):
    """`PrepareModuleInput` that casts an input once for all the module's layers that read it.

    The module gets a `DTensor(Float8Tensor)`, so only its linear layers may read that input. They
    are taken to be those whose `in_features` match, other than the row-parallel ones. If one of
    them needs high precision, the input is prepared in high precision.

    Args:
        fwd_config_submodule_fqn: the name, within the module, of the layer whose recipe decides
            the cast. The other layers then get that cast, whatever their own recipes say.
        float8_dtype: for ported scripts. The recipe decides the dtype, and this must agree with it.
    """

    def __init__(
        self,
        *,
        float8_dtype: torch.dtype | None = None,
        fwd_config_submodule_fqn: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.float8_dtype = float8_dtype
        self.fwd_config_submodule_fqn = fwd_config_submodule_fqn

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        layers = [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
        checks.compare_recipes([weights_of(layer).values() for layer in layers], device_mesh)
        if layers and not any(isinstance(layer, Float8Linear) for layer in layers):
            _check_converted(self, layers[0])
        self._check_arguments(module)
        hook = functools.partial(self._prepare_inputs, device_mesh)
        module.register_forward_pre_hook(hook, with_kwargs=True)
        if self.fwd_config_submodule_fqn is None:
            ensure_state(module).casts_its_inputs = True
        return module

    def _check_arguments(self, module: nn.Module) -> None:
        layers = {name: m for name, m in module.named_modules() if isinstance(m, Float8Linear)}
        if (name := self.fwd_config_submodule_fqn) is not None:
            if name not in layers:
                raise ValueError(
                    f"fwd_config_submodule_fqn is '{name}', which is no float8 layer of "
                    f"{type(module).__name__}. {suggest(name, layers)}"
                )
            layers = {name: layers[name]}
        # On MI300, the plain names stand for the forms that it computes in.
        asked = str(self.float8_dtype).removesuffix("uz").removesuffix("fn")
        for name, layer in layers.items() if self.float8_dtype is not None else ():
            dtype = layer.config.cast_config_input.target_dtype
            if not str(dtype).startswith(asked):
                raise ValueError(
                    f"float8_dtype is {self.float8_dtype}, but the recipe of '{name}' casts its "
                    f"input to {dtype}. Leave float8_dtype out, or change cast_config_input."
                )

    def _readers(self, module: nn.Module, width: int) -> list[nn.Linear]:
        layers = readers.readers_in(module, width)
        if self.fwd_config_submodule_fqn is None or not layers:
            return layers
        return [module.get_submodule(self.fwd_config_submodule_fqn)]  # type: ignore[list-item]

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
            key: as_dtensor(values[key], mesh, layout)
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
            layers = self._readers(module, widths[key]) if key in widths else []
            is_ambiguous = layers and list(widths.values()).count(widths[key]) > 1
            if is_ambiguous and readers.is_delayed(layers[0]):
                layers = []  # nothing tells which reader's history is this input's
            x = _prepare(x, layers, targets[key])
            values[key] = x.to_local() if self.use_local_output else x
        return tuple(values[at] for at in range(len(args))), {key: values[key] for key in kwargs}


def _by_key(positional: tuple[Any, ...], keyword: dict[str, Any]) -> dict[int | str, Any]:
    return dict([*enumerate(positional), *keyword.items()])


def _prepare(x: DTensor, layers: list[nn.Linear], placement: Placement) -> DTensor:
    """Moves an input to `placement`, for these layers to read."""
    if not placement.is_replicate():
        return _move(x, layers, placement)
    in_float8 = [layer for layer in layers if isinstance(layer, Float8Linear)]
    return joint.gather_for(in_float8, x, lambda: _move(x, layers, placement))


def _move(x: DTensor, layers: list[nn.Linear], placement: Placement) -> DTensor:
    """As float8, if the layers allow that."""
    if targets := _casts_for(x, layers, placement):
        batches = readers.batch_axes(layers[0], mesh_axis(x.device_mesh, 0))
        return cast_and_redistribute(x, targets, batches, placement, readers.made_ahead(x, layers))
    if x.placements[0] == placement:
        return x
    x = x.redistribute(placements=(placement,), async_op=True)
    return compat.with_contiguous_local(x)


def _casts_for(x: DTensor, layers: list[nn.Linear], placement: Placement) -> tuple[Target, ...]:
    """Those to make ahead of the layers. With none, they get `x` in high precision."""
    if not layers or is_float8(x) or readers.why_high_precision(layers) is not None:
        return ()
    first, (current,), ranks = readers.wanted_cast(layers), x.placements, x.device_mesh.size()
    if first.format.outer_block is None:
        return (first,)
    if not (isinstance(current, Shard) and placement.is_replicate() and ranks > 1):
        return ()  # four bits are only for a gather, since few other ops can take them
    seconds = readers.second_casts(layers, trains=torch.is_grad_enabled())
    probes = tuple([probe for target in seconds for probe in target.probes])
    return (first, seconds[0]._replace(probes=probes)) if seconds else (first,)


def _check_layer(style: object, module: nn.Module, mesh: DeviceMesh) -> None:
    if not isinstance(module, nn.Linear):
        name = type(style).__name__
        raise ValueError(
            f"{name} is for linear layers, not for {type(module).__name__}. "
            f"Use PyTorch's {name.removeprefix('Float8')} here."
        )
    checks.check_not_sharded([module], "parallelize_module")
    checks.compare_recipes([weights_of(module).values()], mesh)
    _check_converted(style, module)


def _check_converted(style: object, layer: nn.Linear) -> None:
    # A layer that the conversion left out is served as the plain style would serve it.
    state = state_of(layer)
    if state is None or not (state.weights or state.left_out):
        raise ValueError(
            f"{type(style).__name__} found a layer that has not been converted: {layer}. "
            "Move convert_to_float8_training before parallelize_module."
        )
