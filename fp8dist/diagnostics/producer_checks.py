"""The doctor's checks of the kernels that stand between the float8 layers."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.functional import vjp

from fp8dist.config import Float8LinearConfig
from fp8dist.config.casts import native_dtype
from fp8dist.diagnostics.compare import compare_bits, compare_values, moved_to, sample_matrix
from fp8dist.kernels import Format, Target, combine, loss, producers, rope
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
    saved = kept, factor, weight.to(device), 1, x.dtype
    x_grad, weight_grad = producers.rms_norm_backward(grad.to(device), *saved)
    _, expected = vjp(exact, (rounded, weight.double()), grad.double())
    _check_result(x_grad, expected[0])
    _check_values(weight_grad, expected[1])

    # With its sums and amaxes, it gives the bits of PyTorch's own additions.
    terms, residual = [each.to(device) for each in (grad, x, grad.flip(0))], x.flip(0).to(device)
    around = producers.Around(tuple(terms[1:]), None, residual, ((1, None), (None, 1)))
    together, _ = producers.rms_norm_backward(terms[0], *saved, around)
    apart, _ = producers.rms_norm_backward(terms[0] + terms[1] + terms[2], *saved)
    assert apart.values is not None
    _check_result(together, (apart.values + residual).cpu().double())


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
        wanted = wanted._replace(float8_only=True)  # which may take two passes
        alone = producers.gated_backward(grad.to(device), z, u, name, (wanted, wanted))
        for actual, whole in zip(alone, grads, strict=True):
            _check_casts(actual, whole.values)


def check_rotations(device: torch.device) -> None:
    """The rotary embedding gives the reference's bits, alone and within a norm."""
    x, (cos, sin) = sample_matrix(42, 128).bfloat16(), sample_matrix(14, 96).bfloat16().chunk(2)
    for neighbours, backward in ((False, False), (False, True), (True, False)):
        rotation = rope.Rotation(cos, sin, 3, neighbours)
        expected = rope.reference.rotate(x, rotation, x.dtype, backward)
        rotation = rotation._replace(cos=cos.to(device), sin=sin.to(device))
        actual = rope.rotate(x.to(device), rotation, x.dtype, backward=backward)
        compare_bits("rotated values", actual, expected)
    x, norm, nothing = x.to(device), producers.Norm(1e-5, 0, x.dtype), producers.Wanted()
    normed, factor, _ = producers.rms_norm(x, None, norm, nothing, None)
    both, _, _ = producers.rms_norm(x, None, norm, nothing, None, rotation)
    assert normed.values is not None
    _check_result(both, rope.rotate(normed.values, rotation, x.dtype).cpu().double())
    grad, saved = x.flip(0), (x, factor, None, 0, x.dtype)
    both, _ = producers.rms_norm_backward(grad, *saved, producers.Around(rotation=rotation))
    grad = rope.rotate(grad, rotation, x.dtype, backward=True)
    apart, _ = producers.rms_norm_backward(grad, *saved)
    assert apart.values is not None
    _check_result(both, apart.values.cpu().double())


def check_loss(device: torch.device) -> None:
    """The cross-entropy of capped logits, and the head's gradient, agree with float64."""
    logits, targets = sample_matrix(16, 5008).bfloat16(), torch.arange(16) * 333
    squash, factors = loss.Squash(1 / 8, 8.0), torch.linspace(0, 1, 16)

    def exact(logits: Tensor) -> Tensor:
        return F.cross_entropy(8 * (logits / 8).tanh(), targets, reduction="none")

    losses, (expected,) = vjp(exact, (logits.double(),), factors.double())
    inputs = logits.to(device), targets.to(device)
    totals, picked = loss.statistics(*inputs, squash)
    _check_values(totals - picked, losses)
    grad = loss.gradient(*inputs, totals, factors.to(device), squash, in_place=True)
    _check_values(grad, expected)
    rows = grad[:, :64].contiguous()
    total = loss.add_product(loss.add_product(None, grad.t(), rows), grad.t(), rows)
    _check_values(total.bfloat16(), 2 * grad.t().cpu().double() @ rows.cpu().double())


def check_combine(device: torch.device) -> None:
    """The weighted sum of experts' outputs and its gradients agree with float64."""
    rows, grad = (sample_matrix(count, 300).bfloat16() for count in (34, 7))
    index, weights = torch.arange(-1, 34).flip(0).view(5, 7).t(), sample_matrix(7, 5)

    def exact(rows: Tensor, weights: Tensor) -> Tensor:
        return (rows[index] * (weights * (index >= 0))[..., None]).sum(1)

    y, grads = vjp(exact, (rows.double(), weights.double()), grad.double())
    inputs = rows.to(device), index.to(device), weights.to(device)
    _check_values(combine.combine(*inputs, rows.dtype), y)
    actual = combine.combine_backward(grad.to(device), *inputs)
    for pair in zip(actual, grads, strict=True):
        _check_values(*pair)


def _check_result(result: producers.Result, exact: Tensor) -> None:
    _check_values(result.values, exact)
    _check_casts(result, result.values)


def _check_values(values: Tensor | None, exact: Tensor) -> None:
    assert values is not None
    values = values.cpu()
    slack = 2.0**-16 * exact.abs().amax(-1, keepdim=True)
    compare_values("values", values, exact, torch.finfo(values.dtype).eps * exact.abs() + slack)


def _check_casts(result: producers.Result, values: Tensor | None) -> None:
    assert values is not None
    values = values.cpu()
    for target, cast in result.casts:
        amax = None if target.amax is None else target.amax.cpu()
        (expected,) = reference.quantize(values, [target._replace(amax=amax)], (0, 0))
        compare_bits("scales", cast.scale, expected.scale)
        compare_bits("bytes", cast.data, expected.data)
    for block, found in result.amaxes.items():
        compare_bits("amaxes", found, reference.amax(values, block, (0, 0)))


def _wanted(targets: Sequence[Target | None], device: torch.device) -> producers.Wanted:
    """Delayed casts get a history. Four-bit ones are left out, since no producer makes them."""
    history = torch.ones(1, 1, device=device)
    casts = [t for t in targets if t is not None and t.format.outer_block is None]
    casts = [t._replace(amax=history) if t.format.observe else t for t in casts]
    return producers.Wanted(tuple(casts))


def _kept() -> Format:
    return producers.kept_format(native_dtype("e4m3"))
