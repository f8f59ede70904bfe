"""The float8 state of a model, and each module's link to it."""

import math
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from fp8dist import compat
from fp8dist.names import unwrapped
from fp8dist.runtime import checks
from fp8dist.runtime.forward import ForwardPass
from fp8dist.scaling import delayed
from fp8dist.scaling.cache import CastCache
from fp8dist.scaling.spans import MeshAxis
from fp8dist.weights import WeightState, amax


class ModuleState:
    """All that the library knows about one module, kept in its attribute `_float8`.

    Float8 layers have one, and so do the modules around them and the layers that were left out.
    """

    def __init__(self) -> None:
        self.model = ModelState()
        self.weights: dict[str, WeightState] = {}
        """By the name of the parameter. Only a float8 layer has any."""
        self.left_out: str | None = None
        """Why a conversion passed this layer over."""
        self.fusion: Any = None
        """The form of a fused norm or activation (see `layers.fused`), or why it is not fused."""
        self.scatter_dim: int | None = None
        """The dim along which a row-parallel layer scatters its own output."""
        self.expert_axis: MeshAxis | None = None
        """The axis over which an expert module's experts are split."""
        self.ranks_per_batch: int | None = None
        """How many ranks share each batch of such a module."""
        self.expert_gradient_factor: float | None = None
        """What turns the sum of its gradients over that axis into the average."""
        self.casts_its_inputs = False
        """Whether a style casts the module's inputs for the layers inside it."""
        self.begins_before_fsdp = False
        """Whether the hook that begins a forward of this module runs ahead of FSDP's."""
        self.used_nested_tensors = False
        """Whether the conversion turned this option of an `nn.TransformerEncoder` off."""
        self.forward: ForwardPass | None = None
        """The last forward of this module or of one around it."""
        self._module: weakref.ref[nn.Module] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "forward": None, "_module": self._module and self._module()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Here, and not in the module, whose `__setstate__` a parametrized copy goes round.
        vars(self).update(state, _module=None)
        if state["_module"] is not None:
            self.join(self.model, state["_module"])

    def join(self, model: "ModelState", module: nn.Module) -> None:
        """Makes this state's module a member of `model`."""
        self.model.members.pop(self, None)
        self.model, self._module = model, weakref.ref(module)
        model.members[self] = None

    def parameters(self) -> Iterable[nn.Parameter]:
        module = None if self._module is None else self._module()
        return () if module is None else module.parameters()

    def split_experts(self, axis: MeshAxis, ranks_per_batch: int) -> None:
        """Has an expert module send its tokens along `axis`, to the ranks of their experts."""
        self.expert_axis = axis if axis.ranks > 1 else None
        self.ranks_per_batch = ranks_per_batch
        self.expert_gradient_factor = ranks_per_batch / axis.ranks

    def end_forward(self) -> None:
        """Ends a forward that an exception has cut short, now that the weights have changed."""
        if self.forward is not None:
            self.forward.expire()

    def current_forward(self) -> ForwardPass | None:
        """The forward that covers this moment. Outside one, weights may have changed."""
        if torch.compiler.is_compiling():
            return None
        if self.forward is not None and not self.forward.is_running and not compat.in_backward():
            self.forward = None
        if self.forward is None or self.forward.is_captured != compat.is_capturing():
            return None
        return self.forward

    def cast_cache(self) -> CastCache | None:
        """That of the current forward."""
        forward = self.current_forward()
        return None if forward is None else forward.casts


