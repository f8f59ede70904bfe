"""Watches the ops of a step, on fake tensors or real ones: collectives, matmuls and memory."""

import inspect
import math
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from fp8dist import Float8Tensor, compat, kernels
from fp8dist.kernels import Quantized
from fp8dist.launch.plan.overlap import Call, Collective, Overlap
from fp8dist.layers.pending import Pending
from fp8dist.tensor.float8_tensor import quantized

_WRAPPERS = (DTensor, Float8Tensor, Pending, compat.AsyncCollectiveTensor)
_KERNELS = f"{kernels.__name__}."


class Probe(compat.DispatchMode):
    """Counts what one rank does.

    A GPU runs each cast and each scaled matmul as one kernel, so the temporaries of their
    emulation on the CPU do not count as memory.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.counts: Counter[tuple[str, Any]] = Counter()
        """`calls` and the `bytes` put in for each `Collective`, and flops for each precision.

        `overlap` adds which of those calls and bytes are hidden."""
        self.overlap = Overlap(self.counts)
        self.weight = 1
        """The number of times that each op counts."""
        self.peaks = [0]
        """The most bytes that were held in each phase."""
        self.earlier_peaks: list[int] = []
        """The same, of the micro-batch before."""
        self.activations = 0
        """The most bytes that a forward has left to its backward."""
        self.blocks: list[int] = []
        """How much of that each block has left, in the last forward."""
        self.loss = 0
        """The most bytes that the head and the loss have added, in forward and backward."""
        self._before_loss: int | None = None
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._from_forward: weakref.WeakSet[torch.UntypedStorage] | None = None

    def begin_phase(self) -> None:
        self.peaks.append(_total(self._storages))

    def begin_forward(self) -> None:
        self._from_forward, self.blocks = weakref.WeakSet(), []
        self.overlap.end_backward()
        self.earlier_peaks, self.peaks = self.peaks, []
        self.begin_phase()

    def begin_update(self) -> None:
        self.overlap.end_backward()
        self.begin_phase()

    def begin_block(self) -> None:
        self.blocks.append(-_total(self._from_forward or ()))

    def end_block(self) -> None:
        self.blocks[-1] += _total(self._from_forward or ())

    def begin_loss(self) -> None:
        """Called after each block, since only the last is followed by the loss."""
        self._before_loss, self.loss = _total(self._storages), 0

    def end_loss(self) -> None:
        self._before_loss = None

    def __torch_dispatch__(
        self, op: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if any(issubclass(kind, _WRAPPERS) for kind in types):
            return NotImplemented  # the ops on their local tensors come by next
        if op.is_view or op.namespace == "prim" or compat.is_inferring_shapes():
            return op(*args, **(kwargs or {}))
        if self._from_forward is not None and compat.in_backward():
            self.activations = max(self.activations, _total(self._from_forward))
            self._from_forward = None
            self.begin_phase()
        result = op(*args, **(kwargs or {}))
        kernel = _caller(_KERNELS)
        if (collective := compat.collective(op, args)) is not None:
            self._count_collective(*collective, result)
        elif op is compat.WAIT_OP:
            self.overlap.wait(args[0])
        elif flops := _flops(op, args):
            self._count_flops(flops, _precision(_left_operand()))
        elif "grouped_mm" in op.overloadpacket.__name__:  # with the padding of each expert's rows
            precision = _precision(left := _left_operand())
            flops = 2 * math.prod((left or args[0]).shape) * result.shape[-1]
            self._count_flops(flops, precision)
            self.counts["expert flops", precision] += flops * self.weight
        elif kernel == "cast":
            self.overlap.work(0)
        for tensor in compat.tree_leaves(result):
            if isinstance(tensor, Tensor) and not isinstance(tensor, _WRAPPERS):
                self._note(tensor)
        if kernel is None:
            held = _total(self._storages)
            self.peaks[-1] = max(self.peaks[-1], held)
            if self._before_loss is not None:
                self.loss = max(self.loss, held - self._before_loss)
        return result

    def _count_flops(self, flops: int, precision: str) -> None:
        self.counts["flops", precision] += flops * self.weight
        if precision == "nvfp4":
            self.overlap.work(0, nvfp4_flops=flops)
        else:
            self.overlap.work(flops // 2 if precision == "float8" else flops)

    def _count_collective(
        self, kind: str, inputs: list[Tensor], group: dist.ProcessGroup, result: Any
    ) -> None:
        if group.size() == 1:
            return
        collective = Collective(kind, tuple(dist.get_process_group_ranks(group)))
        call = Call(collective, self.weight, sum(x.nbytes for x in inputs))
        self.counts["calls", collective] += call.times
        self.counts["bytes", collective] += call.times * call.bytes
        if _caller(compat.FSDP_COLLECTIVES) is None:
            # DTensor's own are waited for lazily, and on fake tensors at once.
            if _caller(compat.LAZY_COLLECTIVES) is None:
                self.overlap.start(call, compat.tree_leaves(result)[0])
        elif kind != "all_gather":
            self.overlap.start_reduction(call)
        elif len(self.blocks) > 1 or compat.in_backward():  # no block precedes the first ones
            self.overlap.hide(call)

    def _note(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if not tensor.is_meta and storage not in self._storages:
            self._storages.add(storage)
            if self._from_forward is not None:
                self._from_forward.add(storage)


def local_bytes(tensors: Iterable[Tensor | None]) -> int:
    """The memory behind this rank's part of these tensors."""
    local = (compat.local_tensor(t) for t in tensors if t is not None)
    inner = (quantized(t).parts if isinstance(t, Float8Tensor) else [t] for t in local)
    return _total({tensor.untyped_storage() for tensors in inner for tensor in tensors})


