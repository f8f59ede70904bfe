"""Float8Linear."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fp8dist import compat
from fp8dist.config import SECOND_CASTS, Casts, Recipe, load_recipe, recipe_name
from fp8dist.config import Float8LinearConfig as Config
from fp8dist.kernels import Target
from fp8dist.linear import function, layout, reuse, sharded_weight, stepping, weight_table
from fp8dist.linear.setup_checks import check_same_recipes, retire
from fp8dist.linear.state import Cohort, LayerState
from fp8dist.scaling.spans import Span, axis_cut

HISTORY_KEYS = {f"{tensor}_amax_history": tensor for tensor in SECOND_CASTS}
"""The entries that delayed scaling adds to a layer's `state_dict()`."""


class Float8Linear(nn.Linear):
    """An `nn.Linear` whose three matmuls run in float8. Its parameters stay in high precision."""

    _float8: LayerState

    def __init__(self, *args: Any, config: Recipe | None = None, **kwargs: Any) -> None:
        """Takes the arguments of `nn.Linear`, and a recipe."""
        super().__init__(*args, **kwargs)
        adopt(self, load_recipe(config or Config()), Cohort())

    @classmethod
    def from_float(cls, mod: nn.Linear, config: Recipe | None = None) -> "Float8Linear":
        """A new layer with the very parameters of `mod`, which is left as it is."""
        has_bias = mod.bias is not None
        layer = nn.Linear(mod.in_features, mod.out_features, has_bias, device="meta")
        layer.weight, layer.bias = mod.weight, mod.bias
        return adopt(layer.train(mod.training), load_recipe(config or Config()), Cohort())

    @property
    def config(self) -> Config:
        """The layer's recipe. To change it, convert the layer again."""
        return self._float8.config

    def forward(self, input: Tensor) -> Tensor:
        state, weight, bias = self._float8, self.weight, self.bias
        if compat.is_exporting():
            input, weight, bias = _for_inference(input, weight, bias)
        config, dtype = state.config, _output_dtype(input, weight)
        local = layout.to_local(input, weight, bias, state.scatter_dim)
        if local.x.ndim == 0 or local.x.shape[-1] != local.weight.shape[1]:
            raise RuntimeError(
                f"An input of shape {tuple(input.shape)} cannot be multiplied by a weight of "
                f"shape {tuple(weight.shape)}: its last dim must be {weight.shape[1]}."
            )
        grad, compiling = torch.is_grad_enabled(), torch.compiler.is_compiling()
        if state.histories:
            self._prepare_histories(local.x.device)
        tokens = local.tokens
        if config.reduce_amax_over_data_parallel:
            tokens += state.data_parallel_cuts(local.outs.cuts + local.ins.cuts + tokens)
        casts, shared, weight_memo = state.casts(), None, None
        under_fsdp = compat.is_fsdp_managed(self)
        if (round := state.current_round()) is not None:
            if state.weight_amax is not None and not under_fsdp:
                casts = _with_weight_amax(casts, state.weight_amax, local)
            if "input" not in state.histories:
                shared = reuse.shared_input(round, input, (tokens, local.ins.cuts))
        # A cast of a weight that FSDP has gathered would outlive the reshard.
        keep = not config.force_recompute_fp8_weight_in_bwd and not under_fsdp
        if config.reuse_weight_cast and keep and not compiling:
            weight_memo = reuse.weight_memo(state, weight)
        call = function.Call(
            config,
            casts,
            dtype,
            Span(None, tokens),
            local.ins,
            local.outs,
            local.scatter,
            grad and input.requires_grad,
            grad and weight.requires_grad,
            keep,
            state.histories,
            state.cohort,
            weight_memo,
        )
        trains = grad and self.training and not compat.is_exporting()
        y = function.linear(local.x, local.weight, local.bias, call, shared, trains=trains)
        return layout.from_local(y, local, input, weight)

    def _prepare_histories(self, device: torch.device) -> None:
        if not torch.compiler.is_compiling():
            self._float8.forget_rehearsal()
            for history in self._float8.histories.values():
                history.move(device)
        elif torch.is_grad_enabled() and not compat.is_exporting():
            compat.set_even_in_checkpoint(self._float8.cohort, "expects_backward", True)

    def extra_repr(self) -> str:
        def describe(operand: str) -> str:
            return getattr(self.config, f"cast_config_{operand}").short_str()  # type: ignore[no-any-return]

        casts = [
            f"{first}={'/'.join(dict.fromkeys([describe(first), describe(second)]))}"
            for first, second in SECOND_CASTS.items()
        ]
        return f"{super().extra_repr()}, recipe={recipe_name(self.config)}({', '.join(casts)})"

    # Whoever shards, moves or loads the weight comes through one of the methods below.

    def __setattr__(self, name: str, value: Any) -> None:
        # FSDP skips `register_parameter` for modules that do not override this method.
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        old = self._parameters.get(name)
        super().register_parameter(name, param)
        if name == "weight" and "_float8" in self.__dict__:
            mesh = self._float8.mesh
            self._follow_weight()
            if self._float8.mesh is not mesh and old is not None and old.requires_grad:
                retire(old)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Float8Linear":
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._follow_weight(moved=True)
        return self

    def _follow_weight(self, *, moved: bool = False) -> None:
        state, weight = self._float8, self._parameters.get("weight")
        state.kept_weight = None
        if weight is None:  # removed, or parametrized since the conversion
            return
        device = weight.device
        if isinstance(weight, DTensor):
            mesh = weight.device_mesh
            if state.mesh is None or mesh.ndim > state.mesh.ndim:
                check_same_recipes([self], mesh)
                cuts = (axis_cut(mesh, axis) for axis in range(mesh.ndim))
                state.mesh, state.mesh_cuts = mesh, tuple(cut for cut in cuts if cut.ranks > 1)
                moved = True
            if state.gathers_float8():
                sharded_weight.mark(weight)
            if device.type not in ("meta", mesh.device_type):  # offloaded to the CPU
                device = torch.empty(0, device=mesh.device_type).device
        for history in state.histories.values():
            if moved or history.values.is_meta:
                history.move(device)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for tensor, history in self._float8.histories.items():
            destination[f"{prefix}{tensor}_amax_history"] = history.values

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # Histories are optional both ways, so that a run can change its recipe.
        saved = {tensor: state_dict.pop(prefix + key, None) for key, tensor in HISTORY_KEYS.items()}
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._follow_weight(moved=True)
        for tensor, history in self._float8.histories.items():
            if saved[tensor] is not None or prefix + "weight" in state_dict:
                history.load(saved[tensor])

    # Distributed checkpoints look up each key of `state_dict()` as an attribute.
    input_amax_history = property(lambda self: _history(self, "input"))
    weight_amax_history = property(lambda self: _history(self, "weight"))
    grad_output_amax_history = property(lambda self: _history(self, "grad_output"))

    def _replicate_for_data_parallel(self) -> Any:
        if self._float8.histories:
            raise RuntimeError(
                "nn.DataParallel cannot keep delayed scaling's histories. Launch with torchrun and "
                "use DDP or FSDP, or choose a dynamic recipe."
            )
        return super()._replicate_for_data_parallel()  # type: ignore[no-untyped-call]

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The class of a converted subclass exists only in this process.
        return _new_layer, (plain_class(type(self)),), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        stepping.watch(self)


