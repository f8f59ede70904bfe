"""The bytes that a Llama block keeps for backward, and that it moves in eager mode, against bf16.

Run as `python -m benchmarks.memory [--list]`. Its tensors hold no data, so it needs no GPU.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from unittest import mock

import torch
import torch.nn.functional as F
import torchao.float8
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

import fp8dist
from benchmarks.kernels import second_step
from benchmarks.recipes import for_all_layers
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


def converted(model: nn.Module, recipe: str, *, fuse: bool) -> nn.Module:
    return fp8dist.convert_to_float8_training(model, config=for_all_layers(recipe), fuse=fuse)


def report_kept(title: str, build: Callable[[], nn.Module], run: Run) -> None:
    baseline, _ = measure(build(), run)
    print(f"{title}: bf16 keeps {baseline / 2**20:.0f} MiB")
    config = torchao.float8.Float8LinearConfig(emulate=True)
    peer = torchao.float8.convert_to_float8_training(build(), config=config)
    print(f"  {'torchao tensorwise':<20}{measure(peer, run)[0] / baseline:.3f}")
    for name in recipe_names():
        model = converted(build(), name, fuse=False)
        activations, casts = measure(model, run)
        fused, _ = measure(converted(build(), name, fuse=True), run)
        each = casts / fp8dist.conversion_report(model).float8_parameters
        shares = f"{activations / baseline:.3f}, fused {fused / baseline:.3f}"
        print(f"  {name:<20}{shares}, and {each:.2f} bytes for each weight")


def moved_bytes(block: nn.Module) -> Counter[str]:
    """What each op and Triton kernel of a step reads and writes, but for matmuls and attention."""
    x = torch.empty(1, TOKENS, WIDTH, requires_grad=True)

    def attention(q: Tensor, k: Tensor, v: Tensor, **_: object) -> Tensor:
        # As a GPU would. On the meta device, PyTorch spells attention out.
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)[0]

    def step() -> None:
        torch.autograd.grad(run_block(block, x), [x, *block.parameters()], x)

    with mock.patch.object(F, "scaled_dot_product_attention", attention):
        launches = second_step(block, step)
    moved: Counter[str] = Counter()
    for name, size in launches:
        moved[name] += 0 if "attention" in name else size
    return +moved


def report_moved(*, by_kernel: bool) -> None:
    def share(moved: Counter[str]) -> str:
        listed = [f"\n    {name:<28}{size / 1e9:.2f} GB" for name, size in moved.most_common(12)]
        return f"{moved.total() / baseline.total():.3f}{''.join(listed) if by_kernel else ''}"

    baseline = moved_bytes(llama_block())
    print(f"block: bf16 moves {baseline.total() / 1e9:.2f} GB, {share(baseline)}")
    for name in recipe_names():
        for fuse in (False, True):
            moved = moved_bytes(converted(llama_block(), name, fuse=fuse))
            print(f"  {name + ', fused' * fuse:<28}{share(moved)}")


def up_projection() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, HIDDEN, bias=False))


def llama_block() -> nn.Module:
    config = LlamaConfig(
        hidden_size=WIDTH, intermediate_size=HIDDEN, num_attention_heads=32, num_key_value_heads=8
    )
    config._attn_implementation = "sdpa"
    return LlamaDecoderLayer(config, 0)


def run_block(block: nn.Module, x: Tensor) -> Tensor:
    angles = torch.empty(1, x.shape[1], HEAD)
    return block(x, position_embeddings=(angles, angles))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--list", action="store_true", help="show the kernels that move most")
    arguments = parser.parse_args()
    torch.set_default_dtype(torch.bfloat16)
    with FakeTensorMode(allow_non_fake_inputs=True):
        report_kept("layer", up_projection, nn.Module.__call__)
        report_kept("block", llama_block, run_block)
    with torch.device("meta"):
        report_moved(by_kernel=arguments.list)


if __name__ == "__main__":
    main()
