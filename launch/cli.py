"""The `fp8dist` command. Each command imports what it needs, so that `--help` answers at once."""

import sys
from pathlib import Path
from typing import Annotated

from fp8dist.text import print_any_character

try:
    import typer

    from fp8dist.launch.job import JobError, as_job_error
    from fp8dist.launch.plan.gpus import GPUS, Gpu
except ModuleNotFoundError as missing:
    sys.exit(
        f"error: {missing.name} is missing. In a clone of fp8dist, run: pip install '.[train]'"
    )

app = typer.Typer(
    help="Train language models in float8 or NVFP4 on many devices.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
def train(
    words: Annotated[list[str], typer.Argument(metavar="JOB.yaml [KEY=VALUE]... [TORCHRUN FLAGS]")],
) -> None:
    """Run or resume a job under torchrun.

    KEY=VALUE overrides a key of the job, such as train.steps=100. Flags such as --nproc-per-node,
    --nnodes, --rdzv-endpoint and --max-restarts go to torchrun. Without them the job takes every
    GPU of this node, or else two CPU ranks. `fp8dist train tiny` runs the demo.
    """
    from fp8dist.launch.distributed.torchrun import start

    raise typer.Exit(start(words))


@app.command(
    "eval", context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]}
)
def evaluate(
    words: Annotated[
        list[str], typer.Argument(metavar="RUN_OR_JOB [KEY=VALUE]... [TORCHRUN FLAGS]")
    ],
) -> None:
    """Print the validation loss of a run, a checkpoint, RUN/best, or a job before training.

    validation.files=other.jsonl evaluates other files, and float8.recipe=none high precision. The
    ranks are those of `train`. Nothing in the run changes.
    """
    from fp8dist.launch.distributed.torchrun import start
    from fp8dist.launch.eval.subject import load_subject

    raise typer.Exit(start(words, ("fp8dist.launch.eval",), load_subject))


