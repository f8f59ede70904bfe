"""Which of a step's collectives are hidden: those that run while the device has other work."""

import operator
from collections import Counter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, UntypedStorage


class Collective(NamedTuple):
    """A kind of collective among certain ranks."""

    kind: str
    ranks: tuple[int, ...]

    def sent(self, given: float) -> float:
        """The least that a rank sends if it puts in `given` bytes, as in a ring."""
        if self.kind == "send":
            return given
        size = len(self.ranks)
        times = {"all_gather": size, "all_reduce": 2}.get(self.kind, 1)
        return given * times * (size - 1) / size


class Call(NamedTuple):
    """A call of a collective that stands for `times` like it, with the bytes that it puts in."""

    collective: Collective
    times: int
    bytes: int


class _Work(NamedTuple):
    ops: int
    flops: int
    nvfp4_flops: int


class Overlap:
    """Adds the `hidden calls` and `hidden bytes` of each `Collective` to a step's counts.

    `flops beside` are the high-precision flops that would take as long as the matmuls that hide
    them. FSDP's collectives have none, since on their own streams they have whole blocks.
    `nvfp4 flops beside` are apart, since their speed depends on the device.
    """

    def __init__(self, counts: Counter[tuple[str, Any]]) -> None:
        self._counts = counts
        self._flying: WeakKeyDictionary[UntypedStorage, tuple[Call, _Work]] = WeakKeyDictionary()
        """By the memory of its result, each call with the work that had been done before it."""
        self._reductions: list[Call] = []
        self._done = _Work(0, 0, 0)

    def end_backward(self) -> None:
        self._reductions.clear()

    def start(self, call: Call, result: object) -> None:
        """For a call that is hidden if a cast or a matmul comes before the wait for `result`."""
        if isinstance(result, Tensor):
            self._flying[result.untyped_storage()] = call, self._done

    def wait(self, result: Tensor) -> None:
        if (started := self._flying.pop(result.untyped_storage(), None)) is not None:
            call, before = started
            ops, flops, nvfp4_flops = map(operator.sub, self._done, before)
            if ops:
                self.hide(call)
                self._counts["flops beside", call.collective] += call.times * flops
            if nvfp4_flops:
                self._counts["nvfp4 flops beside", call.collective] += call.times * nvfp4_flops

    def start_reduction(self, call: Call) -> None:
        """For one of FSDP's, which is hidden if this backward has a matmul left."""
        self._reductions.append(call)

    def work(self, flops: int, nvfp4_flops: int = 0) -> None:
        """Notes an op of a cast, or a matmul."""
        self._done = _Work(*map(operator.add, self._done, (1, flops, nvfp4_flops)))
        while (flops or nvfp4_flops) and self._reductions:
            self.hide(self._reductions.pop())

    def hide(self, call: Call) -> None:
        self._counts["hidden calls", call.collective] += call.times
        self._counts["hidden bytes", call.collective] += call.times * call.bytes
