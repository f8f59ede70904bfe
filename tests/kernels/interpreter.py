"""Runs the Triton kernels on the CPU, under Triton's interpreter."""

import atexit
import concurrent.futures
import contextlib
import dataclasses
import functools
import multiprocessing
import os
import sys
import types
from unittest import mock

import cloudpickle
import pytest
import torch

_DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "fp8e4nv": torch.float8_e4m3fn,
    "fp8e5": torch.float8_e5m2,
    "fp8e4b8": torch.float8_e4m3fnuz,
    "fp8e5b16": torch.float8_e5m2fnuz,
}


def patch():
    """Sends this process's casts to the interpreted kernels, for good.

    Call it before anything imports Triton, which `torch._dynamo` does, or start the process with
    `TRITON_INTERPRET=1`.
    """
    if "triton" in sys.modules and os.environ.get("TRITON_INTERPRET") != "1":
        raise RuntimeError("Triton is already imported. Set TRITON_INTERPRET=1 for this process.")
    os.environ.update(TRITON_INTERPRET="1", FP8DIST_BACKEND="triton")
    import numpy as np
    from triton.runtime import interpreter

    interpreter._convert_float = _convert
    interpreter.InterpreterBuilder.create_dot = _dot
    interpreter._patch_lang_core = _with_fnuz(interpreter._patch_lang_core)
    interpreter._patch_lang = _once_for_a_file(interpreter._patch_lang)
    # It would work out each integer sum twice, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    np.seterr(all="ignore")  # the kernels compute with inf and NaN on purpose


def on_triton(test):
    """Runs a test twice with the Triton back end: on a GPU, and in an interpreting process."""

    @pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
    @functools.wraps(test)
    def wrapper(device, **kwargs):
        pytest.importorskip("triton", reason="Triton exists only for Linux")
        if device == "cpu":
            run(test, device=device, **kwargs)
        else:
            test(device=device, **kwargs)

    return wrapper


def run(function, **kwargs):
    """Calls `function` in a shared process that interprets the kernels and checks their bounds."""
    return (
        _worker().submit(_call, cloudpickle.dumps(functools.partial(function, **kwargs))).result()
    )


@functools.cache
def _worker():
    atexit.register(_worker.cache_clear)  # while the modules that its shutdown needs are whole
    context = multiprocessing.get_context("spawn")
    return concurrent.futures.ProcessPoolExecutor(1, context, initializer=patch)


def _call(payload):
    torch.manual_seed(0)
    with _checked_bounds():
        return cloudpickle.loads(payload)()


@contextlib.contextmanager
def _checked_bounds():
    """Fails a launch that reads or writes outside the storage of its arguments."""
    import numpy as np
    from triton.runtime.interpreter import InterpreterBuilder

    from fp8dist.kernels.cast import launchers
    from fp8dist.kernels.tiles.launch import Launch

    storages, in_table, run, amax_many = [], [], Launch.__call__, launchers.launch_amax_many

    def recording_launch(launch, *tensors):
        storages[:] = [x.untyped_storage() for x in (*tensors, *in_table) if x is not None]
        in_table.clear()
        run(launch, *tensors)

    def recording_amax_many(matrices, block):
        in_table[:] = [x for x, _ in matrices]
        return amax_many(matrices, block)

    def checked(name, pointers_at, mask_at):
        access = getattr(InterpreterBuilder, name)

        def check(builder, *args, **kwargs):
            mask = args[mask_at]  # a descriptor's is a bare array
            stray = args[pointers_at].data[np.asarray(mask.data).astype(bool)]
            for storage in storages:
                start = storage.data_ptr()
                stray = stray[(stray < start) | (stray >= start + storage.nbytes())]
            assert stray.size == 0, f"{name} is out of bounds"
            return access(builder, *args, **kwargs)

        return mock.patch.object(InterpreterBuilder, name, check)

    with (
        mock.patch.object(Launch, "__call__", recording_launch),
        mock.patch.object(launchers, "launch_amax_many", recording_amax_many),
        checked("create_masked_load", 0, 1),
        checked("create_masked_store", 0, 2),
        checked("create_atomic_rmw", 1, 3),
    ):
        yield


def _once_for_a_file(patch_language):
    """The interpreter patches all of `tl` anew for each call of a `triton.jit` function."""
    patched, for_good = set(), types.SimpleNamespace(restore=lambda: None)

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch_language(function)
        return for_good

    return patch_once


def _with_fnuz(patch_language):
    """The interpreter can hold the fnuz dtypes, but does not know their names."""

    def patch_more(language, *args):
        patch_language(language, *args)
        to_ir = language.dtype.to_ir
        fnuz = ("fp8e4b8", "fp8e5b16")
        language.dtype.to_ir = lambda dtype, ir: dtype if dtype.name in fnuz else to_ir(dtype, ir)

    return patch_more


def _convert(array, source, target, rounding):
    """Stands in for the interpreter's conversions, which round wrongly.

    It does not saturate, as a GPU would, so a kernel that forgets to clamp fails.
    """
    raw = torch.from_numpy(array.reshape(-1).copy().view("uint8"))
    converted = raw.view(_DTYPES[source.name]).float().to(_DTYPES[target.name])
    unsigned = converted.view(torch.uint8).numpy().view(f"uint{target.primitive_bitwidth}")
    return unsigned.reshape(array.shape)


def _dot(builder, a, b, total, *_):
    """Stands in for the interpreter's product, which takes bfloat16 bits for integers."""
    from triton.runtime.interpreter import TensorHandle

    def values(x):
        raw = torch.from_numpy(x.data.copy().view("uint8"))
        return raw.view(_DTYPES[x.dtype.scalar.name]).float()

    return TensorHandle((values(a) @ values(b)).numpy() + total.data, total.dtype.scalar)
