"""What an expert layer launches, and the machine code of those kernels."""

import re
from collections import Counter
from unittest import mock

import pytest
import torch

from fp8dist import Float8Linear, convert_to_float8_training, kernels
from fp8dist.config import recipe_names
from fp8dist.kernels import Rows, copy, hardware
from fp8dist.kernels.quantized import NVFP4
from tests.helpers import sampled
from tests.kernels import cublas
from tests.kernels.cases import target
from tests.kernels.test_expert_casts import stacked
from tests.kernels.test_grouped import H100, L40, layer_and_batch, problem, results

triton = pytest.importorskip("triton", reason="Triton exists only for Linux")
from benchmarks import experts  # noqa: E402
from benchmarks.kernels import second_step  # noqa: E402
from fp8dist.kernels.tiles.launch import Launch  # noqa: E402
from tests.kernels import builds  # noqa: E402

META = {"device": "meta", "dtype": torch.bfloat16}
# The instruction of the float8 tensor cores, and the shared memory that one program may use.
GPUS = {
    "sm_89": (r"mma\.sync\S+\.e\dm\d\.e4m3", 99 * 1024),
    "sm_90": (r"wgmma\.mma_async\S+\.e\dm\d\.e4m3", 227 * 1024),
    "sm_100": (r"tcgen05\.mma\S+f8f6f4", 227 * 1024),
    "sm_120": (r"mma\.sync\S+\.e\dm\d\.e4m3", 99 * 1024),
    "gfx942": (r"v_mfma_f32_\w+_(fp8|bf8)_(fp8|bf8)", 64 * 1024),
}

IN_BF16_ON_HOPPER = ("rowwise_with_gw_hp", "mxfp8", "nvfp4")


def support_of(gpu):
    if gpu == "gfx942":
        return hardware.amd_support(gpu, (7, 0))
    pytorch = None if gpu == "sm_120" else (2, 12)  # there, TMA depends on the Triton that builds
    return hardware.nvidia_support(divmod(int(gpu.removeprefix("sm_")), 10), (12, 8), pytorch)


def matmuls_built(gpu, step, support=H100):
    with builds.building_for(gpu) as built, cublas.checking(support._replace(grouped_kinds=())):
        build = Launch.__call__

        def build_matmuls(launch, *tensors):
            if launch.kernel.fn.__name__ == "matmul":
                build(launch, *tensors)

        with mock.patch.object(Launch, "__call__", build_matmuls):
            step()
    assert built
    return set(built)


def assert_on_tensor_cores(kernel, gpu, *, or_bf16=False):
    is_unaligned = or_bf16 and "descriptor_load" not in kernel.asm["ttir"]  # as in a bf16 dW
    instruction, shared = GPUS[gpu]
    code = kernel.asm["amdgcn" if gpu == "gfx942" else "ptx"]
    assert re.search(instruction, code) or (or_bf16 and re.search(r"mma\S+bf16\.bf16", code))
    assert kernel.metadata.shared <= shared
    assert gpu == "gfx942" or not {"LDL", "STL"} & set(builds.matmul_loop(kernel))  # no spills
    if support_of(gpu).has_tma and not is_unaligned:
        assert builds.matmul_loop(kernel)["UTMALDG"]
        assert kernel.metadata.global_scratch_size == 0  # which would need Triton's allocator
    elif gpu != "gfx942":
        assert "cp.async.cg" in code  # loads of 128 bits, which run ahead of the matmul
    if gpu == "sm_90":
        assert builds.resources(kernel)["STACK"] == 0
        assert "st.global.v4.b32" in code


@pytest.mark.parametrize("recipe", sampled(recipe_names(), "blockwise"))
def test_hopper_multiplies_with_wgmma_and_no_spills(recipe):
    layer, batch = layer_and_batch(recipe, "meta", sizes=(256, 256))
    for kernel in matmuls_built("sm_90", lambda: results(layer, batch)):
        assert_on_tensor_cores(kernel, "sm_90", or_bf16=recipe in IN_BF16_ON_HOPPER)
        if recipe in ("blockwise", "tensorwise"):
            assert builds.programs_on_an_sm(kernel) == 2  # one scales while the other multiplies
            assert not builds.matmul_loop(kernel)["LDG"]  # the scales are loaded steps ahead


