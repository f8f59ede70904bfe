"""The recipe `nvfp4` on each card: PyTorch's checks of its operands, and whole jobs."""

import itertools
import warnings
from unittest import mock

import pytest
import torch

from benchmarks.phantom import device
from fp8dist import kernels
from fp8dist.kernels import Target, hardware
from fp8dist.kernels.quantized import NVFP4
from tests.cuda import cards
from tests.cuda.jobs import float8_matmuls, inductors, step_of
from tests.cuda.test_jobs import _with_graphs, slow
from tests.cuda.test_matmuls import dense
from tests.helpers import sampled
from tests.kernels.test_matmul import OUT_DTYPES, PROBLEMS
from tests.kernels.test_nvfp4_matmul import FORMS, operands

JOB = (
    "float8.recipe=nvfp4 model.config.num_hidden_layers=2 "  # of which the last stays in bf16
    "train.global_batch_size=4 train.micro_batch_size=2"
)


def on_the_card(*casts, index=0):
    return [q.map(lambda part: part.to(f"cuda:{index}")) for q in casts]


def launches_of(*arguments, **options):
    with device.recording() as issued:
        kernels.scaled_mm(*arguments, **options)
    assert not issued.names("wait", "upload", "download")
    return issued.names("triton", "cublas")


@pytest.mark.parametrize("sm", sampled([100, 103, 120], 120))
def test_pytorch_takes_any_shape_form_and_dtype(sm):
    def work():
        for (sizes, start), form in itertools.product(PROBLEMS, FORMS):
            a, b = on_the_card(*operands(sizes, start, form))
            bias = torch.empty(sizes[1], device="cuda")
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("FP8DIST_BACKEND", "reference")  # Triton would build for each shape
                for dtype in OUT_DTYPES:
                    assert launches_of(a, b, dtype, bias=bias) == ["cublasLtMatmul"]

    cards.run(work, sm=sm)


def test_a_fresh_cast_needs_no_launch_and_a_gathered_weight_one():
    def work():
        x = torch.empty(256, 256, device="cuda", dtype=torch.bfloat16)
        (a,), (b,) = (kernels.quantize(x, [Target(NVFP4._replace(block=(n, 16)))]) for n in (1, 16))
        gathered = b._replace(swizzled=None)
        cases = [(b, (1, 1)), (b, (1, 0)), (gathered, (1, 1)), (gathered, (1, 0))]
        return [launches_of(a, weight, x.dtype, dims=dims) for weight, dims in cases]

    assert cards.run(work, sm=100) == [["cublasLtMatmul"], *[["repack", "cublasLtMatmul"]] * 3]


def test_streams_take_turns_at_a_shared_outer_scale_and_other_cards_do_without():
    def work():
        old = hardware.nvidia_support((10, 0), (13, 0), (2, 13))
        first, second = (on_the_card(*operands((32, 32, 64)), index=at) for at in (0, 1))
        side, found = torch.cuda.Stream(), []
        with (
            mock.patch.object(hardware, "support", return_value=old),
            mock.patch.object(torch.cuda.Stream, "wait_stream", autospec=True) as wait,
            mock.patch("torch._scaled_mm_v2", wraps=torch._scaled_mm_v2) as call,
        ):
            for pair, stream in [(first, None), (first, side), (first, side), (second, None)]:
                with torch.cuda.stream(stream):
                    kernels.scaled_mm(*pair, torch.bfloat16)
                found.append((wait.call_count, len(call.call_args.args[2])))
            wait.assert_called_once_with(side, torch.cuda.default_stream())
        return found

    assert cards.run(work, sm=100) == [(0, 2), (1, 2), (1, 2), (1, 1)]


def test_hopper_says_once_what_the_emulation_costs():
    def work():
        a, b = on_the_card(*operands((32, 32, 64)))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = [launches_of(a, b, torch.bfloat16) for _ in range(2)]
        return found[1], [str(warning.message) for warning in caught]

    launches, (said,) = cards.run(work, sm=90)
    assert launches == ["decode", "decode", "cublasGemmEx"]
    assert "a bfloat16 matmul's time" in said


@pytest.mark.exhaustive
def test_inductor_keeps_the_native_matmul_for_any_number_of_tokens():
    def compiled(layer):
        return torch.compile(layer, fullgraph=True, dynamic=True)

    assert cards.run(dense, "nvfp4", compiled, sm=100) == "LLL"


@pytest.mark.parametrize(
    ("job", "sm", "overrides", "native", "by_triton"),
    [
        ("tiny", 100, "", 7, 0),
        slow("tiny", 90, "", 0, 0),
        slow("tiny", 120, "parallel.tp=2 train.micro_batch_size=4", 7, 0),
        slow("tiny", 100, "train.compile=true", 7, 0),
        slow("tiny", 90, "train.compile=true", 0, 0),
        slow("tiny_moe", 90, "", 0, 2),
        slow("tiny_moe", 100, "parallel.ep=2", 6, 0),
        slow("tiny_moe", 120, "train.compile=true", 4, 2),
    ],
)
def test_a_job(job, sm, overrides, native, by_triton):
    """The last two count the layers of a block."""
    issued = step_of(job, f"{JOB} {overrides}", world=2, sm=sm)
    assert float8_matmuls(issued) == 3 * native
    assert issued.names("triton").count("matmul") == 3 * by_triton
    assert ("decode" in issued.names("triton")) == (sm == 90)
    assert bool(inductors(issued)) == ("compile" in overrides)
    assert job == "tiny_moe" or len(issued.names("wait")) == 2


@pytest.mark.parametrize("sm", sampled([90, 100, 120], 100))
def test_a_graph_holds_all_matmuls_of_a_mixture(sm, tmp_path):
    words = f"{JOB} train.global_batch_size=16 parallel.sync_once=true".split()
    first, *_, last = cards.run(_with_graphs, "tiny_moe", words, tmp_path, 2, sm=sm)
    assert ("decode" if sm == 90 else "repack") in first.names("triton")
    assert len(last.names("replay")) == len(first.names("replay")) >= 4
    assert not {"matmul", "decode", "repack"} & set(last.names("triton"))
    assert not float8_matmuls(last)
