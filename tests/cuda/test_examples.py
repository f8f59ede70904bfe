"""Each script in examples/ runs on GPUs, through Triton's casts and native float8 matmuls."""

import dataclasses
import json
import os
import runpy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks.phantom import device
from fp8dist import conversion_report
from fp8dist.launch.model.hub import byte_tokenizer
from tests.cuda import cards
from tests.cuda.jobs import float8_matmuls
from tests.integrations.cpu import EXAMPLES, example

CALLS = {
    "fsdp_tp.py": (4, "main", "cuda"),
    "grpo.py": (2, "main", "cuda", 2),
    "lora.py": (1, "main"),
    "trainer.py": (1, "main"),
    "with_accelerate.py": (2, "main", "{folder}/state"),
    "with_lightning.py": (2, "with_fabric"),
    # TRL's own trainers size tensors by values that the phantom lacks.
    "with_trl.py": (2, "main", "{folder}/base", "{folder}/run", "plain", True),
}


def _call(name, function, arguments):

    if not dist.is_initialized():
        os.environ["PHANTOM_GPUS"] = "1"  # or transformers' Trainer would use nn.DataParallel
    names = example(name) if dist.is_initialized() else runpy.run_path(str(EXAMPLES / name))
    with device.recording() as issued:
        names[function](*arguments)
    return float8_matmuls(issued), "quantize" in issued.names("triton")


@pytest.mark.parametrize(
    "name",
    sorted({p.name for p in EXAMPLES.glob("*.py")} - {"cuda_graphs.py", "with_torchtitan.py"}),
)
def test_an_example(name, tmp_path):
    ranks, function, *arguments = CALLS[name]
    arguments = [x.format(folder=tmp_path) if isinstance(x, str) else x for x in arguments]
    if name == "with_trl.py":
        cards.run(_save_a_base, tmp_path / "base")
    found = cards.run(_call, name, function, arguments, ranks=ranks, values=True)
    assert all(map(all, found if ranks > 1 else [found]))


@pytest.mark.parametrize(
    ("way", "replays"), [("by_hand", 20), ("as_a_callable", 2 * 20), ("compiled", 2 * 19)]
)
def test_a_users_own_graphs(way, replays):
    def work():
        names = runpy.run_path(str(EXAMPLES / "cuda_graphs.py"))
        with device.recording() as issued:
            names["train"](names[way])
        return issued

    issued = cards.run(work)
    assert len(issued.names("replay")) == replays
    assert 0 < float8_matmuls(issued) <= 4 * 5  # in the warm-ups and the capture


def _save_a_base(folder):
    from tests.architectures import tiny

    tiny("llama", hidden_size=64, head_dim=16, intermediate_size=128).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)


def _train_with_torchtitan(folder):
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torchtitan.models.common import attention

    from tests.integrations.test_torchtitan import small

    device.be_alone(2)
    config = example("with_torchtitan.py")["in_float8"](small("llama", folder))
    config.training.mixed_precision_param = "bfloat16"
    trainer = config.build()
    flash = lambda *_, **__: sdpa_kernel([SDPBackend.FLASH_ATTENTION])  # noqa: E731
    with (
        mock.patch.object(attention, "sdpa_kernel", flash),  # the phantom has no cuDNN
        mock.patch("math.isfinite", return_value=True),  # nor a loss
        device.recording() as issued,
    ):
        trainer.train()
    return issued


def test_torchtitan_captures_the_float8_step_and_replays_it(tmp_path):
    byte_tokenizer().save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "train.jsonl").write_text(
        (json.dumps({"text": "A byte. " * 9}) + "\n") * 99
    )
    issued = cards.run(_train_with_torchtitan, tmp_path)
    # Of four steps, the first is eager, and the second is captured before its replay.
    assert len(issued.names("replay")) == 3
    assert float8_matmuls(issued) > 0


def _left_out_by_torchtitan(stages):
    from torchtitan.models.llama3 import model_registry

    from fp8dist.integrations.torchtitan import with_float8

    spec = dataclasses.replace(model_registry("8B"), parallelize_fn=lambda model, **_: model)
    spec, left = with_float8(spec, "nvfp4"), set()
    options = {
        "parallel_dims": SimpleNamespace(tp_enabled=False),
        "parallelism": SimpleNamespace(spmd_backend="partial_dtensor"),
    }
    for stage in range(stages):
        with torch.device("meta"):
            model = spec.model.build()
        for key in [key for key in model.layers if int(key) * stages // 32 != stage]:
            del model.layers[key]
        layers = conversion_report(spec.parallelize_fn(model, **options)).layers
        left |= {layer.name for layer in layers if not layer.recipe and "layers" in layer.name}
    return sorted({int(name.split(".")[1]) for name in left})


def test_torchtitans_pipeline_stages_leave_out_the_last_blocks_of_the_whole_model():
    assert cards.run(_left_out_by_torchtitan, 4) == [27, 28, 29, 30, 31]