@pytest.mark.exhaustive
@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise"])
@pytest.mark.parametrize("gpu", ["sm_89", "sm_100", "sm_120", "gfx942"])
def test_other_gpus_multiply_in_float8(gpu, recipe):
    support = support_of(gpu)
    fnuz = dict(zip(hardware.OCP_DTYPES, support.dtypes, strict=True))
    layer, batch = layer_and_batch(recipe, "meta", sizes=(256, 256))
    grouped_mm = kernels.grouped_mm

    def in_its_dtypes(a, b, *args, **options):
        a, b = (q._replace(data=q.data.view(fnuz[q.data.dtype])) for q in (a, b))
        return grouped_mm(a, b, *args, **options)

    with mock.patch.object(kernels, "grouped_mm", in_its_dtypes):
        for kernel in matmuls_built(gpu, lambda: results(layer, batch), support):
            assert_on_tensor_cores(kernel, gpu)


@pytest.mark.parametrize(
    ("gpu", "sizes"),
    sampled(
        [(gpu, sizes) for gpu in ("sm_100", "sm_120") for sizes in [(256, 256), (288, 150)]],
        ("sm_120", (256, 256)),
    ),
    ids=str,
)
def test_blackwell_multiplies_four_bits_with_their_block_scales(gpu, sizes):
    layer, batch = layer_and_batch("nvfp4", "meta", sizes=sizes)
    for kernel in matmuls_built(gpu, lambda: results(layer, batch), support_of(gpu)):
        instructions = set(re.findall(r"\bmma\.\S+", kernel.asm["ptx"]))
        assert instructions
        assert all(
            re.search(r"mxf4nvf4.block_scale.(scale_vec::4X|block16)", x) for x in instructions
        )
        loop = builds.matmul_loop(kernel)
        assert loop["UTCOMMA" if gpu == "sm_100" else "OMMA"]
        assert not {"LDL", "STL", "LDG", "FMUL"} & set(loop)  # no spills, and all is loaded ahead
        assert bool(loop["UTMALDG"]) == support_of(gpu).has_tma
        assert kernel.metadata.shared <= GPUS[gpu][1]


@pytest.mark.parametrize("gpu", sampled(["sm_100", "sm_120"], "sm_100"))
def test_a_gathered_four_bit_weight_is_transposed_with_vectors(gpu):
    square = kernels.Target(NVFP4._replace(block=(16, 16)))
    (weight,) = kernels.quantize(torch.empty(1024, 4096, **META), [square])
    with builds.building_for(gpu) as built:
        copy.repack(weight.t(), 4096, 1024)
    (kernel,) = built
    assert builds.resources(kernel)["STACK"] == 0
    assert "ld.global.v4.b32" in kernel.asm["ptx"]
    assert "st.global.b8" not in kernel.asm["ptx"]


def dense_step(tokens, recipe="blockwise"):
    layer = Float8Linear(256, 384, config=recipe, **META)
    x = torch.empty(tokens, 256, requires_grad=True, **META)
    layer(x).backward(torch.empty(tokens, 384, **META))


@pytest.mark.parametrize("gpu", sampled(["sm_89", "sm_90", "sm_100", "sm_120"], "sm_89"))
def test_dense_blockwise_multiplies_in_float8(gpu):
    for kernel in matmuls_built(gpu, lambda: dense_step(1001), support_of(gpu)):
        assert_on_tensor_cores(kernel, gpu)


@pytest.mark.parametrize(
    ("gpu", "fast_accum", "additions"),
    sampled(
        [
            ("sm_89", False, 64),  # a thread's share of the tile
            ("sm_89", True, 0),
            ("sm_90", False, 128),  # with half the warps
            ("sm_90", True, 0),
            ("sm_100", False, 0),
            ("sm_120", False, 0),
        ],
        ("sm_89", False, 64),
        ("sm_120", False, 0),
    ),
)
def test_sums_leave_the_tensor_cores_that_keep_13_bits(gpu, fast_accum, additions):
    a, b, groups, options = problem("rowwise", (1, 1), (256, 256), "meta")
    (kernel,) = matmuls_built(
        gpu,
        lambda: kernels.grouped_mm(a, b, groups, torch.bfloat16, fast_accum=fast_accum, **options),
        support_of(gpu),
    )
    assert_on_tensor_cores(kernel, gpu)
    assert builds.matmul_loop(kernel)["FADD"] == additions


