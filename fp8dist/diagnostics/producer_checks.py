"""The doctor's checks of fused norms and gated activations."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.functional import vjp

from fp8dist.config import Float8LinearConfig
from fp8dist.config.casts import native_dtype
from fp8dist.diagnostics.compare import compare_bits, compare_values, moved_to, sample_matrix
from fp8dist.kernels import Format, Target, producers
from fp8dist.kernels.cast import reference


def check_norms(configs: Sequence[Float8LinearConfig], device: torch.device) -> None:
    """A fused norm and its gradients agree with float64, and its casts with the reference."""
    x, grad, weight = (sample_matrix(rows, 300).bfloat16() for rows in (35, 36, 1))
    grad, weight, norm = grad[1:], weight[0], producers.Norm(1e-5, 1, torch.bfloat16)

    def exact(x: Tensor, weight: Tensor) -> Tensor:
        return F.rms_norm(x, weight.shape, 1 + weight, norm.eps)

    for config in configs:
        wanted = _wanted([config._casts.input], device)
        y, factor, kept = producers.rms_norm(x.to(device), weight.to(device), norm, wanted, _kept())
        _check_result(y, exact(x.double(), weight.double()))
    assert kept is not None
    compare_bits("kept bytes", kept.data, reference.quantize(x, [Target(_kept())], (0, 0))[0].data)
    # With the factor of the kept values, so that the formula has an exact gradient to compare with.
    rounded = reference.dequantize(moved_to(kept, "cpu")).double()
    factor = (rounded.square().mean(1, keepdim=True) + norm.eps).rsqrt().to(factor)
    grads = producers.rms_norm_backward(
        grad.to(device), kept, factor, weight.to(device), 1, x.dtype
    )
    _, expected = vjp(exact, (rounded, weight.double()), grad.double())
    for actual, wanted_grad in zip(grads, expected, strict=True):
        _check_result(producers.Result(actual, [], {}), wanted_grad)


def check_gates(configs: Sequence[Float8LinearConfig], device: torch.device) -> None:
    """As `check_norms`. The recipes take turns at the activations."""
    gate, up, grad = sample_matrix(35, 3 * 300).bfloat16().chunk(3, dim=1)
    for config, name in zip(configs, itertools.cycle(producers.ACTIVATIONS), strict=False):

        def exact(gate: Tensor, up: Tensor, name: producers.Activation = name) -> Tensor:
            return producers.ACTIVATIONS[name](gate) * up

        casts = config._casts
        wanted = _wanted([casts.input], device)
        y, z, u = producers.gated(gate.to(device), up.to(device), name, wanted, _kept())
        _check_result(y, exact(gate.double(), up.double()))
        assert z is not None and u is not None  # noqa: PT018
        wanted = _wanted([casts.grad_output, casts.grad_output_for_grad_weight], device)
        grads = producers.gated_backward(grad.to(device), z, u, name, (wanted, wanted))
        rounded = tuple(reference.dequantize(moved_to(q, "cpu")).double() for q in (z, u))
        for actual, expected in zip(grads, vjp(exact, rounded, grad.double())[1], strict=True):
            _check_result(actual, expected)


def _check_result(result: producers.Result, exact: Tensor) -> None:
    assert result.values is not None
    values = result.values.cpu()
    slack = 2.0**-16 * exact.abs().amax(-1, keepdim=True)
    compare_values("values", values, exact, torch.finfo(values.dtype).eps * exact.abs() + slack)
    for target, cast in result.casts:
        amax = None if target.amax is None else target.amax.cpu()
        (expected,) = reference.quantize(values, [target._replace(amax=amax)], (0, 0))
        compare_bits("scales", cast.scale, expected.scale)
        compare_bits("bytes", cast.data, expected.data)
    for block, found in result.amaxes.items():
        compare_bits("amaxes", found, reference.amax(values, block, (0, 0)))


def _wanted(targets: Sequence[Target | None], device: torch.device) -> producers.Wanted:
    """Delayed casts get a history."""
    history = torch.ones(1, 1, device=device)
    casts = [t._replace(amax=history) if t.format.observe else t for t in targets if t is not None]
    return producers.Wanted(tuple(casts))


def _kept() -> Format:
    return producers.kept_format(native_dtype("e4m3"))
