import pytest
import torch
from typer.testing import CliRunner

from fp8dist import kernels
from fp8dist.config import named_recipe, recipe_names
from fp8dist.diagnostics import doctor, environment, kernel_checks
from fp8dist.diagnostics.compare import Mismatch
from fp8dist.diagnostics.device import grouped_path, matmul_path
from fp8dist.kernels import adamw, hardware, producers, reduce
from fp8dist.launch.cli import app
from fp8dist.launch.job import JobError
from tests.kernels import cublas, grouped_blas
from tests.kernels.interpreter import on_triton


def run(*arguments):
    return CliRunner().invoke(app, ["doctor", *arguments])


@pytest.fixture
def one_recipe(monkeypatch):
    monkeypatch.setattr(doctor, "recipe_names", lambda: ["rowwise"])


def test_a_healthy_cpu():
    result = run("--device", "cpu")
    assert result.exit_code == 0, result.output
    assert torch.__version__ in result.output
    rows = [line.split()[:2] for line in result.output.splitlines()]
    assert all([recipe, "emulated"] in rows for recipe in recipe_names())


@on_triton
def test_the_triton_kernels_pass(device):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel_checks, "_PROBLEMS", [((20, 30, 60), 100)])
        patch.setattr(doctor, "recipe_names", lambda: ["delayed", "blockwise"])
        assert environment.summary(torch.device(device))["casts"] == "Triton kernels"
        assert doctor.doctor(device)


def one_wrong_bit(casts):
    casts[-1].data.view(torch.uint8)[-1, -1] ^= 1
    return casts


def crash(_):
    raise RuntimeError("no kernel image")


@pytest.mark.usefixtures("one_recipe")
@pytest.mark.parametrize(
    ("function", "damage", "finding"),
    [
        ("quantize", one_wrong_bit, "rowwise, casts: Mismatch: 1 of"),
        ("amax_many", lambda found: [amax / 2 for amax in found], "rowwise, amax: Mismatch"),
        ("scaled_mm", lambda out: out * 1.001, "rowwise, matmuls: Mismatch"),
        ("scaled_mm", lambda out: out * torch.nan, "rowwise, matmuls: Mismatch"),
        ("grouped_mm", lambda out: out + 1e-3, "rowwise, experts: Mismatch"),
        ("scaled_mm", crash, "rowwise, matmuls: RuntimeError: no kernel image"),
    ],
)
def test_a_fault_is_named_and_fails_the_command(monkeypatch, function, damage, finding):
    real = getattr(kernels, function)
    monkeypatch.setattr(kernels, function, lambda *args, **kwargs: damage(real(*args, **kwargs)))
    result = run("--device", "cpu")
    assert result.exit_code == 1
    assert finding in result.output


@pytest.mark.parametrize("name", ["matmuls", "experts"])
@pytest.mark.filterwarnings("ignore:.*will not be faster")
def test_it_would_notice_if_a_gpu_read_four_bit_scales_in_another_order(monkeypatch, name):
    check = kernel_checks.recipe_checks(named_recipe("nvfp4"), torch.device("cpu"))[name]
    on_a_gpu = kernel_checks._accumulation_error(torch.device("cuda"))
    monkeypatch.setattr(kernel_checks, "_accumulation_error", lambda _: on_a_gpu)
    read = cublas.nvfp4_values
    with grouped_blas.checking():
        check()
        monkeypatch.setattr(
            cublas, "nvfp4_values", lambda x, blocks, outer: read(x, blocks.double().roll(1), outer)
        )
        with pytest.raises(Mismatch, match="outputs are wrong"):
            check()


@pytest.mark.usefixtures("one_recipe")
def test_a_fault_in_the_gradient_reduction_is_named(monkeypatch):
    real = reduce.decode_sum
    monkeypatch.setattr(reduce, "decode_sum", lambda rows, *args: real(rows[1:], *args))
    result = run("--device", "cpu")
    assert result.exit_code == 1
    assert "float8_reduce, sums: Mismatch" in result.output


@pytest.mark.usefixtures("one_recipe")
def test_a_fault_in_the_optimizer_is_named(monkeypatch):
    def step(weight, grad, *args, real=adamw.step, **options):
        real(weight, grad if options.get("by_reference") else -grad, *args, **options)

    monkeypatch.setattr(adamw, "step", step)
    result = run("--device", "cpu")
    assert result.exit_code == 1
    assert "Float8AdamW, steps: Mismatch" in result.output


