"""Compiles the kernels for GPUs that are not here, through the real launchers."""

import contextlib
import re
import subprocess
import tempfile
from collections import Counter
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from fp8dist.kernels import backend
from fp8dist.kernels.tiles.launch import Launch

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_89": GPUTarget("cuda", 89, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "sm_120": GPUTarget("cuda", 120, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


@contextlib.contextmanager
def building_for(name, cache=""):
    """Yields a list that collects each kernel that a call on meta tensors would launch."""
    driver = mock.Mock()
    driver.get_current_target.return_value = TARGETS[name]
    driver.get_current_device.return_value = name + cache  # keys Triton's cache of kernels
    kernels = []

    def build(launch, *tensors):
        kernels.append(launch.build(*tensors))

    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(Launch, "__call__", build),
        mock.patch.object(backend, "uses_triton", return_value=True),
    ):
        yield kernels


def resources(kernel):
    """What a thread of an NVIDIA kernel uses, such as `{"REG": 64, "STACK": 0, ...}`."""
    report = _read(kernel, triton.knobs.nvidia.cuobjdump.path, "-res-usage")
    return {name: int(value) for name, value in re.findall(r"([A-Z]+):(\d+)", report)}


def programs_on_an_sm(kernel):
    """How many fit the registers and the shared memory of an H100's SM."""
    registers = -(-resources(kernel)["REG"] // 8) * 8 * 32 * kernel.metadata.num_warps
    return min(65536 // registers, 228 * 1024 // (kernel.metadata.shared + 1024))


def matmul_loop(kernel):
    """Counts the machine instructions in the shortest loop that uses the tensor cores."""
    code = _read(kernel, triton.knobs.nvidia.nvdisasm.path, "-c")
    loops = re.findall(r"^(\.L_x_\d+):(?=(.*?)BRA[^\n]*`\(\1\))", code, re.M | re.S)
    body = min((body for _, body in loops if "MMA" in body), key=len)
    return Counter(re.findall(r"\*/\s+(?:@\S+ )?([A-Z0-9]+)", body))


def _read(kernel, *command):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output([*command, file.name], text=True)
