"""Whether an operation runs as a Triton kernel, or as its reference in plain PyTorch.

Triton serves eager calls on a GPU. Graphs get the reference, whose plain ops a compiler can fuse
with their neighbours. `FP8DIST_BACKEND=triton` or `reference` overrides the choice in eager mode.
"""

import functools
import importlib.util
import os
import shutil
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.kernels import hardware

_warned: set[tuple[torch.device, str]] = set()


def uses_triton(x: Tensor, dtypes: Sequence[torch.dtype] = ()) -> bool:
    """Whether kernels that read `x` and convert to or from these float8 `dtypes` are Triton's."""
    if not compat.has_memory(x):
        return False
    if choice := os.environ.get("FP8DIST_BACKEND"):
        if choice not in ("triton", "reference"):
            raise ValueError(f"FP8DIST_BACKEND is {choice!r}. Set it to 'triton' or 'reference'.")
        return choice == "triton"
    if not x.is_cuda or (dtypes and not set(dtypes) <= set(hardware.support(x.device).dtypes)):
        return False
    return triton_works()


@functools.cache
def triton_works() -> bool:
    """Whether Triton is installed and can build its launcher, which is a C extension of Python."""
    if importlib.util.find_spec("triton") is None:
        return False
    import triton

    # Asked first, since Triton's cache can hold one extension and lack the next.
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if triton.knobs.build.impl is None and not any(map(shutil.which, compilers)):
        cause = f"there is no C compiler ({' or '.join(compilers)})"
    else:
        try:
            triton.runtime.driver.active.get_current_target()
            return True
        except Exception as error:  # such as a compiler that does not find Python.h
            cause = f"its launcher failed to build ({type(error).__name__}: {error})"
    warnings.warn(
        f"Triton cannot launch kernels: {cause}. Float8 casts use PyTorch's ops, which give "
        "the same bytes but are slower. Install gcc and Python's headers, as with `apt install gcc "
        "python3-dev`, or set CC to a C compiler. FP8DIST_BACKEND=reference silences this.",
        stacklevel=2,
    )
    return False


def is_first_warning(device: torch.device, subject: str) -> bool:
    """Whether to warn of a slow way now. A device gets each warning once."""
    is_first = device.type != "meta" and (device, subject) not in _warned
    _warned.add((device, subject))
    return is_first
