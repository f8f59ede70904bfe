"""The activation bytes that a layer and a Llama block keep for backward, against bf16.

Run as `python -m benchmarks.memory`. The blocks run on fake tensors, so their size costs nothing.
"""

from collections.abc import Callable

import torch
import torchao.float8
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import fp8dist
from fp8dist.config import recipe_names

TOKENS, WIDTH, HIDDEN, HEAD = 8192, 4096, 14336, 128  # those of Llama 3 8B
Run = Callable[[nn.Module, Tensor], object]


def kept_bytes(model: nn.Module, run: Run, tokens: int) -> int:
    """Each storage that autograd saves, once, other than the parameters."""
    saved: list[Tensor] = []

    def pack(tensor: Tensor) -> Tensor:
        saved.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        run(model, torch.empty(1, tokens, WIDTH, requires_grad=True))
    weights = {parameter.untyped_storage() for parameter in model.parameters()}
    return sum(storage.nbytes() for storage in {t.untyped_storage() for t in saved} - weights)


def measure(model: nn.Module, run: Run) -> tuple[int, int]:
    """The bytes that grow with the tokens, and the rest, which are casts of weights."""
    once, twice = kept_bytes(model, run, TOKENS), kept_bytes(model, run, 2 * TOKENS)
    return twice - once, 2 * once - twice


def report(title: str, build: Callable[[], nn.Module], run: Run) -> None:
    baseline, _ = measure(build(), run)
    print(f"{title}: bf16 keeps {baseline / 2**20:.0f} MiB")
    config = torchao.float8.Float8LinearConfig(emulate=True)
    peer = torchao.float8.convert_to_float8_training(build(), config=config)
    print(f"  {'torchao tensorwise':<20}{measure(peer, run)[0] / baseline:.3f}")
    for name in recipe_names():
        model = fp8dist.convert_to_float8_training(build(), config=name)
        activations, casts = measure(model, run)
        each = casts / fp8dist.conversion_report(model).float8_parameters
        print(f"  {name:<20}{activations / baseline:.3f}, and {each:.2f} bytes for each weight")


def run_block(block: nn.Module, x: Tensor) -> None:
    angles = torch.empty(1, x.shape[1], HEAD)
    block(x, position_embeddings=(angles, angles))


def main() -> None:
    torch.set_default_dtype(torch.bfloat16)
    config = LlamaConfig(
        hidden_size=WIDTH, intermediate_size=HIDDEN, num_attention_heads=32, num_key_value_heads=8
    )
    config._attn_implementation = "sdpa"
    with FakeTensorMode(allow_non_fake_inputs=True):
        report("layer", lambda: nn.Sequential(nn.Linear(WIDTH, HIDDEN, False)), nn.Module.__call__)
        report("block", lambda: LlamaDecoderLayer(config, 0), run_block)


if __name__ == "__main__":
    main()
