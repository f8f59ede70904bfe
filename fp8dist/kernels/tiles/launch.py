"""Launches a Triton kernel again and again, without asking Triton each time which build to use.

`kernel[grid](...)` inspects and hashes every argument, which takes longer than a small kernel runs.
A `Launch` holds the arguments that never change, so only the tensors are left to look at. Make one
for each shape, in a bounded cache. Importing this module imports Triton.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton
from torch import Tensor
from triton import knobs
from triton.tools.tensor_descriptor import TensorDescriptor

from fp8dist import compat

_ON_AMD = torch.version.hip is not None


class Varying(int):
    """A fixed argument whose value must not choose the build, such as a number of tokens.

    Triton builds a kernel anew for an integer that is 1, a multiple of 16, or neither. That pays
    for sizes and strides that decide on vector accesses, and for no others.
    """


class Launch:
    """A kernel, its number of programs, and all of its arguments but the tensors, which come first.

    The fixed arguments are numbers, `tl.constexpr`s, `None`, and tuples or named tuples of those.
    A launch holds no tensor and no stream, so any thread, stream or CUDA graph may use it.

    `stages` is the depth of Triton's pipelines, and `registers` the most that a thread may take on
    NVIDIA. `boxes` has the shape of one TMA load for each tensor, by position, that the kernel gets
    as a descriptor. Those are made on the host and passed by value, so they need no allocator.
    A kernel that `sees_bytes` gets float8 tensors as uint8, and so builds for GPUs without float8.
    """

    def __init__(
        self,
        kernel: Any,
        programs: int,
        *fixed: object,
        warps: int,
        fuses_multiply_add: bool = True,
        stages: int | None = None,
        registers: int | None = None,
        boxes: Mapping[int, list[int]] | None = None,
        sees_bytes: bool = False,
    ) -> None:
        self.kernel, self.programs, self.warps = kernel, programs, warps
        self.boxes = boxes or {}
        self._for_triton = functools.partial(_for_triton, sees_bytes)
        self._options: dict[str, int] = {} if fuses_multiply_add else {"enable_fp_fusion": False}
        if stages:
            self._options["num_stages"] = stages
        self._registers = registers
        self.fixed = _replace_varying(fixed, int)
        # Triton sees an integer that is as wide as the real one, and that it assumes nothing about.
        self._stand_ins = _replace_varying(fixed, lambda n: 3 if abs(n) < 2**31 else 2**31 + 3)
        self._runners: dict[tuple[object, ...], Callable[..., None]] = {}

    def __call__(self, *tensors: Tensor | None) -> None:
        """Runs on the current stream of the device of the first tensor, which is not `None`."""
        device = tensors[0].get_device()  # type: ignore[union-attr]
        if device >= 0 and device != compat.raw_device():
            with torch.cuda.device(device):  # Triton launches on the current one
                return self(*tensors)
        # All that Triton's choice of a build takes from a tensor.
        traits = [None if x is None else (x.dtype, x.data_ptr() % 16 == 0) for x in tensors]
        key: tuple[object, ...] = (device, *traits)
        if _ON_AMD:
            key += tuple([x.untyped_storage().nbytes() < 2**31 for x in tensors if x is not None])
        run = self._runners.get(key)
        if run is None:
            kernel = self.build(*tensors)
            run = self._runners[key] = _runner(kernel, self.programs, device, self._for_triton)
        run(*(self._described(tensors) if self.boxes else tensors), *self.fixed)

    def build(self, *tensors: Tensor | None) -> Any:
        """The compiled kernel for tensors like these, from Triton's own cache if it is there."""
        if not isinstance(self.kernel, triton.JITFunction):
            return self.kernel  # the interpreter has nothing to build
        options = self._options
        if self._registers and triton.runtime.driver.active.get_current_target().backend == "cuda":
            options = options | {"maxnreg": self._registers}
        return self.kernel.warmup(
            *map(self._for_triton, self._described(tensors)),
            *self._stand_ins,
            grid=(1,),
            num_warps=self.warps,
            **options,
        )

    def _described(self, tensors: tuple[Tensor | None, ...]) -> list[object]:
        arguments: list[object] = [*tensors]
        for index, box in self.boxes.items():
            arguments[index] = TensorDescriptor.from_tensor(tensors[index], box)
        return arguments


def _runner(
    kernel: Any, programs: int, device: int, for_triton: Callable[[object], object]
) -> Callable[..., None]:
    """`kernel[grid]`, less what it prepares for Triton's profiler while none is listening."""
    usual: Callable[..., None] = kernel[programs, 1, 1]
    if not isinstance(kernel, triton.compiler.CompiledKernel):
        return lambda *arguments: usual(*map(for_triton, arguments))
    launcher, function, metadata = kernel.run, kernel.function, kernel.packed_metadata
    current_stream, runtime = triton.runtime.driver.active.get_current_stream, knobs.runtime

    def run(*arguments: object) -> None:
        hook = runtime.launch_enter_hook
        if getattr(hook, "calls", hook):  # a chain of hooks, or one that a user has put there
            return usual(*arguments)
        stream = current_stream(device)
        launcher(programs, 1, 1, stream, function, metadata, None, None, None, *arguments)

    return run


def _for_triton(sees_bytes: bool, x: object) -> object:
    """Triton has no e8m0, so all kernels see its bytes."""
    if not isinstance(x, Tensor) or x.itemsize > 1:
        return x
    return x.view(torch.uint8) if sees_bytes or x.dtype == torch.float8_e8m0fnu else x


def _replace_varying(value: Any, replace: Callable[[int], int]) -> Any:
    if isinstance(value, tuple):
        items = [_replace_varying(item, replace) for item in value]
        return getattr(value, "_make", tuple)(items)
    return replace(value) if isinstance(value, Varying) else value
