"""Delayed scaling: a scale from the amaxes of earlier optimizer steps."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8dist import compat, kernels
from fp8dist.kernels import Target, reference
from fp8dist.scaling.dynamic import all_reduce_amax


class AmaxHistory:
    """The amaxes of one tensor of one layer, or of each of its experts.

    These are no buffers, since `.bfloat16()` would round a buffer and DDP would overwrite it.
    Each has its own storage, since views of one tensor share a version counter.
    """

    def __init__(
        self, length: int, algo: str, device: torch.device, experts: int | None = None
    ) -> None:
        self.algo = algo
        shape = (length,) if experts is None else (experts, length)
        with torch.inference_mode(False):
            self.values = torch.zeros(shape, dtype=torch.float32, device=device)
            """One amax for each step, the newest first. `state_dict()` hands out this tensor."""
            self.amax = self.values.new_zeros(experts or 1, 1)
            """What this step's scale is derived from. It changes only between steps."""
            self.pending = self.values.new_zeros(experts or 1, 1)
            """The largest finite amax that this rank has seen in this step."""
        self.ready = experts is not None
        """Whether to cast by `amax`. Kept on the host, since it decides on a collective. The casts
        of experts decide on the device, for each expert."""
        self._version = compat.version(self.values)
        self._was_handed_out = False

    def __getstate__(self) -> dict[str, Any]:
        self.notice_writes()
        return vars(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._change_tensors(lambda tensor: tensor.clone() if tensor.is_inference() else tensor)

    def resolve(self, target: Target) -> Target:
        """`target` with its delayed amax. Until there is one, it is scaled dynamically."""
        is_eager = not torch.compiler.is_compiling()
        if is_eager:
            self.notice_writes()
        if not self.ready:
            return Target(target.format._replace(margin=0), target.dim)
        if is_eager:
            return Target(target.format, target.dim, self.amax)
        # A graph cannot notice a write, so it reads the history itself.
        return Target(target.format, target.dim, self._amax_of_values())

    def hand_out(self) -> Tensor:
        """`values`, for `state_dict()`. A broadcast into it would leave its version as it is."""
        self._was_handed_out = True
        return self.values

    def notice_writes(self) -> None:
        """Takes a write to `values`, such as a `copy_` into `state_dict()`, as a load."""
        if compat.version(self.values) != self._version:
            with compat.plain_tensors():
                self.load(self.values)
        elif self._was_handed_out and compat.has_memory(self.values):
            with compat.plain_tensors():
                self.amax.data.copy_(self._amax_of_values())
        self._was_handed_out = False

    def _amax_of_values(self) -> Tensor:
        amax = _summarize(torch.atleast_2d(self.values), self.algo)
        return torch.where(amax > 0, amax, self.amax)

    def discard_pending(self) -> None:
        self.pending.zero_()

    def load(self, values: Tensor | None) -> None:
        """Takes a saved history of any length, or starts afresh."""
        length = self.values.shape[-1]
        if values is None or values.is_meta:
            values = torch.zeros_like(self.values)
        values = values.detach().float()[..., :length].nan_to_num(nan=0.0, posinf=0.0)
        self.values.copy_(reference.pad(values, values.ndim - 1, 0, length - values.shape[-1]))
        self.amax.copy_(_summarize(torch.atleast_2d(self.values), self.algo))
        self.pending.zero_()
        if self.values.ndim == 1:
            self.ready = compat.has_memory(self.amax) and bool(self.amax > 0)
        self._version = compat.version(self.values)

    def move(self, device: torch.device) -> None:
        """Follows the layer to another device. Leaving the meta device starts afresh."""
        if self.values.device == device:
            return
        self.notice_writes()
        self.ready = self.ready and (device.type != "meta" or self.values.ndim > 1)
        self._change_tensors(
            lambda old: torch.zeros_like(old, device=device) if old.is_meta else old.to(device)
        )

    def _change_tensors(self, change: Callable[[Tensor], Tensor]) -> None:
        with torch.inference_mode(False):
            self.values, self.amax, self.pending = map(
                change, (self.values, self.amax, self.pending)
            )
        self._version = compat.version(self.values)


def record(seen: Sequence[tuple[AmaxHistory, Tensor]]) -> None:
    """Notes an amax for each history, unless it is not finite. A layer's take one launch together.

    Noting one twice changes nothing, so recomputation is harmless.
    """
    kernels.record([(history.pending, amax) for history, amax in seen])


def advance(histories: Sequence[AmaxHistory], groups: Sequence[str]) -> None:
    """Agrees on the pending amaxes in one all-reduce, and enters those that are not 0."""
    seen = torch.cat([history.pending for history in histories])
    if groups:
        (seen,) = all_reduce_amax([seen], groups)
    compat.foreach_zero_([history.pending for history in histories])
    rows = seen.split([len(history.pending) for history in histories])
    kinds: dict[tuple[int, str], list[int]] = {}
    for index, history in enumerate(histories):
        kinds.setdefault((history.values.shape[-1], history.algo), []).append(index)
    for (length, algo), indices in kinds.items():
        # Through `.data`, since a graph that awaits its backward may have saved these.
        alike = [histories[index].values.data.view(-1, length) for index in indices]
        amaxes = [histories[index].amax.data for index in indices]
        new = seen if len(kinds) == 1 else torch.cat([rows[index] for index in indices])
        old, counts = torch.cat(alike), [len(values) for values in alike]
        values = torch.where(new > 0, torch.cat([new, old[:, :-1]], dim=1), old)
        compat.foreach_copy_(alike, values.split(counts))
        compat.foreach_copy_(amaxes, _summarize(values, algo).split(counts))
    if empty := [index for index, history in enumerate(histories) if not history.ready]:
        # The only read from the device, and only until every history has its first entry.
        first = torch.cat([rows[index] for index in empty]).flatten()
        traced = seen.is_meta or isinstance(seen, compat.TRACING_TENSORS)
        entered = [True] * len(empty) if traced else (first > 0).tolist()
        for index, entry in zip(empty, entered, strict=True):
            histories[index].ready = entry


def _summarize(values: Tensor, algo: str) -> Tensor:
    return values.amax(dim=1, keepdim=True) if algo == "max" else values[:, :1]
