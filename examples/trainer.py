"""Float8 under the transformers Trainer: convert the model, and change nothing else.

python examples/trainer.py
"""

import tempfile
from pydoc_data.topics import topics

from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from fp8dist import conversion_report, convert_to_float8_training


def main() -> list[float]:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes))
    convert_to_float8_training(
        model, config="delayed", module_filter_fn=lambda layer, name: name != "lm_head"
    )
    print(conversion_report(model))

    text = "".join(topics.values()).encode()
    rows = [list(text[start : start + 32]) for start in range(0, 32 * 256, 32)]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder, max_steps=12, learning_rate=5e-3, logging_steps=1, dataloader_pin_memory=False
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        trainer = Trainer(model, arguments, train_dataset=data)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    main()
