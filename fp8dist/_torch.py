"""Every private PyTorch name that the library uses, and every difference between versions."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils._python_dispatch import _get_current_dispatch_mode

T = TypeVar("T")
_c10d = torch.ops._c10d_functional
_BEFORE_2_13 = torch.__version__ < "2.13"

# Tensor subclasses

AsyncCollectiveTensor = funcol.AsyncCollectiveTensor
TRACING_TENSORS = (FakeTensor, FunctionalTensor)
no_torch_function: Any = torch._C._disabled_torch_function_impl
current_dispatch_mode = _get_current_dispatch_mode
real_tensors = unset_fake_temporarily
assert_async = torch._assert_async
foreach_copy_ = torch._foreach_copy_
foreach_zero_ = torch._foreach_zero_
TO_COPY_OP = torch.ops.aten._to_copy.default
RESHAPE_OPS = (torch.ops.aten._unsafe_view.default, torch.ops.aten._reshape_alias.default)


def wrapper_subclass(cls: type[T], like: Tensor, dtype: torch.dtype) -> T:
    """A tensor without storage that has the shape, strides and device of `like`."""
    make: Any = Tensor._make_wrapper_subclass
    return make(cls, like.shape, like.stride(), dtype=dtype, device=like.device)  # type: ignore[no-any-return]


def reshape_new(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshapes a tensor that nothing else refers to, such that autograd sees no view."""
    return RESHAPE_OPS[0](tensor, shape)  # type: ignore[no-any-return]


def version(tensor: Tensor) -> int:
    """Counts the in-place writes that autograd has seen."""
    return tensor._version


# Autograd and the compiler


def in_backward() -> bool:
    """Whether this thread runs a backward pass, or a recomputation within one."""
    return torch._C._current_graph_task_id() != -1


def may_be_checkpointed() -> bool:
    """Whether hooks see the tensors that autograd saves, as those of checkpointing do."""
    if torch.compiler.is_compiling():
        return False
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def as_dtype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """On 2.11, a compiled autograd function gets zero gradients if its last op changes nothing."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def as_plain_tangent(tensor: Tensor) -> Tensor:
    """AOTAutograd flattens whatever `__coerce_tangent_metadata__` returns, even a plain tensor."""
    tensor.__tensor_flatten__ = lambda: ([], None)  # type: ignore[attr-defined]
    return tensor


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _pipelining_calls(function: str) -> bool:
    if "torch.distributed.pipelining" not in sys.modules:
        return False
    return any(frame.f_code.co_name == function for frame in _callers())


def in_pipeline_rehearsal() -> bool:
    """Whether a pipeline stage is learning its shapes, by a step on made-up tensors (2.13 on)."""
    return _pipelining_calls("_forward_metadata_inference")


def in_pipeline_tracing() -> bool:
    """Whether `pipelining.pipeline` is exporting a model in order to train it."""
    return not torch.compiler.is_dynamo_compiling() and _pipelining_calls("_trace_with_export")


def modules_being_called() -> list[nn.Module]:
    """The modules whose hooks or forward are running, the outermost last."""
    return [f.f_locals["self"] for f in _callers() if f.f_code is nn.Module._call_impl.__code__]


def set_even_in_checkpoint(owner: object, name: str, value: object) -> None:
    """Sets an attribute. Dynamo refuses that in a checkpointed region, unless told it is safe."""

    def set_attribute() -> None:
        setattr(owner, name, value)

    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(set_attribute)
    else:
        set_attribute()


def never_compiled(function: Callable[..., T]) -> Callable[..., T]:
    """`torch.compiler.disable`, without importing the compiler before it is needed."""
    return torch._disable_dynamo(function)


# Collectives, on groups given by name

ALL_GATHER_OP = _c10d.all_gather_into_tensor.default
WAIT_OP = _c10d.wait_tensor.default
ALL_TO_ALL_OP = torch.ops._dtensor.shard_dim_alltoall.default
# From 2.13 on, this op puts the AsyncCollectiveTensor inside other subclasses, not around them.
WRAP_ASYNC_OPS = (
    [_c10d._wrap_tensor_autograd.default] if hasattr(_c10d, "_wrap_tensor_autograd") else []
)


def wait(tensor: Tensor) -> Tensor:
    """The result of a collective that may still be in flight. Other tensors pass through."""
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def all_reduce(tensor: Tensor, op: str, group: str) -> Tensor:
    return _c10d.wait_tensor(_c10d.all_reduce(tensor, op, group))  # type: ignore[no-any-return]


def all_gather(tensor: Tensor, ranks: int, group: str) -> Tensor:
    return _c10d.wait_tensor(_c10d.all_gather_into_tensor(tensor, ranks, group))  # type: ignore[no-any-return]


def reduce_scatter(tensor: Tensor, ranks: int, group: str) -> Tensor:
    shard: Tensor = _c10d.wait_tensor(_c10d.reduce_scatter_tensor(tensor, "sum", ranks, group))
    # The wait returns its argument, which on 2.11 has the effect that `as_dtype` describes.
    return shard.clone() if _BEFORE_2_13 and torch.compiler.is_compiling() else shard


def group_named(name: Any) -> dist.ProcessGroup:
    return dist.distributed_c10d._resolve_process_group(name)


def group_device(group: dist.ProcessGroup) -> str:
    """A device type whose tensors the group can send."""
    return dist.distributed_c10d._get_object_coll_device(group)


def group_of_ranks(ranks: Sequence[int], backend: str) -> str | None:
    """The name of the oldest process group that has exactly these ranks, if there is one."""
    for group, members in dist.distributed_c10d._world.pg_group_ranks.items():
        if members.keys() == set(ranks) and dist.get_backend(group) == backend:
            return group.group_name
    return None


# DTensor and FSDP


def is_strided_shard(placement: Placement) -> bool:
    """Whether this is FSDP's split of a dim that tensor parallelism has split before."""
    return isinstance(placement, _StridedShard)


