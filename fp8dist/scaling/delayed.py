"""Delayed scaling: a scale from the amaxes of earlier optimizer steps."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8dist import compat, kernels
from fp8dist.kernels import Target
from fp8dist.kernels.padding import pad
from fp8dist.kernels.quantized import EarlierAmaxes
from fp8dist.scaling.dynamic import all_reduce_amax


class AmaxHistory:
    """The amaxes of one tensor of one layer, or of each of its experts.

    These are no buffers, since `.bfloat16()` would round a buffer and DDP would overwrite it.
    Each has its own storage, since views of one tensor share a version counter.
    """

    was_ready = True
    """What `ready` was as the last training forward outside a CUDA graph began."""
    _is_captured = False
    """Whether a CUDA graph may record amaxes here."""
    _is_captured_ready = False
    """Whether one casts by `amax`, and cannot go back to dynamic scaling."""

    def __init__(
        self, length: int, algo: str, device: torch.device, experts: int | None = None
    ) -> None:
        self.algo = algo
        shape = (length,) if experts is None else (experts, length)
        with torch.inference_mode(False):
            self.values = torch.zeros(shape, dtype=torch.float32, device=device)
            """One amax for each step, the newest first. `state_dict()` hands out this tensor."""
            self.amax = self.values.new_zeros(experts or 1, 1)
            """What this step's scale is derived from. It changes only between steps. If a load
            empties a linear layer's history, it stays, for graphs that still cast by it."""
            self.pending = self.values.new_zeros(experts or 1, 1)
            """The largest finite amax that this rank has seen in this step."""
        self.ready = experts is not None
        """Whether the host knows of an entry, so that a cast need not find and all-reduce its own
        amax. Until then the device chooses between the two, as it always does for each expert."""
        self._change_tensors(lambda tensor: tensor)
        self._was_handed_out = False

    def __getstate__(self) -> dict[str, Any]:
        self.notice_writes()
        return {**vars(self), "_is_captured": False, "_is_captured_ready": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._change_tensors(lambda tensor: tensor.clone() if tensor.is_inference() else tensor)

    def resolve(self, target: Target) -> Target:
        """`target` with its delayed amax. Until there is one, it is scaled dynamically."""
        is_eager = not torch.compiler.is_compiling()
        if is_eager:
            self.notice_writes()
        if not self.ready:
            values = self.values if self.algo == "max" else self.values[:1]
            earlier = EarlierAmaxes(values, target.format.margin)
            return Target(target.format._replace(margin=0), target.dim, earlier=earlier)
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
        is_written = compat.version(self.values) != self._version
        if not (is_written or self._was_handed_out) or compat.is_capturing():
            return  # a graph reads `values` anew in each replay
        if is_written:
            with compat.plain_tensors():
                self._take(self.values)
                if not self._is_captured:  # else replays may have recorded since the write
                    self.discard_pending()
        elif compat.has_memory(self.values):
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
        self._take(values)
        self.discard_pending()

    def _take(self, values: Tensor | None) -> None:
        length = self.values.shape[-1]
        if values is None or values.is_meta:
            values = torch.zeros_like(self.values)
        values = values.detach().float()[..., :length].nan_to_num(nan=0.0, posinf=0.0)
        self.values.copy_(pad(values, values.ndim - 1, 0, length - values.shape[-1]))
        self._version = compat.version(self.values)
        amax = _summarize(torch.atleast_2d(self.values), self.algo)
        if self.values.ndim > 1:
            self.amax.copy_(amax)
            return
        self.amax.copy_(torch.where(amax > 0, amax, self.amax))
        self.ready = compat.has_memory(amax) and bool(amax > 0)
        if self._is_captured_ready and not self.ready:
            self._is_captured_ready = False
            warnings.warn(
                "A load has emptied amax histories that a CUDA graph casts by. Its replays keep "
                "the old scales for one step, where eager mode would scale dynamically. Load "
                "before the capture, or capture again.",
                stacklevel=2,
            )

    def move(self, device: torch.device) -> None:
        """Follows the layer to another device. Leaving the meta device starts afresh."""
        if self.values.device == device:
            return
        compat.refuse_capture("An amax history has yet to move to the GPU", "Run a forward first.")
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
        for tensor in (self.values, self.amax, self.pending):
            compat.mark_static(tensor)  # or mode="reduce-overhead" would not graph a write to it

    def _keep_for_graphs(self) -> None:
        self._is_captured = True
        compat.keep_for_graphs(self.values, self.amax, self.pending)


def capture(histories: Sequence[AmaxHistory], *, compiled: bool) -> None:
    """Begins a forward in a CUDA graph. Replays notice no write, so each reads the histories."""
    if histories and compat.in_unpatched_graphed_callables():
        raise RuntimeError(
            "make_graphed_callables has warmed up on uninitialised gradients, which would enter "
            "delayed scaling's histories. Call it as torch.cuda.make_graphed_callables, which "
            "fp8dist patches, and not by a name that was imported earlier."
        )
    for history in histories if compiled else ():
        history.ready &= history.was_ready  # a change recompiles, which a capture does not allow
    if histories and not any(history.ready for history in histories):
        warnings.warn(
            "A CUDA graph is capturing delayed scaling's first step. Results are as in eager mode, "
            "but every replay finds amaxes as dynamic scaling does. For delayed scaling's speed, "
            "capture after one optimizer step, or two if the model is compiled.",
            stacklevel=2,
        )
    for history in histories:
        history._keep_for_graphs()
        history._is_captured_ready |= history.ready
    ready = [history for history in histories if history.ready]
    with compat.plain_tensors():  # selective checkpointing would expect these ops again
        for indices in _kinds(ready):
            alike = [ready[index] for index in indices]
            _set_amaxes(alike, torch.cat([torch.atleast_2d(history.values) for history in alike]))


def record(seen: Sequence[tuple[AmaxHistory, Tensor]]) -> None:
    """Notes an amax for each history, unless it is not finite. A layer's take one launch together.

    Noting one twice changes nothing, so recomputation is harmless.
    """
    kernels.record([(history.pending, amax) for history, amax in seen])


def advance(histories: Sequence[AmaxHistory], groups: Sequence[str]) -> None:
    """Agrees on the pending amaxes in one all-reduce, and enters those that are not 0."""
    is_capturing = compat.is_capturing()
    for history in histories if is_capturing else ():
        history._keep_for_graphs()
    seen = torch.cat([history.pending for history in histories])
    if groups:
        (seen,) = all_reduce_amax([seen], groups)
    compat.foreach_zero_([history.pending for history in histories])
    rows = seen.split([len(history.pending) for history in histories])
    kinds = _kinds(histories)
    for indices in kinds:
        length = histories[indices[0]].values.shape[-1]
        # Through `.data`, since a graph that awaits its backward may have saved these.
        alike = [histories[index].values.data.view(-1, length) for index in indices]
        new = seen if len(kinds) == 1 else torch.cat([rows[index] for index in indices])
        old, counts = torch.cat(alike), [len(values) for values in alike]
        values = torch.where(new > 0, torch.cat([new, old[:, :-1]], dim=1), old)
        compat.foreach_copy_(alike, values.split(counts))
        _set_amaxes([histories[index] for index in indices], values)
    empty = [index for index, history in enumerate(histories) if not history.ready]
    if empty and not is_capturing:
        # The only read from the device, and only until every history has its first entry.
        first = torch.cat([rows[index] for index in empty]).flatten()
        traced = seen.is_meta or isinstance(seen, compat.TRACING_TENSORS)
        entered = [True] * len(empty) if traced else (first > 0).tolist()
        for index, entry in zip(empty, entered, strict=True):
            histories[index].ready = entry


def _kinds(histories: Sequence[AmaxHistory]) -> list[list[int]]:
    """The indices of the histories that can be the rows of one matrix."""
    kinds: dict[tuple[int, str], list[int]] = {}
    for index, history in enumerate(histories):
        kinds.setdefault((history.values.shape[-1], history.algo), []).append(index)
    return list(kinds.values())


def _set_amaxes(alike: Sequence[AmaxHistory], values: Tensor) -> None:
    """From their values, as the rows of one matrix. An empty history's amax stays as it is."""
    amaxes, new = [history.amax.data for history in alike], _summarize(values, alike[0].algo)
    new = torch.where(new > 0, new, torch.cat(amaxes))
    compat.foreach_copy_(amaxes, new.split([len(amax) for amax in amaxes]))


def _summarize(values: Tensor, algo: str) -> Tensor:
    return values.amax(dim=1, keepdim=True) if algo == "max" else values[:, :1]
