"""Model FLOPs utilisation: the share of a device's peak that goes into the model's own work."""

from typing import Any

from torch import nn

from fp8dist.diagnostics.device import peak_bf16_flops
from fp8dist.launch.distributed.world import World
from fp8dist.launch.model import modules

_RECURRENT = {"linear_attention", "mamba", "conv", "mlp", "moe"}
"""The `layer_types` in which no token meets all others."""


def peak_tokens_per_second(flops: float, world: World) -> float | None:
    """The speed at a utilisation of 1, for `flops` a token, if the device's peak is known."""
    peak = peak_bf16_flops(world.device)
    return peak * world.size / flops if peak and flops else None


def flops_per_token(model: nn.Module, sequence_length: int) -> float:
    """The matmuls of one token's forward and backward, without what checkpointing repeats.

    Attention counts in full, as is usual, though a causal mask skips half of it.
    """
    used, chosen_experts = modules.used_by_text(model), modules.experts_per_token(model)
    flops = 0.0
    for module in model.modules():
        # An embedding is a lookup. A head that is tied to it counts as its own module.
        if isinstance(module, nn.Embedding) or module not in used:
            continue
        for name, weight in module.named_parameters(recurse=False):
            if weight.ndim < 2 or name.endswith("bias"):  # experts have a matrix of biases
                continue
            is_expert = weight.ndim == 3 and not isinstance(module, nn.Conv1d)
            share = chosen_experts / len(weight) if chosen_experts and is_expert else 1
            matmuls = 3 if weight.requires_grad else 2
            flops += 2 * matmuls * share * weight.numel()
    widths = (_attention_width(*layer) for layer in enumerate(modules.layer_configs(model)))
    return flops + 6 * sum(widths) * sequence_length


def _attention_width(index: int, config: Any) -> int:
    """The features of a block's queries and of its values, over all heads."""
    heads = getattr(config, "num_attention_heads", None)
    kinds = getattr(config, "layer_types", None) or ()
    if not isinstance(heads, int) or not heads or not _RECURRENT.isdisjoint(kinds[index:][:1]):
        return 0
    head = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) // heads
    query, value = (getattr(config, key, None) or head for key in ("qk_head_dim", "v_head_dim"))
    return heads * (query + value)
