"""The examples for accelerate, the transformers Trainer, TRL and Lightning."""

import math
from unittest import mock

import pytest
import transformers

from fp8dist.launch.model.hub import byte_tokenizer
from tests import ranks
from tests.architectures import tiny
from tests.integrations.cpu import accelerate_with_fsdp, example, expecting_float8
from tests.ranks import on_ranks

pytestmark = pytest.mark.integration


@on_ranks(2)
def test_accelerate_trains_saves_and_loads(tmp_path):
    main = example("with_accelerate.py")["main"]
    with accelerate_with_fsdp(), expecting_float8():
        losses = main(str(tmp_path))
    assert losses[4] < 0.9 * losses[0]
    assert losses[5:] == losses[3:5]


@pytest.mark.parametrize("kind", ["plain", "sft", "dpo"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_the_trainers_of_transformers_and_trl_save_and_resume(tmp_path, kind, lora):
    def train(resume):
        main, check = example("with_trl.py")["main"], transformers.TrainingArguments.__post_init__

        def on_cpu(arguments):
            arguments.use_cpu = True
            check(arguments)

        with (
            mock.patch.object(transformers.TrainingArguments, "__post_init__", on_cpu),
            accelerate_with_fsdp(),
            expecting_float8(),
        ):
            return main(str(tmp_path / "base"), str(tmp_path / "run"), kind, lora, resume)

    tiny("llama").save_pretrained(tmp_path / "base")
    byte_tokenizer().save_pretrained(tmp_path / "base")
    losses, resumed = (ranks.run(2, train, resume)[0] for resume in (False, True))
    assert losses[-1] < losses[0]
    assert resumed == losses
    if kind == "dpo":  # the model and its reference begin as equals
        assert losses[0] == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.parametrize("name", ["with_trainer", "with_fabric"])
@on_ranks(2)
def test_lightning(name):
    with expecting_float8():
        losses = example("with_lightning.py")[name]()
    assert losses[-1] < 0.9 * losses[0]
