"""Model FLOPs utilisation: the share of a device's peak that goes into the model's own work."""

from torch import nn

from fp8dist.diagnostics.device import peak_bf16_flops
from fp8dist.launch.model import hub, modules
from fp8dist.launch.world import World


def peak_tokens_per_second(flops: float, world: World) -> float | None:
    """The speed at a utilisation of 1, for `flops` a token, if the device's peak is known."""
    peak = peak_bf16_flops(world.device)
    return peak * world.size / flops if peak and flops else None


def flops_per_token(model: nn.Module, sequence_length: int) -> float:
    """The matmuls of one token's forward and backward, without what checkpointing repeats.

    Attention counts in full, as is usual, though a causal mask skips half of it.
    """
    config, used = hub.text_config(model), modules.used_by_text(model)
    chosen_experts = getattr(config, "num_experts_per_tok", None)
    flops = 0.0
    for module in model.modules():
        # An embedding is a lookup. A head that is tied to it counts as its own module.
        if isinstance(module, nn.Embedding) or module not in used:
            continue
        for weight in module.parameters(recurse=False):
            if weight.ndim < 2:
                continue
            is_expert = weight.ndim == 3 and not isinstance(module, nn.Conv1d)
            share = chosen_experts / len(weight) if chosen_experts and is_expert else 1
            matmuls = 3 if weight.requires_grad else 2
            flops += 2 * matmuls * share * weight.numel()
    if heads := getattr(config, "num_attention_heads", None):
        head_dim = getattr(config, "head_dim", None) or getattr(config, "hidden_size", 0) // heads
        flops += 12 * getattr(config, "num_hidden_layers", 0) * heads * head_dim * sequence_length
    return flops
