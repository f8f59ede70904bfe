"""Values for the small tensors that steer a program, such as indices, sizes and a finite loss."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

SMALL = 1 << 17
"""Elements. In int64 they are the most bytes that the phantom copies."""
_WRITES_NOTHING = (
    *("empty", "new_empty", "_unsafe_view", "lift", "set_", "resize_", "record_stream"),
    *("_local_scalar", "is_pinned", "_pin"),
)
_READS_ITS_SIZE_BACK = (
    *("nonzero", "masked_select", "_unique2", "unique_consecutive"),
    *("bincount", "repeat_interleave", "equal"),
)
_NOT_WORTH_IT = ("mm", "attention", "adamw")
"""Parts of the names of ops that steer nothing, and would take long."""


class PlainOps(TorchDispatchMode):
    """Calls `run` for each op that writes to plain tensors, in compiled code too."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, op: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch._guards.active_fake_mode() or FakeTensor in types:  # DTensor is inferring shapes
            return op(*args, **kwargs)
        if any(kind not in (Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # the ops on their local tensors come by next
        computes = op.namespace in ("aten", "fsdp", "fp8dist")  # and is no collective
        if not computes or op.is_view or op._opname.startswith(_WRITES_NOTHING):
            return op(*args, **kwargs)
        return self.run(op, args, kwargs)

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError


class Values(PlainOps):
    """Issues each op to the phantom, and computes it on the CPU if all its tensors are small.

    Any other small result is zero, and so is one that would not be finite. Triton's and Inductor's
    kernels are no ops, so what they write stays as the allocator left it, unless it
    is a small float32 tensor from `new_empty`, which gets a falling ramp.
    """

    def __torch_dispatch__(
        self, op: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        out = super().__torch_dispatch__(op, types, args, kwargs)
        is_new = op is torch.ops.aten.new_empty.default and type(out) is Tensor and out.is_cuda
        if is_new and out.dtype == torch.float32 and _are_small([out]):
            # A job's loss is the difference of two such rows, and should be positive and repeat.
            torch.linspace(2, 0, out.numel(), out=host_view(out).view(-1), device="cpu")
        return out

    def run(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if op is torch.ops.aten.index.Tensor:
            args = (args[0], [i for index in args[1] for i in self._indices(index)])
        inputs = on_gpu((args, kwargs))
        if op._opname in _READS_ITS_SIZE_BACK and inputs and _are_small(inputs):
            torch.cuda.current_stream().synchronize()
            return tree_map(_to_gpu, _on_cpu(op, args, kwargs))
        out = op(*args, **kwargs)
        results = on_gpu(args[0] if out is None else out)
        if not op._schema.is_mutable:
            for result in results:
                if _are_small([result]):
                    host_view(result).zero_()
        if results and _are_small(inputs + results):
            _compute(op, args, kwargs, out)
        if op._opname == "topk" and results and not _are_small(inputs):  # a router: spread evenly
            choices = host_view(out[1])
            choices.copy_(torch.arange(choices.numel(), device="cpu").view_as(choices))
            choices.remainder_(args[0].shape[-1])
        return out

    def _indices(self, index: Tensor | None) -> Sequence[Tensor | None]:
        """PyTorch would count a mask's entries by an op that no mode sees."""
        if index is None or index.dtype != torch.bool:
            return [index]
        return self.run(torch.ops.aten.nonzero.default, [index], {}).unbind(1)


def turn_on() -> None:
    """For the rest of this process."""
    Values().__enter__()


def on_gpu(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor) and x.is_cuda]


def _are_small(tensors: list[Tensor]) -> bool:
    return all(x.numel() <= SMALL for x in tensors)


def _compute(op: Any, args: Sequence[Any], kwargs: dict[str, Any], out: Any) -> None:
    if any(part in op._opname for part in _NOT_WORTH_IT):
        return
    # The op may have no kernel for the CPU, or its indices may come from a large op.
    with contextlib.suppress(RuntimeError, IndexError, ValueError):
        values = _on_cpu(op, args, kwargs)
        for result, value in zip(tree_leaves(out), tree_leaves(values), strict=True):
            if isinstance(result, Tensor) and result.is_cuda:
                if not op._schema.is_mutable:
                    host_view(result).copy_(value)
                if result.is_floating_point() and result.element_size() > 1:
                    host_view(result).nan_to_num_(0, 0, 0)


def _on_cpu(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op(*tree_map(host_view, args), **tree_map(host_view, kwargs))


def host_view(x: Any) -> Any:
    """The same memory as a tensor on the CPU, where it lies anyway."""
    cpu = torch.device("cpu")
    if isinstance(x, torch.device):
        return cpu
    if not (isinstance(x, Tensor) and x.is_cuda):
        return x
    storage = x.untyped_storage()
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), cpu, storage.nbytes())
    view = torch.empty(0, dtype=x.dtype, device=cpu)
    return view.set_(alias, x.storage_offset(), x.shape, x.stride())


def _to_gpu(x: Any) -> Any:
    return x.to("cuda", non_blocking=True) if isinstance(x, Tensor) else x
