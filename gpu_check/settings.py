"""Times the plausible settings of the Triton matmul and of the gated kernels, and names the best.

    python -m gpu_check settings

Each setting must give the result of the default, which comes first.
"""

import contextlib
import functools
import os
import sys
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves
from triton.runtime.errors import OutOfResources

from benchmarks.experts import Layer, Sizes
from benchmarks.phantom import process
from fp8dist import convert_to_float8_training
from fp8dist.config import named_recipe
from fp8dist.diagnostics.bench import time_in_turns
from fp8dist.diagnostics.device import find_device, quiet_emulation
from fp8dist.kernels import backend, hardware, producers
from fp8dist.kernels.matmul import launchers as matmul
from fp8dist.kernels.matmul.launchers import Settings
from fp8dist.kernels.producers import launchers as gated
from fp8dist.kernels.tiles.launch import Launch
from gpu_check.turns import building, timing

MATMUL = [
    matmul.POINTERS,
    matmul.HOPPER,
    matmul.HOPPER._replace(programs=None),
    matmul.HOPPER._replace(tma=False),
    matmul.BLACKWELL,
    matmul.BLACKWELL._replace(programs=None),
    Settings(stages=4, tma=True, programs=1),
    Settings((128, 256), stages=4, tma=True, halves=True, programs=1),
    Settings((128, 256), stages=4, tma=True, halves=True),
    Settings((64, 128), warps=4, stages=4, tma=True),
    Settings((64, 128), warps=4, stages=3),
]
# The least rows of a tile, the values that a thread holds, and a cap on its registers.
GATED = [
    (32, 16, None),
    (32, 32, None),
    (64, 32, None),
    (64, 16, None),
    (32, 32, 128),
    (64, 32, 128),
    (32, 32, 64),
    (64, 64, None),
]


def time_matmul(recipe, sizes, device, count=None):
    """On the operands that an expert layer gives it in a forward and backward."""
    sizes, device = Sizes(*sizes), find_device(device)
    support = hardware.support(device)
    default = matmul.default_settings(support)
    others = [each for each in MATMUL if each != default and (support.has_tma or not each.tma)]
    with _on_triton(device):
        with building(), quiet_emulation():
            calls = _matmuls_of_a_layer(recipe, sizes, device)
        choices = [functools.partial(_matmul_setting, each) for each in [default, *others][:count]]
        best, seconds = _race(calls, choices, device)
    work = 2 * sizes.tokens * sizes.choices * sum(_weights_of_an_expert(call) for call in calls)
    print(f"The best reaches {work / seconds / 1e12:.0f} TFLOP/s in {len(calls)} matmuls.")
    if best:
        print(f"Have default_settings in fp8dist/kernels/matmul/launchers.py return {best}.")


def time_gated(recipe, shape, device, count=None):
    """With the casts that the layers on either side of a fused activation ask for."""
    config, device = named_recipe(recipe), find_device(device)
    casts = config._casts
    inputs = (casts.input, casts.input_for_grad_weight)[: 2 - config.requantize_for_backward]
    of_output = producers.Wanted(inputs, float8_only=True)
    grads = casts.grad_output, casts.grad_output_for_grad_weight
    of_grads = (producers.Wanted(grads, float8_only=True),) * 2
    keep = producers.kept_format(casts.input.format.dtype)
    choices = [functools.partial(_gated_setting, each) for each in [None, *GATED][:count]]
    with _on_triton(device):
        with building():
            gate, up, grad = torch.randn(3, *shape, dtype=torch.bfloat16, device=device)
            forward = functools.partial(producers.gated, gate, up, "silu", of_output, keep)
            _, *kept = forward()
        backward = functools.partial(producers.gated_backward, grad, *kept, "silu", of_grads)
        for plan, call in (("_plan_gated", forward), ("_plan_gated_backward", backward)):
            print(f"{call.func.__name__}:")
            best, _ = _race([call], choices, device)
            if best:
                print(f"Have {plan} in fp8dist/kernels/producers/launchers.py use {best}.")


