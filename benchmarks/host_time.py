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
ROUNDS = 500


def stepper(recipe: str | None, tokens: int, width: int) -> Callable[[], float]:
    """A function that runs a forward and backward of a stack of layers, and returns its seconds."""
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(LAYERS))).bfloat16()
    if recipe is not None:
        convert_to_float8_training(model, config=recipe)
    # Delayed scaling is dynamic until its histories have an entry, and here no kernel writes one.
    state = model.state_dict()
    model.load_state_dict(state | {k: torch.ones_like(state[k]) for k in state if "history" in k})
    x = torch.randn(tokens, width, dtype=torch.bfloat16)

    def step() -> float:
        model.zero_grad()
        start = time.thread_time()
        model(x.detach().requires_grad_()).backward(x)
        return time.thread_time() - start

    step()
    return step


def ratio(ours: Callable[[], float], plain: Callable[[], float], run: int) -> float:
    """Of the median steps, when the two take turns of `run` steps on the same machine."""
    times: tuple[list[float], list[float]] = [], []
    for _ in range(ROUNDS // run):
        for step, series in zip((ours, plain), times, strict=True):
            series += [step() for _ in range(run)]
    return statistics.median(times[0]) / statistics.median(times[1])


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
        step = stepper(args.profile, args.tokens, WIDTH)
        with cProfile.Profile() as profile:
            for _ in range(ROUNDS):
                step()
        profile.print_stats("tottime")
        return

    plain = stepper(None, PLAIN_WIDTH, PLAIN_WIDTH)
    print(f"{LAYERS} layers, {WIDTH} wide, {args.tokens} tokens, bf16, forward and backward\n")
    print("| recipe | Triton launches | times the plain layers | the same, in runs of 10 steps |")
    print("|---|---|---|---|")
    for recipe in recipe_names():
        step = stepper(recipe, args.tokens, WIDTH)
        before = launches.value
        step()
        count = launches.value - before
        # In a run, the plain layers' code stays in the processor's caches, which makes them faster.
        ratios = " | ".join(f"{ratio(step, plain, run):.1f}" for run in (1, 10))
        print(f"| `{recipe}` | {count} | {ratios} |")


if __name__ == "__main__":
    main()