class ModelState:
    """What the float8 layers of one model share, for as long as any of them lives.

    `hooks` begins each forward, and `step` ends each step, so a training loop does not have to.
    """

    live: ClassVar["weakref.WeakKeyDictionary[ModelState, None]"] = weakref.WeakKeyDictionary()
    """All models of this process, in the order of their creation, which all ranks share."""

    def __init__(self) -> None:
        ModelState.live[self] = None
        self.data_parallel: MeshAxis | None = None
        """The user's group, for data parallelism that the weights' meshes do not show."""
        self.context_parallel: MeshAxis | None = None
        """The ranks that hold other parts of the same sequences."""
        self.ran_backward = False
        """Whether a delayed layer has run its backward in this step, or its compiled forward."""
        self.is_compiled = False
        """Whether a delayed layer has ever trained in a compiled graph."""
        self.is_captured = False
        """Whether a CUDA graph may run the model, or change its weights, without Python."""
        self.members: weakref.WeakKeyDictionary[ModuleState, None] = weakref.WeakKeyDictionary()
        """In the order of joining. Weak, so that a part of the model can be discarded."""
        self.optimizers: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()
        """Those that it has met, and whether each holds one of its parameters on some rank."""
        self.has_optimizer = False
        """Whether any optimizer held one when it last met a new one."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy starts without layers. Those that were copied with it join again.
        kept = ("data_parallel", "context_parallel", "ran_backward")
        return ModelState, (), {name: getattr(self, name) for name in kept}

    def add(self, module: nn.Module) -> None:
        """Makes a module part of this model, with what its previous model knew."""
        state = ensure_state(module)
        previous = state.model
        self.data_parallel = self.data_parallel or previous.data_parallel
        self.context_parallel = self.context_parallel or previous.context_parallel
        self.ran_backward |= previous.ran_backward
        self.is_compiled |= previous.is_compiled
        self.is_captured |= previous.is_captured
        state.join(self, module)

    def add_all(self, root: nn.Module) -> None:
        """Takes in `root` and all float8 layers under it, however they were made."""
        for path, module in root.named_modules():
            if module is root or state_of(module) is not None:
                self.add(module)
            for weight in weights_of(module).values():
                weight.name = max(weight.name, unwrapped(path), key=len)  # the outermost root's

    def weights(self) -> list[WeightState]:
        return [weight for member in self.members for weight in member.weights.values()]

    def begin_forward(self, root: nn.Module) -> ForwardPass:
        """Begins a forward of the model or of a part of it. With sharded weights, a collective."""
        members = [(m, state) for m in root.modules() if (state := state_of(m)) is not None]
        checks.compare_new_recipes(w for _, state in members for w in state.weights.values())
        if is_capturing := compat.is_capturing():
            self.capture([w for _, state in members for w in state.weights.values()])
        sharded = {}
        for module, state in members:
            for name, weight in state.weights.items():
                for history in weight.histories.values():
                    history.notice_writes()  # here too, for layers that are compiled
                    if not is_capturing and torch.is_grad_enabled():
                        history.was_ready = history.ready
                parameter = compat.parameter(module, name)
                under_fsdp = compat.is_fsdp_managed(module)
                if found := amax.needing_agreement(weight, parameter, under_fsdp=under_fsdp):
                    sharded[weight] = found
        forward = ForwardPass(id(root), sharded)
        for _, state in members:
            state.forward = forward
        return forward

    def capture(self, weights: Iterable[WeightState]) -> None:
        """Begins a forward of these weights' layers in a CUDA graph."""
        self.is_captured = True
        if not compat.in_backward():  # a recomputation goes by its forward's amaxes
            histories = [history for weight in weights for history in weight.histories.values()]
            delayed.capture(histories, compiled=self.is_compiled)

    def expire_casts(self) -> None:
        """After the weights may have changed. If that is being captured, they may at any time."""
        self.is_captured |= compat.is_capturing()
        for member in self.members:
            member.end_forward()
            for weight in member.weights.values():
                weight.drop_cached_casts()

    def named_axes(self) -> tuple[MeshAxis, ...]:
        """The data- and context-parallel groups that the user has named."""
        return tuple([a for a in (self.data_parallel, self.context_parallel) if a is not None])

    def batch_axes(
        self, weight: WeightState, model_parallel: Sequence[MeshAxis], *, dispatched: bool = False
    ) -> tuple[MeshAxis, ...]:
        """The axes whose ranks hold other tokens, and yet share the amaxes that span all tokens.

        Tokens that were `dispatched` to their experts' ranks are no longer split by context.
        """
        context = () if dispatched or self.context_parallel is None else (self.context_parallel,)
        return context + self._data_parallel_axes(weight, (*model_parallel, *context))

    def _data_parallel_axes(
        self, weight: WeightState, model_parallel: Sequence[MeshAxis]
    ) -> tuple[MeshAxis, ...]:
        """The axes whose ranks hold other batches, if the recipe asks to reduce amax over them."""
        if not weight.config.reduce_amax_over_data_parallel:
            return ()
        groups = [axis.group for axis in model_parallel]
        axes = tuple([axis for axis in weight.mesh_axes if not axis.is_among(groups)])
        if self.data_parallel is not None:
            return (*axes, self.data_parallel)
        world_size = dist.get_world_size() if dist.is_initialized() else 1
        if not axes and world_size > math.prod([axis.ranks for axis in model_parallel]):
            raise ValueError(
                "reduce_amax_over_data_parallel is set, but FSDP does not span other ranks, so "
                "the data-parallel ranks are unknown. Under DDP, pass data_parallel_group= to "
                "convert_to_float8_training."
            )
        return axes


def state_of(module: nn.Module) -> ModuleState | None:
    return module.__dict__.get("_float8")


def ensure_state(module: nn.Module) -> ModuleState:
    """The module's state, which is made if it has none."""
    if "_float8" not in module.__dict__:
        module.__dict__["_float8"] = ModuleState()
    return module.__dict__["_float8"]  # type: ignore[no-any-return]


def remove_state(module: nn.Module) -> ModuleState | None:
    return module.__dict__.pop("_float8", None)  # type: ignore[no-any-return]


def weights_of(module: nn.Module) -> dict[str, WeightState]:
    """The weights of a float8 layer by name, and none for any other module."""
    state = state_of(module)
    return {} if state is None else state.weights


def weights_under(modules: Iterable[nn.Module]) -> Iterator[WeightState]:
    for module in modules:
        yield from weights_of(module).values()


def tied_weights(roots: Sequence[nn.Module]) -> set[WeightState]:
    """The float8 weights that another module under `roots` holds too."""
    modules = dict.fromkeys(module for root in roots for module in root.modules())
    holders = Counter(id(p) for module in modules for p in module.parameters(recurse=False))
    return {
        weight
        for module in modules
        for name, weight in weights_of(module).items()
        if holders[id(compat.parameter(module, name))] > 1
    }