def _race(calls, choices, device):
    """Prints each choice's time for all `calls`. Returns the best's name, or `None` if that is the
    default, and its seconds. A choice is a context that yields a list, which then holds its name.
    """
    fitting, wrong, expected = {}, [], None
    for choice in choices:
        with building():
            try:
                with choice() as names:
                    found = [_tensors(call()) for call in calls]
            except OutOfResources:
                if expected is None:
                    raise
                print(f"  does not fit: {names[-1]}")
                continue
            fitting.setdefault(names[-1], choice)  # where blocks fix the tile, some are the same
            if expected is None:
                expected = found
            elif not _agree(found, expected) and _computes(device):
                wrong.append(names[-1])
    seconds = dict.fromkeys(fitting, 0.0)
    with timing():
        for name in [*fitting, *reversed(fitting)]:  # so that a drifting clock rate hits all
            with fitting[name]():
                seconds[name] += sum(time_in_turns(dict(enumerate(calls)), device, 1).values()) / 2
    default = next(iter(fitting))
    for name, time in seconds.items():
        verdict = "WRONG, " if name in wrong else ""
        print(f"  {verdict}{time * 1e3:.3f} ms, {seconds[default] / time:.2f} times: {name}")
    if wrong:
        sys.exit(f"The results of these differ from the default's: {'; '.join(wrong)}.")
    if not _computes(device):
        print("No kernel has run, so nothing was compared, and the times mean nothing.")
    best = min(seconds, key=seconds.get)
    if best == default:
        print("The default is the best.")
    return None if best == default else best, seconds[best]


def _tensors(results):
    return [x for x in tree_leaves(results) if isinstance(x, torch.Tensor)]


def _agree(found, expected):
    """Within one rounding. What was found is then spoiled, since the next setting gets its memory,
    where a tile that it failed to write would look right.
    """
    agree = True
    for x, y in zip(_tensors(found), _tensors(expected), strict=True):
        rounds = y.is_floating_point() and y.dtype != torch.float8_e8m0fnu
        size = y.float().abs()
        bound = torch.finfo(y.dtype).eps * size + 2**-16 * size.max() if rounds else 0
        agree &= bool(((x.float() - y.float()).abs() <= bound).all())
    for x in _tensors(found):
        x.untyped_storage().fill_(0xFF)
    return agree


@contextlib.contextmanager
def _matmul_setting(settings):
    with mock.patch.object(matmul, "default_settings", return_value=settings):
        yield [str(settings)]


@contextlib.contextmanager
def _gated_setting(setting):
    names, square = [], gated._square

    def tile(results, **default):
        return square(results, rows=setting[0]) if setting else square(results, **default)

    def launch(*arguments, warps, registers=None):
        rows, cols = arguments[-2:]
        if setting:
            warps = min(rows * cols // (32 * setting[1]), 1024 // (64 if torch.version.hip else 32))
            registers = None if torch.version.hip or setting[2] is None else setting[2]
            registers = registers and min(registers, 2048 // warps)  # or not even one would fit
        names.append(f"a tile of {rows}×{cols}, warps={warps}, registers={registers}")
        return Launch(*arguments, warps=warps, registers=registers)

    plans = {
        name: functools.cache(getattr(gated, name).__wrapped__)
        for name in ("_plan_gated", "_plan_gated_backward")
    }
    with mock.patch.multiple(gated, _square=tile, Launch=launch, **plans):
        yield names


def _matmuls_of_a_layer(recipe, sizes, device):
    with device:
        layer, x = Layer(sizes), torch.randn(sizes.tokens, sizes.width, dtype=torch.bfloat16)
    convert_to_float8_training(layer, config=recipe, experts=True)
    multiply = matmul.multiply
    with mock.patch.object(matmul, "multiply", wraps=multiply) as spy:
        torch.autograd.grad(layer(x.requires_grad_()), [x, *layer.parameters()], x.detach())
    return [functools.partial(multiply, *call.args, **call.kwargs) for call in spy.call_args_list]


def _weights_of_an_expert(call):
    a, b = call.args[:2]
    return b.shape[-2] * (b.shape[-1] if b.ndim == 3 else a.shape[0])


def _computes(device):
    if device.type == "cpu":
        return os.environ.get("TRITON_INTERPRET") == "1"
    return not process.is_loaded()


@contextlib.contextmanager
def _on_triton(device):
    """A CPU rehearses with kernels that do nothing, unless it interprets them."""
    with contextlib.ExitStack() as stack:
        if device.type == "cpu":
            stack.enter_context(mock.patch.object(backend, "uses_triton", return_value=True))
            if not _computes(device):
                stack.enter_context(mock.patch.object(Launch, "__call__"))
        yield
