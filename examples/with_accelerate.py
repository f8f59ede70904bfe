"""Float8 with accelerate's FSDP2: convert before `prepare`, and keep mixed_precision at bf16.

torchrun --nproc-per-node 2 examples/with_accelerate.py FOLDER
"""

import sys
from dataclasses import replace

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from transformers import LlamaConfig, LlamaForCausalLM

from fp8dist import Float8LinearConfig, convert_to_float8_training

RECIPE = replace(Float8LinearConfig.from_recipe_name("delayed"), enable_fsdp_float8_all_gather=True)


def main(folder: str) -> list[float]:
    """Trains and saves, takes a step, and then loads and takes that step again."""
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
    )
    accelerator = Accelerator(mixed_precision="bf16", fsdp_plugin=plugin)
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes))
    convert_to_float8_training(
        model, config=RECIPE, module_filter_fn=lambda layer, name: name != "lm_head"
    )
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=5e-3))
    tokens = torch.arange(64, device=accelerator.device).view(2, 32) + accelerator.process_index

    def step() -> float:
        loss = model(tokens, labels=tokens).loss
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    losses = [step() for _ in range(3)]
    accelerator.save_state(folder)
    losses += [step(), step()]
    accelerator.load_state(folder)
    return [*losses, step(), step()]


if __name__ == "__main__":
    print(main(sys.argv[1]))
