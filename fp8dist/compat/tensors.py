"""Tensor subclasses, dispatch modes, and ATen ops that have no public name."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

T = TypeVar("T")
TRACING_TENSORS = (FakeTensor, FunctionalTensor)
no_torch_function: Any = torch._C._disabled_torch_function_impl
DispatchMode = torch.utils._python_dispatch.TorchDispatchMode
without_torch_function = torch._C.DisableTorchFunctionSubclass
current_dispatch_mode = _get_current_dispatch_mode
count_dispatch_modes = torch._C._len_torch_dispatch_stack
without_dispatch_modes = torch.utils._python_dispatch._disable_current_modes
tree_leaves = torch.utils._pytree.tree_leaves
assert_async = torch._assert_async
foreach_copy_ = torch._foreach_copy_
foreach_zero_ = torch._foreach_zero_
tree_map = torch.utils._pytree.tree_map
PIN_MEMORY_OP = torch.ops.aten._pin_memory.default
TO_COPY_OP = torch.ops.aten._to_copy.default
RESHAPE_OPS = (torch.ops.aten._unsafe_view.default, torch.ops.aten._reshape_alias.default)


def wrapper_subclass(cls: type[T], like: Any, dtype: torch.dtype) -> T:
    """A tensor without storage that has the shape, strides and device of `like`."""
    make: Any = Tensor._make_wrapper_subclass
    return make(cls, like.shape, like.stride(), dtype=dtype, device=like.device)  # type: ignore[no-any-return]


def is_wrapper(x: Tensor) -> bool:
    """Whether `x` is of a subclass that gives ops a meaning of its own, as DTensor does."""
    return type(x) not in (Tensor, torch.nn.Parameter, FakeTensor)


@contextlib.contextmanager
def plain_tensors() -> Iterator[None]:
    """Makes ordinary tensors whatever mode the caller is in: neither fake nor inference tensors.

    The library is imported on first use, so its constants need this too.
    """
    with without_dispatch_modes(), torch.inference_mode(False):
        yield


def written_tensors(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an ATen op writes to."""
    given = {**dict(zip((a.name for a in op._schema.arguments), args, strict=False)), **kwargs}
    written = [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
    return tree_leaves([given.get(name) for name in written])


def reshape_new(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshapes a tensor that nothing else refers to, such that autograd sees no view."""
    return RESHAPE_OPS[0](tensor, shape)  # type: ignore[no-any-return]


def raw_device() -> int:
    """`torch.cuda.current_device`, without its check that CUDA has been set up."""
    return torch._C._cuda_getDevice()


def raw_stream(device: int) -> int:
    """The handle of a GPU's current stream, without the cost of making a `torch.cuda.Stream`."""
    return torch._C._cuda_getCurrentRawStream(device)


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


def scaled_grouped_mm(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, ends: Tensor, fast_accum: bool
) -> Tensor:
    """Into bfloat16. Rows past the last of `ends` are left unwritten."""
    return torch._scaled_grouped_mm(
        a, b, scale_a, scale_b, ends, out_dtype=torch.bfloat16, use_fast_accum=fast_accum
    )


def grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    """Rows past the last of `ends` are left unwritten."""
    return torch._grouped_mm(a, b, ends)


def set_data(tensor: Tensor, new: Tensor) -> None:
    """`tensor.data = new`, past a subclass's own setter."""
    vars(torch._C.TensorBase)["data"].__set__(tensor, new)


def swap_contents(a: Tensor, b: Tensor) -> None:
    """`torch.utils.swap_tensors`, also while a graph or a view holds `a`. It then holds `b`."""
    torch._C._swap_tensor_impl(a, b)
    a.__class__, b.__class__ = b.__class__, a.__class__
    a.__dict__, b.__dict__ = b.__dict__, a.__dict__
