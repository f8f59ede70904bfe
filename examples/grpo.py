"""GRPO under FSDP, with a separate sampler that gets the trainer's own float8 weights.

torchrun --nproc-per-node 2 examples/grpo.py

A tiny Llama learns to count on from its prompt. The sampler stands in for an inference server: it
knows nothing of the trainer or of fp8dist, and takes (name, tensor) pairs.
"""

import os
from collections.abc import Iterable
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from transformers import AutoModelForCausalLM, LlamaConfig

from fp8dist import Float8LinearConfig, convert_to_float8_training, serving_weights
from fp8dist.parallel_styles import fully_shard_float8

RECIPE = replace(
    Float8LinearConfig.from_recipe_name("rowwise"),
    round_scales_to_power_of_2=False,  # activations get the scales that servers give them
    dequantize_for_backward=True,
)
NUMBERS, PROMPTS, GROUP, LENGTH = 8, 4, 8, 4
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
CONFIG = LlamaConfig(vocab_size=NUMBERS, num_hidden_layers=1, use_cache=False, **SIZES)


class ServedLinear(nn.Module):
    """Float8 weights with a scale for each channel, times tokens with a scale of their own."""

    def __init__(self, outs: int, ins: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.empty(outs, ins, dtype=torch.float8_e4m3fn))
        self.register_buffer("weight_scale", torch.empty(outs, 1))

    def forward(self, x: Tensor) -> Tensor:
        scale = x.abs().amax(-1, keepdim=True).float().clamp_min(1e-12) / 448
        y = (x / scale).to(torch.float8_e4m3fn).float() @ self.weight.float().T
        return (y * scale * self.weight_scale.T).to(x.dtype)


class Sampler:
    def __init__(self, quantization_config: dict, device: str) -> None:
        self.model = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
        for name, layer in list(self.model.named_modules()):
            if isinstance(layer, nn.Linear) and name not in quantization_config["ignore"]:
                self.model.set_submodule(name, ServedLinear(*layer.weight.shape))
        self.model.to(device)

    def load(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        own = self.model.state_dict()
        for name, tensor in weights:
            own[name].copy_(tensor)

    @torch.no_grad()
    def generate(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """The prompts with their answers, and the log-probability of each sampled token."""
        chosen = []
        for _ in range(LENGTH):
            choices = self.model(tokens).logits[:, -1].float().log_softmax(-1)
            tokens = torch.cat([tokens, choices.exp().multinomial(1)], dim=1)
            chosen.append(choices.gather(1, tokens[:, -1:]))
        return tokens, torch.cat(chosen, dim=1)


def main(device: str, steps: int = 30) -> list[tuple[float, float]]:
    """Each step's mean reward, and its mean gap in log-probability between trainer and sampler."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.float32).to(device)
    convert_to_float8_training(
        model, config=RECIPE, module_filter_fn=lambda layer, name: name != "lm_head"
    )
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in (*model.model.layers, model):
        fully_shard_float8(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    optimizer, history = torch.optim.AdamW(model.parameters(), lr=1e-2), []
    config = serving_weights(model, format="compressed-tensors").quantization_config
    sampler = Sampler(config, device)

    torch.manual_seed(dist.get_rank())
    for _ in range(steps):
        sampler.load(serving_weights(model, format="compressed-tensors"))  # on every rank
        prompts = torch.randint(NUMBERS, (PROMPTS, 1), device=device).repeat_interleave(GROUP, 0)
        tokens, sampled = sampler.generate(prompts)
        rewards = (tokens.diff() % NUMBERS == 1).float().mean(1).view(PROMPTS, GROUP)
        advantages = rewards - rewards.mean(1, keepdim=True)
        advantages = (advantages / (rewards.std(1, keepdim=True) + 1e-4)).view(-1, 1)

        choices = model(tokens[:, :-1]).logits.float().log_softmax(-1)
        gap = choices.gather(2, tokens[:, 1:, None])[..., 0] - sampled
        ratio = gap.exp()
        loss = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append((rewards.mean().item(), gap.abs().mean().item()))
    return history


if __name__ == "__main__":
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpu else "gloo")
    for step, (reward, gap) in enumerate(main("cuda" if on_gpu else "cpu"), 1):
        if dist.get_rank() == 0:
            print(f"step {step:2}: reward {reward:.2f}, gap in log-probability {gap:.4f}")
    dist.destroy_process_group()
