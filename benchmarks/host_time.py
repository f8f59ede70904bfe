"""The host's time for a step on the GPU path, against plain layers, for each recipe.

It runs on the null driver, so it needs Triton and a C compiler but no GPU:

    python -m benchmarks.host_time [--tokens 509] [--profile RECIPE]
"""

import argparse
import cProfile
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn

from benchmarks import null_driver
from fp8dist import convert_to_float8_training
from fp8dist.config import recipe_names

LAYERS, WIDTH = 4, 512
PLAIN_WIDTH = 16
"""So narrow that the CPU's arithmetic is nothing, and only the host's work is left."""
ROUNDS, STEPS = 60, 5


def stepper(recipe: str | None, tokens: int, width: int, dtype: torch.dtype) -> Callable[[], None]:
    """A function that runs one forward and backward of a stack of layers."""
    layers = (nn.Linear(width, width, bias=False, dtype=dtype) for _ in range(LAYERS))
    model = nn.Sequential(*layers)
    if recipe is not None:
        convert_to_float8_training(model, config=recipe)
    x = torch.randn(tokens, width, dtype=dtype, requires_grad=True)
    inputs, grad = [x, *model.parameters()], torch.randn_like(x)

    def step() -> None:
        torch.autograd.grad(model(x), inputs, grad)

    # Delayed scaling is dynamic until its histories have an entry, and here no kernel writes one.
    state = model.state_dict()
    model.load_state_dict(
        {k: torch.ones_like(v) if "history" in k else v for k, v in state.items()}
    )
    step()
    return step


def seconds(step: Callable[[], None]) -> float:
    start = time.thread_time()
    for _ in range(STEPS):
        step()
    return (time.thread_time() - start) / STEPS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--profile", choices=recipe_names(), help="show where the time goes")
    args = parser.parse_args()
    torch.set_num_threads(1)
    launches = null_driver.install()
    # One recipe leaves a matmul in bf16, which a GPU would run too. Plain layers do not call this.
    torch.mm = lambda a, b: torch.empty(a.shape[0], b.shape[1], dtype=a.dtype)
    if args.profile:
        step = stepper(args.profile, args.tokens, WIDTH, torch.bfloat16)
        with cProfile.Profile() as profile:
            for _ in range(ROUNDS * STEPS):
                step()
        profile.print_stats("tottime")
        return

    plain = stepper(None, PLAIN_WIDTH, PLAIN_WIDTH, torch.bfloat16)
    print(f"{LAYERS} layers, {WIDTH} wide, {args.tokens} tokens, bf16, forward and backward\n")
    print("| recipe | Triton launches | µs | plain µs | times the plain layers |")
    print("|---|---|---|---|---|")
    for recipe in recipe_names():
        step = stepper(recipe, args.tokens, WIDTH, torch.bfloat16)
        before = launches.value
        # They take turns, so that both see the same machine.
        rounds = [(seconds(step), seconds(plain)) for _ in range(ROUNDS)]
        count = (launches.value - before) // (ROUNDS * STEPS)
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        times = f"{ours * 1e6:.0f} | {theirs * 1e6:.0f} | {ours / theirs:.1f}"
        print(f"| `{recipe}` | {count} | {times} |")


if __name__ == "__main__":
    main()
