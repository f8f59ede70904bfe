"""Which matmul kernels a layer really issues on each card, as docs/kernels.md has it."""

import contextlib
import itertools
import re
import subprocess
from unittest import mock

import pytest
import torch

from benchmarks.phantom import device
from fp8dist import Float8Linear, compat, kernels
from fp8dist.config import named_recipe, recipe_names
from fp8dist.diagnostics.device import grouped_path, matmul_path, quiet_emulation
from fp8dist.kernels import Groups, Quantized
from fp8dist.kernels.tiles.launch import Launch
from tests.cuda import cards
from tests.helpers import sampled
from tests.kernels.test_grouped import layer_and_batch, results

BF16 = {"device": "cuda", "dtype": torch.bfloat16}
ROWWISE_FORWARD_ON_89 = "T" if torch.__version__ < "2.12" else "C"
# A letter for each matmul: float8 or four bits by cuBLASLt (L), by CUTLASS (C) or by Triton (T),
# and bfloat16 by cuBLAS (b), by CUTLASS (c) or, for experts, by Triton too: t where that follows
# the decoding of four bits. A dense layer computes y, dx and dW.
DENSE = {
    "tensorwise": {89: "LLL", 90: "LLL", 100: "LLL", 120: "LLL"},
    "delayed": {89: "LLL", 90: "LLL", 100: "LLL", 120: "LLL"},
    "rowwise": {89: f"{ROWWISE_FORWARD_ON_89}TT", 90: "LLL", 100: "CCC", 120: "CCC"},
    "rowwise_with_gw_hp": {89: f"{ROWWISE_FORWARD_ON_89}Tb", 90: "LLb", 100: "CCb", 120: "CCb"},
    "blockwise": {89: "TTT", 90: "LLL", 100: "TTT", 120: "TTT"},
    "mxfp8": {89: "bbb", 90: "bbb", 100: "LLL", 120: "LLL"},
    "nvfp4": {89: "bbb", 90: "bbb", 100: "LLL", 120: "LLL"},
}
# Small experts compute y of both weights, and then dx and dW of each.
EXPERTS = {
    "tensorwise": {89: "TTTTTT", 90: "CCTTTT", 100: "TTTTTT", 120: "TTTTTT"},
    "delayed": {89: "TTTTTT", 90: "CCTTTT", 100: "TTTTTT", 120: "TTTTTT"},
    "rowwise": {89: "TTTTTT", 90: "CCTTTT", 100: "TTTTTT", 120: "TTTTTT"},
    "rowwise_with_gw_hp": {89: "TTTTTT", 90: "CCTcTc", 100: "TTTcTc", 120: "TTTTTT"},
    "blockwise": {89: "TTTTTT", 90: "TTTTTT", 100: "TTTTTT", 120: "TTTTTT"},
    "mxfp8": {89: "TTTTTT", 90: "TTTTTT", 100: "CCCCCC", 120: "TTTTTT"},
    "nvfp4": {89: "tttttt", 90: "tttttt", 100: "CCCCCC", 120: "TTTTTT"},
}
SPILLING_TILE = (128, 256, 64)


def matmuls_of(step):
    with device.recording() as issued, quiet_emulation():
        step()
    letters = ""
    for before, event in itertools.pairwise([None, *issued]):
        if event.is_cutlass:
            letters += "C" if "e4m3" in event.name else "c"
        elif event.kind == "cublas":
            letters += "L" if event.name == "cublasLtMatmul" else "b"
        elif event == ("triton", "matmul"):
            letters += "t" if before == ("triton", "decode") else "T"
    return letters


def dense(recipe, wrap=lambda layer: layer):
    layer = wrap(Float8Linear(256, 512, bias=False, config=recipe, **BF16))
    x = torch.empty(384, 256, requires_grad=True, **BF16)
    return matmuls_of(lambda: layer(x).backward(torch.empty(384, 512, **BF16)))


def experts(recipe, wrap=lambda layer: layer, sizes=(256, 256)):
    layer, batch = layer_and_batch(recipe, "cuda", sizes=sizes, tokens=192)
    return matmuls_of(lambda: results(wrap(layer), batch))


def in_words(letters):
    ways = {"L": "native", "C": "native", "T": "Triton"}
    return {ways[letter] for letter in letters if letter in ways} or {"emulated"}


def without_casts():
    """Building an expert layer's other kernels would take a third of the time."""
    launch = Launch.__call__

    def launch_matmul(self, *tensors):
        if self.kernel.fn.__name__ in ("matmul", "decode"):
            launch(self, *tensors)

    return mock.patch.object(Launch, "__call__", launch_matmul)