@pytest.mark.usefixtures("one_recipe")
def test_faults_in_fused_producers_are_named(monkeypatch):
    real = producers.rms_norm
    monkeypatch.setattr(producers, "rms_norm", lambda x, weight, *a: real(x, weight * 1.1, *a))
    monkeypatch.setattr(producers.reference, "_times_derivative", lambda g, z, _: g * z.sigmoid())
    result = run("--device", "cpu")
    assert result.exit_code == 1
    assert "fuse, norms: Mismatch" in result.output
    assert "fuse, gated activations: Mismatch" in result.output


@pytest.mark.usefixtures("one_recipe")
def test_the_file_for_a_bug_report(monkeypatch, tmp_path):
    monkeypatch.setattr(kernels, "scaled_mm", lambda *args, **kwargs: crash(None))
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    monkeypatch.setenv("HF_TOKEN", "private")
    result = run("--device", "cpu", "--out", str(tmp_path / "doctor.txt"))
    text = (tmp_path / "doctor.txt").read_text()
    assert result.exit_code == 1
    assert set(result.output.splitlines()) < set(text.splitlines())
    assert all(part in text for part in ("in crash", "NCCL_DEBUG: INFO", "C compiler"))
    assert "private" not in text
    assert isinstance(run("--out", str(tmp_path / "gone" / "doctor.txt")).exception, JobError)


@pytest.mark.parametrize(
    ("capability", "dense", "grouped"),
    [
        ((8, 0), "emulated " * 5, "emulated " * 5),
        ((8, 9), "native native+Triton Triton emulated emulated", "Triton " * 4 + "emulated"),
        (
            (9, 0),
            "native native native emulated emulated",
            "native+Triton native Triton Triton emulated",
        ),
        ((10, 0), "native native Triton native native", "Triton Triton Triton native native"),
        ((10, 3), "native native Triton native native", "Triton " * 5),
        ((12, 0), "native native Triton native native", "Triton " * 5),
        ((12, 1), "native native Triton native native", "Triton " * 4 + "emulated"),
    ],
)
def test_how_each_gpu_multiplies(monkeypatch, capability, dense, grouped):
    monkeypatch.setattr(hardware, "_has_mslk", lambda: True)
    support = hardware.nvidia_support(capability, (13, 0), (2, 12))
    monkeypatch.setattr(hardware, "support", lambda _: support)
    monkeypatch.setattr("fp8dist.kernels.matmul.dense.is_accelerator", lambda _: True)
    monkeypatch.setenv("FP8DIST_BACKEND", "triton")
    configs = [*map(named_recipe, ("tensorwise", "rowwise", "blockwise", "mxfp8", "nvfp4"))]
    for path, expected in [(matmul_path, dense), (grouped_path, grouped)]:
        assert [path(config, torch.device("cpu")) for config in configs] == expected.split()


@pytest.mark.usefixtures("one_recipe")
@pytest.mark.parametrize(
    ("capability", "pytorch", "backend", "paths", "flaw", "instead"),
    [
        ((8, 9), (2, 11), "triton", "Triton Triton", "can hang", "Triton's runs"),
        ((8, 9), (2, 12), "triton", "native+Triton Triton", "rowwise matmul spills", "Triton's"),
        ((8, 9), (2, 12), "reference", "native loop", "rowwise matmul spills", "scaled afterwards"),
        ((9, 0), (2, 12), "triton", "native native+Triton", "small experts", "Triton's runs"),
        ((9, 0), (2, 12), "reference", "native native", "small experts", "all the same"),
    ],
)
def test_it_names_a_flaw_and_what_runs_instead(
    monkeypatch, capability, pytorch, backend, paths, flaw, instead
):
    support = hardware.nvidia_support(capability, (13, 0), pytorch)
    monkeypatch.setattr(hardware, "support", lambda _: support)
    monkeypatch.setattr(doctor, "_run", lambda *_: "")  # a CPU cannot run that GPU's kernels
    monkeypatch.setenv("FP8DIST_BACKEND", backend)
    output = run("--device", "cpu").output
    assert ["rowwise", *paths.split()] in [line.split() for line in output.splitlines()]
    assert flaw in output
    assert instead in output


@pytest.mark.parametrize("device", ["cuda:99", "gpu", "meta"])
def test_an_unusable_device(device):
    error = run("--device", device).exception
    assert isinstance(error, JobError)
    assert f"Cannot use the device '{device}'" in str(error)