def local_tensor(tensor: DTensor) -> Tensor:
    """The very object that a DTensor wraps, outside autograd."""
    return tensor._local_tensor


def with_contiguous_local(tensor: DTensor) -> DTensor:
    """On 2.11, an uneven gather leaves a strided local tensor, which `nn.Linear` cannot view."""
    if torch.compiler.is_compiling() or tensor._local_tensor.is_contiguous():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)  # type: ignore[return-value]


@contextlib.contextmanager
def mending_uneven_gathers(layer: nn.Module) -> Iterator[None]:
    """For a layer that gets a style in the block: `with_contiguous_local` after its gathers."""

    def on_gradient(layer: nn.Module, args: Any, output: Tensor) -> None:
        if output.requires_grad and not torch.compiler.is_compiling():
            output.register_hook(with_contiguous_local)

    if _BEFORE_2_13:
        layer.register_forward_hook(on_gradient)  # not with `prepend`, which Dynamo misreads
    yield
    if _BEFORE_2_13:
        layer.register_forward_pre_hook(lambda _, args: with_contiguous_local(args[0]))


def wrap_local(
    local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]
) -> DTensor:
    """`DTensor.from_local` for a contiguous tensor whose shards may be uneven."""
    strides = [1]
    for size in shape[:0:-1]:
        strides.insert(0, strides[0] * max(size, 1))
    if not shape:
        return DTensor.from_local(local, mesh, placements)
    return DTensor.from_local(
        local, mesh, placements, shape=torch.Size(shape), stride=tuple(strides)
    )


def is_fsdp_managed(module: nn.Module) -> bool:
    """Whether `fully_shard` was applied to the module or to one around it."""
    return "_is_fsdp_managed_module" in module.__dict__


def fsdp_reshards_partly(module: Any) -> bool:
    """Whether the module was sharded with an integer `reshard_after_forward`."""
    sharded = hasattr(module, "_get_fsdp_state")
    return sharded and any(group._use_post_forward_mesh for group in fsdp_groups(module))


# Modules


def has_hook(module: nn.Module, hook: Callable[..., Any]) -> bool:
    return hook in itertools.chain(
        module._forward_pre_hooks.values(), module._forward_hooks.values()
    )


def remove_hook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """Removes a forward hook or pre-hook without its handle, which a deep copy would not follow."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, registered in hooks.items() if registered is hook]:
            del hooks[key]
            module._forward_hooks_always_called.pop(key, None)


# Kernels


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
) -> Tensor:
    """The one scaled matmul that Inductor's async tensor parallelism matches."""
    return torch._scaled_mm(
        a, b, scale_a, scale_b, bias=bias, out_dtype=out_dtype, use_fast_accum=fast_accum
    )


def is_exporting() -> bool:
    """Whether `torch.export` is running. Some versions of Dynamo answer True under compile too."""
    return torch.compiler._is_exporting_flag


def is_tracing() -> bool:
    """Whether ops are being recorded into a graph, by Dynamo or beneath it."""
    return torch.compiler.is_compiling() or _is_active(torch._C._TorchDispatchModeKey.PROXY)


def has_memory(x: Tensor) -> bool:
    """Whether `x` is real and eager, so that code may bypass the dispatcher to reach its bytes."""
    return (
        not is_tracing()
        and type(x) in (Tensor, nn.Parameter)
        and not x.is_meta
        and not _is_active(torch._C._TorchDispatchModeKey.FAKE)
    )


def _is_active(mode: torch._C._TorchDispatchModeKey) -> bool:
    return torch._C._get_dispatch_mode(mode) is not None


