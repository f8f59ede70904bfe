"""Float8 with the transformers Trainer and TRL's trainers, under FSDP2, in full or with LoRA.

torchrun --nproc-per-node 2 examples/with_trl.py MODEL FOLDER {plain,sft,dpo} [--lora] [--resume]
"""

import sys
from dataclasses import replace

import datasets
import peft
import transformers
import trl

from fp8dist import Float8LinearConfig, convert_to_float8_training

RECIPE = replace(Float8LinearConfig.from_recipe_name("rowwise"), enable_fsdp_float8_all_gather=True)
ANSWERS = {"prompt": "How large is a float8?", "chosen": " One byte.", "rejected": " Two bytes."}


def load(name: str) -> transformers.PreTrainedModel:
    """Convert before peft adds its adapters, so that they stay in high precision."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    return convert_to_float8_training(
        model, config=RECIPE, module_filter_fn=lambda layer, name: name != "lm_head"
    )


def main(name: str, folder: str, kind: str, lora: bool, resume: bool = False) -> list[float]:
    transformers.set_seed(0)
    model, tokenizer = load(name), transformers.AutoTokenizer.from_pretrained(name)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM"))
    settings = {
        **{"max_steps": 4, "save_steps": 2, "logging_steps": 1, "learning_rate": 5e-3},
        **{"per_device_train_batch_size": 1, "bf16": True, "disable_tqdm": True},
        **{"fsdp": True, "fsdp_config": {"version": 2}},
    }
    text = ANSWERS["prompt"] + ANSWERS["chosen"]
    if kind == "dpo":
        # The reference needs the same rounding, or the loss would begin by measuring that.
        # With LoRA, TRL uses the model itself with its adapters turned off.
        reference, data = None if lora else load(name), datasets.Dataset.from_list([ANSWERS] * 8)
        arguments = trl.DPOConfig(folder, **settings)
        trainer = trl.DPOTrainer(
            model, reference, arguments, train_dataset=data, processing_class=tokenizer
        )
    elif kind == "sft":
        data, arguments = (
            datasets.Dataset.from_list([{"text": text}] * 8),
            trl.SFTConfig(folder, **settings),
        )
        trainer = trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer)
    else:
        rows = [dict.fromkeys(("input_ids", "labels"), tokenizer.encode(text))] * 8
        arguments = transformers.TrainingArguments(folder, **settings)
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
    trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-2" if resume else None)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    print(main(*sys.argv[1:4], lora="--lora" in sys.argv, resume="--resume" in sys.argv))