def test_the_rowwise_backward_on_sm_89_adds_its_sums_outside_the_tensor_cores():
    for kernel in matmuls_built("sm_89", lambda: dense_step(1001, "rowwise"), L40):
        assert_on_tensor_cores(kernel, "sm_89")
        assert builds.matmul_loop(kernel)["FADD"] == 64
        assert "cp.async.cg" in kernel.asm["ptx"]


@pytest.mark.parametrize("granularity", sampled(["rowwise", "1x128", "128x128", "mx"], "1x128"))
def test_hopper_gathers_and_casts_with_vectors_and_no_spills(granularity):
    x, index = torch.empty(999, 4096, **META), torch.empty(2048, dtype=torch.long, device="meta")
    targets = [target(granularity, dim) for dim in (1, 0)]
    with builds.building_for("sm_90") as built:
        kernels.quantize(Rows(x, index), targets)
        kernels.quantize(torch.empty(8, 1024, 4096, **META), stacked(targets), (0, 0, 0))
        kernels.take_rows(x, index.view(-1, 8))
    assert len(built) >= 3
    for kernel in built:
        assert builds.resources(kernel)["STACK"] == 0
        assert re.search(r"ld\.global\.(v4\.b32|v2\.b64)", kernel.asm["ptx"])
        assert "ld.global.b16" not in kernel.asm["ptx"]


@pytest.mark.parametrize("recipe", [*recipe_names(), "dense blockwise", "dense rowwise"])
def test_a_new_token_count_builds_no_kernel(recipe, monkeypatch):
    support = H100 if "blockwise" in recipe else L40  # with TMA, and without
    asked = set()

    def builds_for(tokens):
        asked.clear()
        if recipe.startswith("dense"):
            dense_step(tokens, recipe.split()[1])
        else:
            results(*layer_and_batch(recipe, "meta", count=2, sizes=(256, 128), tokens=tokens))
        return set(asked)

    def note(*, key, fn, **_):
        asked.add((fn.name, key))
        return True  # Triton then builds nothing, and asks again next time

    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", note)
    with builds.building_for("sm_90", cache="of no other test"), cublas.checking(support):
        first = builds_for(512)
        assert any("matmul" in name for name, _ in first)
        for tokens in (1, 17, 896, 4093):
            assert builds_for(tokens) <= first, tokens


def launches_of(recipe, sizes):
    with torch.device("meta"):
        layer, x = experts.Layer(sizes), torch.empty(sizes.tokens, sizes.width, **META)
    inputs = [x.requires_grad_(), *layer.parameters()]
    convert_to_float8_training(layer, config=recipe, experts=True)
    with mock.patch.object(hardware, "support", return_value=H100):
        launches = second_step(layer, lambda: torch.autograd.grad(layer(x), inputs, x))
    return Counter(name for name, _ in launches)


@pytest.mark.parametrize("recipe", sampled(recipe_names(), "delayed", "rowwise", "blockwise"))
def test_launches_do_not_grow_with_the_experts(recipe):
    few, many = (launches_of(recipe, experts.Sizes(experts=n)) for n in (8, 128))
    assert few == many
    assert sum(few[name] for name in ("matmul", "aten._scaled_grouped_mm", "aten._grouped_mm")) == 6
    assert "copy" not in few
    # Only results are moved. A cast reads its rows where they are, unless the recipe has none.
    assert few["take_rows"] == (6 if recipe == "rowwise_with_gw_hp" else 2)


def test_a_new_token_count_builds_no_kernel_for_four_bit_tensor_cores(monkeypatch):
    asked = set()

    def note(*, key, fn, **_):
        if fn.name.endswith(("matmul", "repack")):
            asked.add((fn.name, key))
        return True

    def builds_for(tokens):
        asked.clear()
        dense_step(tokens, "nvfp4")
        results(*layer_and_batch("nvfp4", "meta", sizes=(256, 128), tokens=tokens))
        return set(asked)

    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", note)
    with (
        builds.building_for("sm_120", cache="of no other test"),
        cublas.checking(support_of("sm_120")),
    ):
        first = builds_for(512) | builds_for(525)  # whose bytes along the tokens need padding
        for tokens in (17, 40, 896, 4093):
            assert builds_for(tokens) <= first, tokens