@pytest.mark.parametrize("sm", [89, 90, 100, 120])
@pytest.mark.parametrize("expert_casts", sampled([False, True], False))
def test_each_recipe_issues_its_matmuls_and_the_doctor_names_them(sm, expert_casts):
    def work():
        found, card = {}, torch.device("cuda", 0)
        for recipe in recipe_names():
            config = named_recipe(recipe)
            paths = matmul_path(config, card), grouped_path(config, card, [256])
            with contextlib.nullcontext() if expert_casts else without_casts():
                grouped = experts(recipe)
            found[recipe] = dense(recipe), grouped, [set(p.split("+")) for p in paths]
        return found

    expected = {recipe: (DENSE[recipe][sm], EXPERTS[recipe][sm]) for recipe in recipe_names()}
    assert cards.run(work, sm=sm) == {
        recipe: (*letters, [*map(in_words, letters)]) for recipe, letters in expected.items()
    }


@pytest.mark.exhaustive
def test_large_experts_keep_pytorchs_kernel_on_sm_90():
    assert cards.run(experts, "rowwise", sizes=(2048, 2048)) == "CCCCCC"


@pytest.mark.exhaustive
@pytest.mark.parametrize(("sm", "layer"), [(89, dense), (90, experts)])
def test_inductor_avoids_the_same_kernels(sm, layer):
    def compiled(module):
        return torch.compile(module, fullgraph=True, dynamic=layer is dense)

    expected = (DENSE if layer is dense else EXPERTS)["rowwise"][sm]
    assert cards.run(layer, "rowwise", compiled, sm=sm) == expected


def test_on_sm_89_the_kernel_that_can_hang_is_not_issued_without_triton_either():
    def work():
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("FP8DIST_BACKEND", "reference")
            return dense("rowwise")

    assert cards.run(work, sm=89) == DENSE["rowwise"][89].replace("T", "L")


def cutlass_kernels_of(call, *args, **options):
    with device.recording() as issued:
        call(*args, **options)
    return [event.name for event in issued if event.is_cutlass]


def tile(mangled):
    name = subprocess.check_output(["c++filt", "--no-recurse-limit", mangled], text=True)
    sizes = re.search(r"tuple<cute::C<(\d\d+)>, cute::C<(\d\d+)>, cute::C<(\d\d+)>", name)
    return tuple(map(int, sizes.groups()))


@pytest.mark.parametrize("dims", [(1, 1), (0, 0)], ids=["along rows", "along K"])
def test_triton_runs_just_where_pytorch_would_take_the_grouped_tile_that_spills(dims):
    """The sizes lie on either side of PyTorch's thresholds, which a release may move."""

    def work():
        def empty(*shape, dtype=torch.float32):
            return torch.empty(shape, dtype=dtype, device="cuda")

        count, e4m3, found = 8, torch.float8_e4m3fn, []
        for m, n, k in itertools.product([128, 144, 2032, 2048], repeat=3):
            rows = count * (m if dims == (1, 1) else k)
            groups = Groups(empty(count, dtype=torch.int32), empty(rows // 128, dtype=torch.long))
            if dims == (1, 1):
                x, y = empty(rows, k, dtype=e4m3), empty(count, n, k, dtype=e4m3)
                scales = empty(rows), empty(count, n)
                a = Quantized(x, empty(rows, 1), (1, None), (0, 0))
                b = Quantized(y, empty(count, n, 1), (1, 1, None), (0, 0, 0))
            else:
                x, y = empty(m, rows, dtype=e4m3), empty(n, rows, dtype=e4m3)
                scales = empty(count * m), empty(count * n)
                a, b = (
                    Quantized(q.t(), empty(rows // 128, len(q)), (128, 1), (0, 0)) for q in (x, y)
                )
            (theirs,) = cutlass_kernels_of(
                compat.scaled_grouped_mm, x, y.mT, *scales, groups.ends, False
            )
            options = {"dims": dims, "scales_span_groups": dims == (0, 0)}
            ours = cutlass_kernels_of(kernels.grouped_mm, a, b, groups, torch.bfloat16, **options)
            found.append(((m, n, k), theirs, ours))
        return found

    found = cards.run(work)
    tiles = {name: tile(name) for name in {theirs for _, theirs, _ in found}}
    assert set(tiles.values()) == {(64, 128, 128), SPILLING_TILE, (128, 128, 128)}
    for sizes, theirs, ours in found:
        assert ours == ([] if tiles[theirs] == SPILLING_TILE else [theirs]), sizes
