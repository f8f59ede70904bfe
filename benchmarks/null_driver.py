"""A GPU that does nothing, so that the host's share of a step can be timed and counted without one.

After `install()`, CPU tensors take the whole GPU path. Triton builds each kernel for sm_90 and
runs its real launcher, against a `libcuda` whose functions only report success, and the native
matmul only allocates. No kernel runs, so results hold whatever was in their memory.

It needs a C compiler, and lasts until the process ends.
"""

import ctypes
import os
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch

from fp8dist import compat
from fp8dist.kernels import hardware

# The bodies of the functions that Triton reads an answer from. Its first three arguments are
# `out`, `a` and `b`, taken as wide integers.
_ANSWERS = {
    "cuLaunchKernelEx": "launches += 1",
    "cuCtxGetCurrent": "*(long *)out = 1",
    "cuModuleLoadData": "*(long *)out = 1",
    "cuModuleGetFunction": "*(long *)out = 1",
    "cuPointerGetAttribute": "*(long *)out = b",  # the device sees the host's address
    "cuDeviceGetAttribute": "*(int *)out = 227 * 1024",  # an H100's shared memory
    "cuFuncGetAttribute": "*(int *)out = (int)a ? 0 : 1024",  # attribute 0 is the most threads
    "cuDriverGetVersion": "*(int *)out = 13000",
}
_SILENT = [
    "cuCtxGetDevice",
    "cuCtxGetLimit",
    "cuCtxSetCurrent",
    "cuCtxSetLimit",
    "cuDeviceGet",
    "cuDeviceGetCount",
    "cuDevicePrimaryCtxRetain",
    "cuFuncSetAttribute",
    "cuFuncSetCacheConfig",
    "cuGetErrorString",
    "cuInit",
    "cuModuleUnload",
]


def install(allocate: Callable[..., torch.Tensor] = torch.empty) -> ctypes.c_long:
    """Returns a counter whose `value` is the number of Triton launches so far.

    `allocate` makes the matmul's result. `torch.zeros` keeps a job's loss finite.
    """
    launches = _load_library()
    _activate_triton()
    _keep_freed_memory()

    def scaled_mm(a, b, scale_a, scale_b, bias, out_dtype, fast_accum):
        return allocate(a.shape[0], b.shape[1], dtype=out_dtype)

    every_matmul = hardware.support(torch.device("meta"))
    hardware.support = lambda device: every_matmul
    compat.scaled_mm = scaled_mm
    os.environ["FP8DIST_BACKEND"] = "triton"
    return launches


def _load_library() -> ctypes.c_long:
    global _folder  # Triton links against the file whenever it builds a launcher
    _folder = tempfile.TemporaryDirectory()
    source, library = Path(_folder.name, "null.c"), Path(_folder.name, "libcuda.so.1")
    functions = (
        f"int {name}(void *out, long a, long b) {{ {body}; return 0; }}"
        for name, body in (dict.fromkeys(_SILENT, "") | _ANSWERS).items()
    )
    source.write_text("\n".join(["long launches;", *functions]))
    flags = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
    subprocess.run([os.environ.get("CC", "gcc"), *flags, source, "-o", library], check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = _folder.name
    # Whoever asks for a library of this name from now on gets the one that is loaded.
    return ctypes.c_long.in_dll(ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL), "launches")


def _keep_freed_memory() -> None:
    """Like a GPU's caching allocator. glibc would go to the system for each large tensor."""
    trim_threshold, mmap_threshold = -1, -3  # from malloc.h
    for option in (trim_threshold, mmap_threshold):
        ctypes.CDLL(None).mallopt(option, 32 << 20)


def _activate_triton() -> None:
    from triton.backends.nvidia.driver import CudaDriver
    from triton.runtime import driver

    with mock.patch("triton.backends.driver.GPUDriver.__init__", return_value=None):
        null = CudaDriver()  # without the part that asks PyTorch about its GPU
    null.get_device_capability = lambda device: (9, 0)
    null.get_current_device = lambda: 0
    null.get_current_stream = lambda device: 0
    driver.set_active(null)
