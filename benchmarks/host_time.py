"""The host's time for a few layers' step on a phantom GPU, against plain layers, for each recipe.

    python -m benchmarks.host_time [--tokens 509] [--profile RECIPE]

It needs the environment of `make test-cuda`, and no GPU. See docs/phantom.md.
"""

import argparse
import cProfile
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn

from benchmarks.phantom import device, process
from benchmarks.phantom.job import fill_histories
from benchmarks.recipes import for_all_layers
from fp8dist import convert_to_float8_training
from fp8dist.config import recipe_names

LAYERS, WIDTH = 4, 512
ROUNDS = 500


def stepper(recipe: str | None, tokens: int) -> Callable[[], float]:
    """A function that runs a forward and backward of a stack of layers, and returns its seconds."""
    options = {"device": "cuda", "dtype": torch.bfloat16}
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False, **options) for _ in range(LAYERS)))
    if recipe is not None:
        fill_histories(convert_to_float8_training(model, config=for_all_layers(recipe)))
    x = torch.empty(tokens, WIDTH, **options)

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
    parser.add_argument("--sm", type=int, default=90, help="the card: 89, 90, 100 or 120")
    parser.add_argument("--profile", choices=recipe_names(), help="show where the time goes")
    args = parser.parse_args()
    process.move_onto_the_phantom(args.sm)
    torch.autograd.set_multithreading_enabled(False)  # so that one thread's clock sees backward
    if args.profile:
        step = stepper(args.profile, args.tokens)
        with cProfile.Profile() as profile:
            for _ in range(ROUNDS):
                step()
        profile.print_stats("tottime")
        return

    plain = stepper(None, args.tokens)
    print(f"{LAYERS} layers, {WIDTH} wide, {args.tokens} tokens, bf16, forward and backward\n")
    print("| recipe | launches | times the plain layers | the same, in runs of 10 steps |")
    print("|---|---|---|---|")
    for recipe in recipe_names():
        step = stepper(recipe, args.tokens)
        with device.recording() as issued:
            step()
        # In a run, the plain layers' code stays in the processor's caches, which makes them faster.
        ratios = " | ".join(f"{ratio(step, plain, run):.1f}" for run in (1, 10))
        print(f"| `{recipe}` | {len(issued.names(*device.LAUNCHES))} | {ratios} |")


if __name__ == "__main__":
    main()