@app.command()
def tokenize(
    job: Annotated[str, typer.Argument(metavar="JOB.yaml")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None,
) -> None:
    """Tokenize a job's data ahead of time, on every core, and show a sample with its targets."""
    from fp8dist.launch.job.load import load_job

    loaded = load_job(job, overrides or ())

    from fp8dist.launch.data.summary import tokenize_job

    with as_job_error(OSError):
        print(tokenize_job(loaded))


@app.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
def tune(
    words: Annotated[list[str], typer.Argument(metavar="JOB.yaml [KEY=VALUE]... [TORCHRUN FLAGS]")],
    share: Annotated[
        float | None, typer.Option(help="Percent of the matmul work to leave in high precision.")
    ] = None,
    gap: Annotated[float | None, typer.Option(help="Percent by which the loss may rise.")] = None,
    out: Annotated[Path, typer.Option(help="The recipe file to write.")] = Path("tuned.yaml"),
    singly: Annotated[bool, typer.Option("--singly", help="Split what servers fuse.")] = False,
    sequences: Annotated[int, typer.Option(min=1, help="How many to rank the layers on.")] = 16,
) -> None:
    """Find the layers that the recipe harms most, and write one that leaves them out.

    The budget is --share or --gap. By default it is a share of 10, or that of the recipe's
    high_precision_tail, which the choice replaces. The ranks are those of `train`.
    """
    from fp8dist.launch.distributed.torchrun import split_arguments, start
    from fp8dist.launch.job.load import load_job
    from fp8dist.launch.tune.settings import Settings

    out = out.expanduser()
    settings = Settings(out=out, share=share, gap=gap, singly=singly, sequences=sequences)
    path, overrides, _ = split_arguments(words)
    settings.check(load_job(path, overrides))
    raise typer.Exit(start(words, ("fp8dist.launch.tune", settings.model_dump_json())))


@app.command()
def plan(
    context: typer.Context,
    job: Annotated[str, typer.Argument(metavar="JOB.yaml")],
    world_size: Annotated[int, typer.Option(min=1, help="The number of ranks to plan for.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...")] = None,
    ranks_per_node: Annotated[int, typer.Option(min=1, help="The devices of a node.")] = 8,
    search: Annotated[bool, typer.Option("--search", help="Find the fastest layout.")] = False,
    gpu: Annotated[str | None, typer.Option(help=f"For the next four: {', '.join(GPUS)}.")] = None,
    memory_gib: Annotated[float, typer.Option(min=0, help="Fail if a rank needs more.")] = 0,
    tflops: Annotated[float, typer.Option(min=0, help="A device's dense bf16 speed.")] = 0,
    network_gb_per_s: Annotated[float, typer.Option(min=0, help="Per rank, between nodes.")] = 0,
    node_gb_per_s: Annotated[float, typer.Option(min=0, help="Per rank, within a node.")] = 0,
    every_layer: Annotated[bool, typer.Option("--every-layer", help="Do not extrapolate.")] = False,
    expert_load: Annotated[float, typer.Option(help="The busiest rank's, over the mean.")] = 1,
) -> None:
    """Predict a job's memory and communication at any world size, with no GPU.

    Given speeds, it also estimates the time of a step, and can search for the fastest layout.
    """
    from fp8dist.launch.job.load import load_job

    if gpu is not None and gpu.lower() not in GPUS:
        raise JobError(f"--gpu: there is no preset '{gpu}'. Choose from {', '.join(GPUS)}.")
    preset = GPUS[gpu.lower()] if gpu else Gpu()
    given = Gpu(memory_gib, tflops, network_gb_per_s, node_gb_per_s, preset.nvfp4_speedup)
    device = Gpu(*(flag or default for flag, default in zip(given, preset, strict=True)))
    if search and not all(device):
        raise JobError(
            "--search needs --gpu, or all of --memory-gib, --tflops, --network-gb-per-s and "
            "--node-gb-per-s."
        )

    # A plan reads no data, which may exist only on the cluster.
    unread = [
        f"data.{key}" for key in ("files", "dataset", "mixture", "tokenizer", "chat_template")
    ]
    without_data = [f"{key}=null" for key in (*unread, "validation.files")]
    loaded = load_job(job, [*(overrides or ()), *without_data])

    from fp8dist.launch.plan import summary
    from fp8dist.launch.plan.planner import Plan
    from fp8dist.launch.plan.search import Search

    planned = Plan(loaded, world_size, ranks_per_node, every_layer, expert_load)
    if search:
        layouts = Search(planned, device, {word.partition("=")[0] for word in overrides or ()})
        command = ["fp8dist", "plan", job, *_flags(context, but="search"), *(overrides or ())]
        print(summary.describe_search(layouts, layouts.best(), command))
        return
    print(summary.describe(planned, device))
    if device.memory_gib:
        summary.check_memory(planned, device.memory_gib)


def _flags(context: typer.Context, *, but: str) -> list[str]:
    """The options that a command was given, as one would type them."""
    return [
        option.opts[0] if value is True else f"{option.opts[0]}={value}"
        for option in context.command.params
        if option.param_type_name == "option" and option.name not in (but, "help")
        if (value := context.params[str(option.name)]) != option.default
    ]


@app.command()
def export(
    run: Annotated[Path, typer.Argument(help="A job's output_dir, a checkpoint, or RUN/best.")],
    out: Annotated[Path, typer.Option(help="The folder to create.")],
    format: Annotated[
        str, typer.Option(help="bf16, float32, fp8, compressed-tensors, nvfp4 or adapter.")
    ] = "bf16",
    shard_gb: Annotated[float, typer.Option(min=0, help="The size of a weights file.")] = 2,
) -> None:
    """Write a trained model as a Hugging Face folder."""
    from fp8dist.launch.export.command import export_run

    print(export_run(run, out, format=format, shard_bytes=int(shard_gb * 1e9)))


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Each job's output_dir.")],
    baseline: Annotated[
        Path | None, typer.Option(help="By default the first run with float8.recipe=none.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The page to write.")] = Path("report.html"),
) -> None:
    """Compare runs' losses, and name the layers that rounding harms."""
    from fp8dist.launch.report.page import report

    print(report(runs, baseline, out))


Device = Annotated[str | None, typer.Option(help="Such as cuda:1. By default the GPU, if any.")]


@app.command()
def doctor(
    device: Device = None,
    out: Annotated[
        Path | None, typer.Option(help="Write all findings here, for a bug report.")
    ] = None,
) -> None:
    """Check each recipe's casts and matmuls on this device."""
    from fp8dist.diagnostics.doctor import doctor

    with as_job_error(ValueError, OSError):
        raise typer.Exit(0 if doctor(device, out=out) else 1)


@app.command()
def bench(
    shapes: Annotated[list[str] | None, typer.Argument(metavar="[INxOUT]...")] = None,
    tokens: Annotated[int | None, typer.Option(min=1, help="Rows of a layer's input.")] = None,
    recipe: Annotated[list[str] | None, typer.Option(help="A name or a file. Repeatable.")] = None,
    compile: Annotated[bool, typer.Option(help="Time both under torch.compile.")] = False,
    device: Device = None,
) -> None:
    """Time layers such as 4096x14336 against bf16, and say which gain."""
    from fp8dist.diagnostics.bench import bench

    with as_job_error(ValueError):
        bench(shapes or (), tokens=tokens, recipes=recipe or (), device=device, compile=compile)


def main() -> None:
    print_any_character()
    try:
        app()
    except JobError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
