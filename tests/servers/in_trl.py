"""Runs in vLLM's own environment: `in_trl.py BASE ANSWER.json`, with docs/rl.md's lines for TRL."""

import functools
import json
import re
import sys
from dataclasses import replace
from pathlib import Path


def main(base, answer):
    import datasets
    import transformers
    import vllm
    from trl.generation import vllm_generation

    import fp8dist

    vllm_generation.LLM = functools.partial(vllm.LLM, enforce_eager=True)  # or it compiles for long
    transformers.set_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype="float32")
    recipe = replace(
        fp8dist.Float8LinearConfig.from_recipe_name("rowwise"),
        round_scales_to_power_of_2=False,
        dequantize_for_backward=True,
    )
    wanted = lambda _, name: name != "lm_head"  # noqa: E731
    fp8dist.convert_to_float8_training(model, config=recipe, module_filter_fn=wanted)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    fp8dist.export_model(model, "sampler", format="compressed-tensors", tokenizer=tokenizer)

    def reward(completion_ids, **_):
        return [sum(token < 64 for token in tokens) / len(tokens) for tokens in completion_ids]

    settings = {
        **{"output_dir": "run", "max_steps": 12, "learning_rate": 3e-3, "logging_steps": 1},
        **{"per_device_train_batch_size": 32, "max_completion_length": 4, "use_cpu": True},
        **{"vllm_max_model_length": 32, "save_strategy": "no", "report_to": "none"},
        **{"gradient_checkpointing": False, "bf16": True},
    }
    dataset = datasets.Dataset.from_list([{"prompt": letter} for letter in "abcdefgh"])
    names = {"model": model, "reward": reward, "dataset": dataset, "settings": settings}
    page = (Path(__file__).parents[2] / "docs/rl.md").read_text().partition("## TRL")[2]
    exec(re.findall(r"^```python\n(.*?)^```", page, re.M | re.S)[0], names)
    steps = [entry for entry in names["trainer"].state.log_history if "reward" in entry]
    pairs = [(step["reward"], step["sampling/sampling_logp_difference/mean"]) for step in steps]
    answer.write_text(json.dumps(pairs))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
