"""What all float8 layers have in common: how a module becomes one, and follows its weights."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

from torch import Tensor, nn

from fp8dist import compat
from fp8dist.config import HIGH_PRECISION, SECOND_CASTS, Float8LinearConfig, recipe_name
from fp8dist.kernels import Format
from fp8dist.names import class_before
from fp8dist.runtime import ModuleState, checks, gather, step
from fp8dist.runtime.model import ensure_state
from fp8dist.scaling.delayed import AmaxHistory
from fp8dist.tensor.casts import is_float8
from fp8dist.weights import WeightState, frozen

HISTORY_SUFFIX = "_amax_history"


class Float8Layer(nn.Module):
    """A module whose matmuls run in float8. Those parameters that train stay in high precision.

    Whoever shards, moves or loads a weight comes through one of the methods here.
    """

    _float8: ModuleState
    _replaces_forward: ClassVar[bool] = True
    """Whether this class goes before that of a converted module, whose `forward` it replaces."""

    def _stored_weights(self) -> dict[str, bool]:
        """The name of each weight, and whether it is stored as (in, out)."""
        raise NotImplementedError

    def _describe_recipe(self) -> str:
        name, weight = next(iter(self._float8.weights.items()))
        if weight.frozen_as is not None and is_float8(getattr(self, name)):
            return "frozen in nvfp4"
        config = weight.config

        def describe(operand: str) -> str:
            return getattr(config, f"cast_config_{operand}").short_str()  # type: ignore[no-any-return]

        casts = [
            f"{first}={'/'.join(dict.fromkeys([describe(first), describe(second)]))}"
            for first, second in SECOND_CASTS.items()
        ]
        return f"recipe={recipe_name(config)}({', '.join(casts)})"

    def _set_recipe(self, config: Float8LinearConfig) -> None:
        self._thaw()
        state = ensure_state(self)
        state.left_out = None
        state.weights = {
            name: WeightState(config, getattr(self, name), transposed=transposed)
            for name, transposed in self._stored_weights().items()
        }
        self._follow_weights()
        self._join_model()

    def _join_model(self) -> None:
        # A shallow copy shares the state, whose place in the model all ranks must agree on.
        if self._float8 not in self._float8.model.members:
            self._float8.model.add(self)
        step.watch(self)

    # Parameters

    def __setattr__(self, name: str, value: Any) -> None:
        # FSDP assigns each weight twice in every forward, and goes round this method unless a
        # class overrides it.
        is_weight = "_float8" in self.__dict__ and name in self._float8.weights
        if is_weight and isinstance(value, nn.Parameter) and name in self._parameters:
            old, self._parameters[name] = self._parameters[name], value
            self._follow_weight(name, replaces=old)
            if type(value).__module__.startswith("torchao.quantization"):  # its `quantize_`
                restore_layer(self)
                self._float8.weights, self._float8.left_out = {}, "torchao has quantized its weight"
        else:
            super().__setattr__(name, value)

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Parallel styles shard a weight through this, so the ranks compare their recipes here."""
        old = self._parameters.get(name)
        super().register_parameter(name, param)
        if "_float8" in self.__dict__ and name in self._float8.weights:
            self._follow_weight(name, replaces=old)
            checks.compare_new_recipes([self._float8.weights[name]])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Float8Layer":
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._follow_weights()
        return self

    def _follow_weights(self) -> None:
        for name in self._float8.weights:
            self._follow_weight(name, moved=True)

    def _follow_weight(
        self, name: str, *, replaces: Tensor | None = None, moved: bool = False
    ) -> None:
        state, weight = self._float8.weights[name], compat.parameter(self, name)
        if weight is None:  # removed, or parametrized since the conversion
            state.drop_cached_casts()
            return
        if state.follow(weight, moved=moved) and replaces is not None and replaces.requires_grad:
            checks.refuse_to_train(replaces)
        if (shard := frozen.frozen_shard(weight)) is not None:
            frozen.attach(weight, shard)
        elif state.mesh is not None and state.gathers_float8():
            gather.gather_in_float8(weight, name)

    def _freeze(self, name: str, format: Format | None) -> None:
        """Stores a weight as its recipe's cast, or in a `format` that the matmuls decode."""
        weight, state = getattr(self, name), self._float8.weights[name]
        if frozen.frozen_shard(weight) is not None:
            return
        if format is not None:
            new = WeightState(HIGH_PRECISION, weight, transposed=state.transposed)
            new.name, new.frozen_as = state.name, format
            state = self._float8.weights[name] = new
        self._swap(name, frozen.freeze(state, weight))

    def _thaw(self) -> None:
        """Gives the weights that are frozen in float8 a master copy again."""
        for name, weight in self.named_parameters(recurse=False):
            if frozen.frozen_shard(weight) is not None:
                self._swap(name, weight.detach().dequantize())

    def _swap(self, name: str, content: Tensor) -> None:
        self._float8.weights[name].drop_cached_casts()
        compat.swap_contents(getattr(self, name), nn.Parameter(content, requires_grad=False))

    # Checkpoints

    def _histories(self) -> Iterator[tuple[str, str, AmaxHistory | None]]:
        """Each key that delayed scaling may add to `state_dict()`, its weight, and its history."""
        for name, weight in self._float8.weights.items():
            for tensor in SECOND_CASTS:
                yield _history_key(name, tensor), name, weight.histories.get(tensor)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in () if keep_vars else self._float8.weights:
            if frozen.frozen_shard(destination.get(prefix + name)) is not None:
                destination[prefix + name] = destination[prefix + name].dequantize()
        for key, _, history in self._histories():
            if history is not None:
                destination[prefix + key] = history.hand_out()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # Histories are optional both ways, so that a run can change its recipe.
        saved = {key: state_dict.pop(prefix + key, None) for key, _, _ in self._histories()}
        super()._load_from_state_dict(state_dict, prefix, *args)
        self._float8.end_forward()
        self._follow_weights()
        for key, name, history in self._histories():
            if history is not None and (saved[key] is not None or prefix + name in state_dict):
                history.load(saved[key])

    # Copies

    def _replicate_for_data_parallel(self) -> Any:
        if any(weight.histories for weight in self._float8.weights.values()):
            raise RuntimeError(
                "nn.DataParallel cannot keep delayed scaling's histories. Launch with torchrun and "
                "use DDP or FSDP, or choose a dynamic recipe."
            )
        return super()._replicate_for_data_parallel()  # type: ignore[no-untyped-call]

    def __reduce_ex__(self, protocol: Any) -> Any:
        # The class of a converted module exists only in this process.
        return new_layer, _parts(type(self)), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._join_model()