def known_true(condition: bool) -> bool:
    """Whether a condition on sizes holds for every size that a graph serves. Adds no guard."""
    if not torch.compiler.is_compiling() and isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # imports sympy

    return statically_known_true(condition)


def constant_result(function: T) -> T:
    """`torch.compiler.assume_constant_result`, which would import Dynamo with our package."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


WRAPPER_NAMES = ("_checkpoint_wrapped_module", "_orig_mod")


# FSDP's gradient reduction

FsdpGradient = tuple[nn.Module, str, Tensor, int]
"""A module, the name of its parameter, the sharded parameter, and its padded shard's length."""


def fsdp_groups(module: Any) -> list[Any]:
    """The groups of parameters that `fully_shard(module)` took. From 2.13 on, one for each mesh."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def fsdp_meshes(module: nn.Module) -> list[DeviceMesh]:
    return [group.mesh_info.mesh for group in fsdp_groups(module)]


def set_reduce_scatter(module: nn.Module, make: Callable[[], Any]) -> None:
    """`set_custom_reduce_scatter`, which also calls `expect` with the layout of each buffer.

    FSDP hands over a flat buffer, and by then has dropped the gradients that went into it.
    """

    def install(group: Any) -> None:
        reduce, post_backward = make(), group.post_backward

        def announce_then_reduce(*args: Any) -> None:
            reduce.expect([_describe(p) for p in group.fsdp_params if _has_gradient(p, group)])
            post_backward(*args)

        group._reduce_scatter_comm, group.post_backward = reduce, announce_then_reduce

    for group in fsdp_groups(module):
        install(group)


def _has_gradient(param: Any, group: Any) -> bool:
    if not hasattr(param, "_unsharded_param"):
        return False
    whole, sends_zeros = param.unsharded_param, getattr(group, "reduce_scatter_unused_params", None)
    return bool(
        param.unsharded_accumulated_grad is not None
        or whole.grad is not None
        or (sends_zeros and whole.requires_grad)
    )


def _describe(param: Any) -> FsdpGradient:
    info = param._module_info
    length = param.padded_sharded_param_size.numel()
    return info.module, info.param_name, param.sharded_param, length


def premul_factor(op: Any) -> float:
    """The multiplier of a `PREMUL_SUM`, which has no public name before 2.13."""
    return float(op.__getstate__()[1])


# Dry runs

DispatchMode = torch.utils._python_dispatch.TorchDispatchMode
tree_leaves = torch.utils._pytree.tree_leaves
NEEDS_VALUES_ERRORS = (
    torch._subclasses.fake_tensor.DataDependentOutputException,
    torch._subclasses.fake_tensor.DynamicOutputShapeException,
)
"""What a fake tensor raises when code asks for its values."""


def init_fake_world(rank: int, size: int) -> None:
    """Makes this process one rank of a world whose collectives do nothing."""
    import torch.testing._internal.distributed.fake_pg  # noqa: F401  (registers the back end)

    dist.init_process_group("fake", store=dist.HashStore(), rank=rank, world_size=size)


def fake_tensors() -> Any:
    """A context in which new tensors have no memory."""
    return torch._subclasses.fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)


def is_inferring_shapes() -> bool:
    """Whether DTensor is trying an op on tensors of the global size, to learn its output's."""
    return any(frame.f_code.co_filename.endswith("_sharding_prop.py") for frame in _callers())


def collective(op: Any, args: Sequence[Any]) -> tuple[str, list[Tensor], dist.ProcessGroup] | None:
    """The kind, the inputs and the group of an op that communicates, else `None`."""
    if op.namespace not in ("c10d", "_c10d_functional", "_dtensor"):
        return None
    name = op.__name__.replace("_", "")
    kinds = ("all_gather", "all_reduce", "reduce_scatter", "all_to_all", "broadcast")
    kind = next((kind for kind in kinds if kind.replace("_", "") in name), None)
    if kind is None:
        return None
    if op.namespace == "c10d":  # these take their outputs first, unless they work in place
        boxed = next(arg for arg in args if isinstance(arg, torch.ScriptObject))
        inputs = args[kind not in ("all_reduce", "broadcast")]
        return kind, tree_leaves(inputs), dist.ProcessGroup.unbox(boxed)
    group = group_named(args[-1]) if isinstance(args[-1], str) else args[-1]
    return kind, tree_leaves(args[0]), group


# The numerics monitor

without_dispatch_modes = torch.utils._python_dispatch._disable_current_modes


def is_compiled(module: nn.Module) -> bool:
    """Whether `torch.compile` was applied to the module or to its `forward`."""
    return (
        "_orig_mod" in module._modules
        or module._compiled_call_impl is not None
        or (
            hasattr(module.forward, "_torchdynamo_orig_callable")
            and not getattr(module.forward, "_torchdynamo_disable", False)
        )
    )