def _total(storages: Iterable[torch.UntypedStorage]) -> int:
    # Asked anew each time, since FSDP frees and refills a storage by resizing it.
    return sum(storage.nbytes() for storage in storages)


def _frames(package: str) -> Iterator[FrameType]:
    """The calls that have led to the op, in modules whose names begin so, from the innermost."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(package):
            yield frame
        frame = frame.f_back


def _caller(package: str) -> str | None:
    """If the op comes from modules whose names begin so, the next part of the innermost's name."""
    names = (frame.f_globals["__name__"].removeprefix(package) for frame in _frames(package))
    return next((name.partition(".")[0] for name in names), None)


def _left_operand() -> Quantized | None:
    """Of the scaled matmul that the op belongs to. The op itself sees decoded values, or bytes."""
    values = (value for frame in _frames(f"{_KERNELS}matmul") for value in frame.f_locals.values())
    return next((value for value in values if isinstance(value, Quantized)), None)


def _precision(operand: Quantized | None) -> str:
    return "high precision" if operand is None else "float8" if operand.outer is None else "nvfp4"


def _flops(op: Any, args: Sequence[Any]) -> int:
    """Of matmuls and attention. The rest is bound by memory, not by arithmetic."""
    name = op.overloadpacket.__name__
    if name in ("mm", "bmm", "addmm", "addmm_", "baddbmm"):
        a, b = args[-2:]
        return 2 * math.prod(a.shape) * int(b.shape[-1])
    if "scaled_dot_product" in name:
        backward = name.endswith("backward")
        query, key = args[backward : backward + 2]
        # Two matmuls forward and four backward, of which a causal mask skips half.
        return (4 if backward else 2) * math.prod(query.shape) * int(key.shape[-2])
    if name.startswith("flash_attention"):  # of rows, whose documents a plan does not know
        backward = name.endswith("backward")
        bounds, _, window = args[-5:-2]
        query = args[backward]
        length = len(query) // (len(bounds) - 1)
        window = min(window or length, length)
        keys = window - window**2 / (2 * length)  # that a query sees, on average
        return int((8 if backward else 4) * math.prod(query.shape) * keys)
    return 0