def expose_histories(kind: type[Float8Layer], *weights: str) -> None:
    """Distributed checkpoints look up each key of `state_dict()` as an attribute."""

    def values(key: str, layer: Float8Layer) -> Tensor | None:
        return next((h.values for own, _, h in layer._histories() if own == key and h), None)

    for key in (_history_key(name, tensor) for name in weights for tensor in SECOND_CASTS):
        setattr(kind, key, property(functools.partial(values, key)))


def _history_key(weight: str, tensor: str) -> str:
    return (
        f"{tensor}{HISTORY_SUFFIX}" if weight == "weight" else f"{weight}_{tensor}{HISTORY_SUFFIX}"
    )


def convert_layer(module: nn.Module, kind: type[Float8Layer], config: Float8LinearConfig) -> None:
    """Turns the module itself into a float8 layer, so that all that refers to it stays valid."""
    if not isinstance(module, Float8Layer):
        module.__class__ = _float8_class(kind, type(module))  # type: ignore[arg-type]
    assert isinstance(module, Float8Layer)
    module._set_recipe(config)


def restore_layer(layer: Float8Layer) -> None:
    """Gives a layer the class that it had before its conversion."""
    layer._thaw()
    _, plain = _parts(type(layer))  # which is a float8 class too, if the layer was built as one
    layer.__class__ = class_before(plain, Float8Layer)


def new_layer(kind: type[Float8Layer], plain: type) -> Float8Layer:
    """An empty layer, for pickle and `copy` to fill."""
    return object.__new__(_float8_class(kind, plain))  # type: ignore[arg-type]


@functools.cache
def _float8_class(kind: type[Float8Layer], plain: type) -> type[Float8Layer]:
    if issubclass(plain, kind):
        return plain
    if issubclass(kind, plain):
        return kind
    # A subclass of nn.Linear comes first: its methods stay in charge, and `super()` finds ours.
    bases = (kind, plain) if kind._replaces_forward else (plain, kind)
    return type(f"Float8{plain.__name__}", bases, {"_made_of": (kind, plain)})


def _parts(layer_class: type[Float8Layer]) -> tuple[type[Float8Layer], type]:
    """The arguments for which `_float8_class` gives this class."""
    return vars(layer_class).get("_made_of", (layer_class, layer_class))  # type: ignore[no-any-return]
