"""What defines the casts of the recipe `nvfp4`: its rounding, its rotation and its noise."""

import ml_dtypes
import pytest
import torch
from torchao.prototype.moe_training.nvfp4_training.hadamard_utils import get_rht_matrix
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

from fp8dist import kernels
from fp8dist.kernels.cast.nvfp4 import custom_ops, reference
from fp8dist.kernels.quantized import Position
from tests.helpers import assert_identical
from tests.kernels.cases import every_bfloat16, matrix
from tests.kernels.test_nvfp4_casts import GRADIENT, INPUT, STACKED, UNROTATED, given

SIGNS = tuple(1 - 2 * (reference.NEGATED >> at & 1) for at in range(16))


def unscaled(x, target):
    """The cast of `x` under scales of 1."""
    (rows, cols), one = target.format.block, torch.ones(1, 1)
    amax = 6 * one.expand(len(x) // rows, x.shape[1] // cols)
    return kernels.quantize(x, [target._replace(amax=amax, outer_amax=2688 * one)])[0]


def correlation(a, b):
    return torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1].abs().item()


def test_every_bfloat16_gets_the_code_of_ml_dtypes():
    x = every_bfloat16().float().nan_to_num(0.0).view(-1, 256)
    codes = torch.from_numpy(x.numpy().astype(ml_dtypes.float4_e2m1fn).view("uint8"))
    assert_identical(unscaled(x, INPUT[0]).data, codes[:, ::2] | codes[:, 1::2] << 4)


def test_the_rotation_is_orthogonal_and_torchaos_for_our_signs():
    rotation = reference.rotate(torch.eye(16))
    assert_identical(rotation.t(), get_rht_matrix(SIGNS, "cpu", torch.bfloat16, 16))
    assert_identical(rotation.t().float() @ rotation.float(), torch.eye(16))
    # Whole numbers this small stay exact, also where the rows are padded.
    a, b = torch.randint(-8, 8, (2, 37, 5)).float()
    assert_identical(reference.rotate(a).float().t() @ reference.rotate(b).float(), a.t() @ b)
    # Neither an outlier nor what all tokens share ends up on one token.
    assert rotation.abs().eq(0.25).all()
    assert reference.rotate(torch.ones(16, 1)).abs().eq(1).all()


def test_a_rotated_cast_has_torchaos_bytes():
    x = matrix(96, 48, torch.bfloat16)
    rotation = get_rht_matrix(SIGNS, "cpu", torch.float64, 16)
    product = (x.t().reshape(-1, 16).double() @ rotation).view(48, 96).float().bfloat16()
    outer = per_tensor_amax_to_scale(product.abs().max())
    scale, data = nvfp4_quantize(product, 16, outer)
    q = kernels.quantize(x, INPUT[1:])[0].t()
    assert_identical([q.data, q.scale.float(), q.outer], [data, scale.float(), outer.view(1, 1)])


@pytest.mark.parametrize("target", UNROTATED, ids=["along rows", "along columns"])
def test_the_noise_is_unbiased_between_any_two_values(target):
    steps = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    below, gap = steps[:-1].repeat(4), steps.diff().repeat(4)
    way = torch.tensor([0, 0.03, 0.5, 0.9]).repeat_interleave(7)
    sign = torch.tensor([1, -1]).repeat(14)
    x = (sign * (below + way * gap)).repeat_interleave(64)[:, None].expand(-1, 256)
    ups = kernels.dequantize(unscaled(x, target)).view(28, -1) * sign[:, None] - below[:, None]
    ups /= gap[:, None]
    assert ((ups == 0) | (ups == 1)).all()
    assert ((ups.mean(1) - way).abs() <= 4 * (way * (1 - way) / ups.shape[1]).sqrt()).all()


def test_the_noise_is_independent_between_neighbours_and_between_casts():
    x = torch.full((512, 512), 0.25)  # so that each value is a coin
    by_rows, by_cols = (kernels.dequantize(unscaled(x, target)) for target in UNROTATED)
    elsewhere = UNROTATED[0]._replace(position=Position(first_column=512))
    others = [by_cols, by_rows.t(), kernels.dequantize(unscaled(x, elsewhere))]
    shifts = [(0, 1), (1, 0), (1, 1), (1, -1), (0, 2), (2, 0), (0, 16), (16, 0), (0, 256), (256, 0)]
    others += [by_rows.roll(shift, (0, 1)) for shift in shifts]
    # Four deviations. A pair of a transpose or of a half turn is counted twice.
    assert max(correlation(by_rows, other) for other in others) < 4 * (2 / x.numel()) ** 0.5
    # The errors of a sum along either dim grow as those of independent terms do.
    for dim in (0, 1):
        assert by_rows.sum(dim).std().item() == pytest.approx(0.25 * 512**0.5, 0.15)


@pytest.mark.parametrize("target", UNROTATED)
def test_any_two_values_of_a_block_round_independently(target):
    x = torch.full((16384, 16), 0.25)
    x = x if target.dim == 1 else x.t()
    one = torch.ones(1, 1)
    known = target._replace(
        amax=6 * kernels.amax(x * 4, target.format.block, (0, 0)), outer_amax=2688 * one
    )
    values = kernels.dequantize(reference.cast(x, known, (0, 0)))
    values = values if target.dim == 1 else values.t()
    assert (values.t().corrcoef() - torch.eye(16)).abs().max() < 0.035  # 4.5 standard errors


def test_a_power_of_two_keeps_the_noise_and_another_factor_draws_it_anew():
    x = matrix(128, 128, torch.bfloat16).float()
    casts = kernels.quantize(x, GRADIENT)
    for factor in (2.0**-20, 2.0**16):
        for q, scaled in zip(casts, kernels.quantize(x * factor, GRADIENT), strict=True):
            assert_identical([scaled.data, scaled.scale.float()], [q.data, q.scale.float()])
            assert_identical(scaled.outer, q.outer * factor)
    x = torch.randn(128, 128)
    errors = [kernels.dequantize(kernels.quantize(x * f, GRADIENT)[0]) / f - x for f in (1, 1.25)]
    assert correlation(*errors) < 0.05


def test_a_part_draws_the_noise_of_its_place_in_the_whole():
    x, outer = matrix(64, 96), torch.full((1, 1), 100.0)
    position = Position(torch.arange(16, 48, dtype=torch.int32), 32)
    parts = kernels.quantize(x[16:48, 32:], given(GRADIENT, outer_amax=outer, position=position))
    for part, whole in zip(
        parts, kernels.quantize(x, given(GRADIENT, outer_amax=outer)), strict=True
    ):
        assert_identical(kernels.dequantize(part), kernels.dequantize(whole)[16:48, 32:])


def test_the_ops_pass_opcheck():
    x, index = matrix(21, 35, torch.bfloat16), torch.randint(-1, 21, (32,))
    position = Position(torch.arange(32, dtype=torch.int32), 7)
    for source, rows, targets in [
        (x, None, INPUT),
        (x, index, given(GRADIENT, outer_amax=torch.ones(32, 1), position=position)),
        (x.view(3, 7, 35), None, STACKED),
    ]:
        arguments = source, rows, *custom_ops._split(targets), [0] * source.ndim
        torch.library.opcheck(torch.ops.fp8dist.cast_nvfp4.default, arguments)
    for arguments in [(x, None, None), (x, index, 16)]:
        torch.library.opcheck(torch.ops.fp8dist.amax_with_rotated.default, arguments)