def adopt(layer: nn.Linear, config: Config, cohort: Cohort) -> Float8Linear:
    """Turns the layer itself into a Float8Linear, so that all that refers to it stays valid."""
    previous = layer.__dict__.get("_float8")
    if not isinstance(layer, Float8Linear):
        layer.__class__ = _float8_class(type(layer))  # type: ignore[arg-type]
    assert isinstance(layer, Float8Linear)
    layer._float8 = LayerState(config, layer.weight.device, cohort)
    layer._float8.scatter_dim = previous.scatter_dim if previous else None
    layer._follow_weight()
    stepping.watch(layer)
    return layer


def plain_class(kind: type[nn.Linear]) -> type[nn.Linear]:
    """The class that a layer of this class had before its conversion."""
    return nn.Linear if kind is Float8Linear else kind.__dict__.get("_plain_class", kind)


@functools.cache
def _float8_class(kind: type) -> type[Float8Linear]:
    if kind is nn.Linear:
        return Float8Linear
    if issubclass(kind, Float8Linear):
        return kind
    # The subclass comes first, so that its methods stay in charge and their `super()` finds ours.
    return type(f"Float8{kind.__name__}", (kind, Float8Linear), {"_plain_class": kind})


def _new_layer(kind: type) -> Float8Linear:
    return object.__new__(_float8_class(kind))


def _history(layer: Float8Linear, tensor: str) -> Tensor | None:
    history = layer._float8.histories.get(tensor)
    return None if history is None else history.values


def _for_inference(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Any]:
    """Export drops a custom backward, and autograd through the casts would give nonsense."""
    if compat.in_pipeline_tracing():
        raise RuntimeError(
            "pipelining.pipeline() exports the model, which drops Float8Linear's backward. Split "
            "the model yourself and use PipelineStage."
        )
    return x.detach(), weight.detach(), None if bias is None else bias.detach()


def _output_dtype(input: Tensor, weight: Tensor) -> torch.dtype:
    autocast = function.autocast_dtype(input)
    dtypes = (input.dtype, weight.dtype)
    if autocast is not None and torch.float64 not in dtypes and input.dtype.is_floating_point:
        return autocast
    if input.dtype != weight.dtype or not input.dtype.is_floating_point:
        raise RuntimeError(
            f"The input and the weight must have the same floating-point dtype, but are {dtypes}. "
            "Convert one of them, or use autocast."
        )
    return input.dtype


def _with_weight_amax(casts: Casts, table: Tensor, local: layout.Local) -> Casts:
    first, second = casts.weight, casts.weight_for_grad_input
    assert first is not None
    amax = weight_table.shard_amax(table, (local.outs, local.ins), first.format.block)
    if second is not None and second.format == first.format:
        second = Target(second.format, 0, amax, second.probes)
    first = Target(first.format, 1, amax, first.probes)
    return casts._replace(weight=first, weight_for_grad_input=second)
