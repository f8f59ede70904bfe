"""Trains each recipe and optimizer against float32, from the same weights and batches.

    python -m benchmarks.convergence [--task scratch ...] [--variant rowwise ...] [--seeds 1]

Each run uses one thread for each rank and writes its result as it ends, so the command resumes.
The fine-tune downloads its model.
"""

import argparse
import json
import math
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics
from statistics import mean, stdev
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from benchmarks.recipes import for_all_layers
from fp8dist import (
    CastConfig,
    Float8AdamW,
    Float8LinearConfig,
    ScalingGranularity,
    ScalingType,
    convert_to_float8_training,
    strip_float8_state,
    to_float8,
)
from fp8dist.config import MATMULS, recipe_names
from fp8dist.parallel_styles import fully_shard_float8

PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET_PERCENT = 0.25
BASELINE = "float32"
REDUCED = "rowwise + float8 reduction"
CONTROL = "float32, nudged"
"""Starts from weights rounded to bf16. Its gap is what any small disturbance grows into."""
ROUNDED = "float32, from e4m3 weights"
"""Starts from the weights that a rowwise forward sees, and has no float8 after that."""
BROKEN = "e4m3, unscaled"
"""Casts with a scale of 1, so that gradients underflow. A task must tell it from the baseline."""
HALVES = {"blockwise, forward only": MATMULS[1:], "blockwise, backward only": MATMULS[:1]}
"""The matmuls that each leaves in float32, to find where a gap comes from."""
STATE = "Float8AdamW"
PEERS = ("AdamW8bit", "AdamWFp8")
"""torchao's optimizers. Like `STATE`, they train a float32 model."""
FUSED = "rowwise + fuse"
LEAN = "rowwise + fuse + Float8AdamW"
ABLATIONS = {
    "nvfp4, all blocks": (),
    "nvfp4, all blocks, no rotation": ("hadamard_rotation",),
    "nvfp4, all blocks, no noise": ("stochastic_rounding",),
    "nvfp4, all blocks, neither": ("hadamard_rotation", "stochastic_rounding"),
}
"""What each turns off. The recipe's own tail would leave half of a two-block model in float32."""


class Task(NamedTuple):
    seeds: tuple[int, ...]
    steps: int
    batch: int
    length: int
    held_out: int
    lr: float
    variants: tuple[str, ...]
    beta2: float = 0.95
    bytes_in_token: int = 1


VARIANTS = (BASELINE, *recipe_names(), REDUCED)
OPTIMIZERS = (STATE, *PEERS)
# At twice the rate and half the batch, the control alone strays by over 1%.
SCRATCH = Task((0, 1, 2), 200, 16, 64, 256, 1e-3, (BASELINE, *OPTIMIZERS))
TASKS = {
    "scratch": SCRATCH._replace(
        variants=(*VARIANTS, *ABLATIONS, FUSED, LEAN, *OPTIMIZERS, *HALVES, CONTROL, BROKEN)
    ),
    "slow": SCRATCH._replace(beta2=0.999),
    # Pairs of bytes are a long-tailed vocabulary, so most rows of the embedding are rarely hit.
    "rare": SCRATCH._replace(steps=160, beta2=0.999, bytes_in_token=2),
    "finetune": Task((0,), 8, 2, 128, 48, 5e-5, (*VARIANTS, *HALVES, ROUNDED)),
}


def build(name, seed):
    torch.manual_seed(seed)
    if name == "finetune":
        return AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32).train()
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2}
    vocabulary = 256 if TASKS[name].bytes_in_token == 1 else max(tokenized(name)) + 1
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, num_attention_heads=4, **sizes))


def tokenized(name):
    # The reference prints some sections under several topics.
    paragraphs = dict.fromkeys(part for key in sorted(topics) for part in topics[key].split("\n\n"))
    text, width = "\n\n".join(paragraphs), TASKS[name].bytes_in_token
    if name == "finetune":
        return AutoTokenizer.from_pretrained(PRETRAINED)(text, verbose=False).input_ids
    raw, ids = text.encode(), {}
    if width == 1:
        return list(raw)
    return [ids.setdefault(raw[at : at + width], len(ids)) for at in range(0, len(raw), width)]


def data(name, seed):
    """The batches of a seed, none repeated, and the held-out sequences, which all seeds share."""
    task = TASKS[name]
    rows = torch.tensor(tokenized(name)).unfold(0, task.length, task.length)
    held_out, rest = shuffled(rows, 1234).split([task.held_out, len(rows) - task.held_out])
    return shuffled(rest, seed)[: task.steps * task.batch].split(task.batch), held_out


def shuffled(rows, seed):
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))]


def loss_of(model, tokens):
    return model(tokens, labels=tokens, use_cache=False).loss


@torch.no_grad()
def validate(model, held_out):
    """The loss of each sequence."""
    losses = []
    for part in held_out.split(8):
        logits = model.eval()(part, use_cache=False).logits[:, :-1]
        each = F.cross_entropy(logits.flatten(0, 1), part[:, 1:].flatten(), reduction="none")
        losses += each.view(len(part), -1).mean(1).tolist()
    return losses


def learning_rate(task, step):
    """A warm-up over a tenth of the steps, then a cosine down to a tenth of the peak."""
    warmup = math.ceil(task.steps / 10)
    done = max(0, step - warmup) / (task.steps - warmup)
    return task.lr * min(1, step / warmup) * (0.55 + 0.45 * math.cos(math.pi * done))


def convert(model, recipe, **options):
    return convert_to_float8_training(
        model, config=recipe, module_filter_fn=lambda _, name: name != "lm_head", **options
    )


def nvfp4_without(fields):
    """The recipe for all blocks, with these fields off in each of its casts."""
    recipe, off = for_all_layers("nvfp4"), dict.fromkeys(fields, False)
    names = [f"cast_config_{operand}" for pair in MATMULS for operand in pair]
    casts = {name: replace(getattr(recipe, name), **off) for name in names}
    return replace(recipe, **casts)


def prepare(model, variant):
    if variant == CONTROL:
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16().float()
    elif variant == ROUNDED:
        cast = CastConfig(
            scaling_granularity=ScalingGranularity.AXISWISE, round_scales_to_power_of_2=True
        )
        for weight in (p for p in model.model.layers.parameters() if p.ndim == 2):
            weight.data = to_float8(weight.data, cast).dequantize()
    elif variant == BROKEN:
        cast = CastConfig(ScalingType.STATIC, target_dtype=torch.float8_e4m3fn, static_scale=1)
        convert(model, Float8LinearConfig(cast, cast, cast, cast, cast, cast))
    elif variant in HALVES:
        off = CastConfig(ScalingType.DISABLED)
        fields = {f"cast_config_{operand}": off for pair in HALVES[variant] for operand in pair}
        convert(model, replace(Float8LinearConfig.from_recipe_name("blockwise"), **fields))
    elif variant in ABLATIONS:
        convert(model, nvfp4_without(ABLATIONS[variant]))
    elif variant in (FUSED, LEAN):
        convert(model, "rowwise", fuse=True)
    elif variant not in (BASELINE, *OPTIMIZERS):
        convert(model, "rowwise" if variant == REDUCED else variant)
    if variant == REDUCED:
        for module in (*model.model.layers, model):
            fully_shard_float8(module, float8_reduce=True)
    return model


def optimizer_for(variant, parameters, betas):
    if variant in PEERS:
        import torchao.optim

        torch.compiler.set_stance("force_eager")  # they would compile their step for each shape
        return getattr(torchao.optim, variant)(parameters, betas=betas)
    if variant in (STATE, LEAN):
        return Float8AdamW(parameters, betas=betas)
    return torch.optim.AdamW(parameters, betas=betas, fused=True)


def train(rank, ranks, store, name, variant, seed, path):
    dist.init_process_group("gloo", f"file://{store}", world_size=ranks, rank=rank)
    task, (batches, held_out) = TASKS[name], data(name, seed)
    model = prepare(build(name, seed), variant)
    optimizer = optimizer_for(variant, model.parameters(), (0.9, task.beta2))
    for step, batch in enumerate(batches, 1):
        loss_of(model, batch.chunk(ranks)[rank]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        lr = learning_rate(task, step)
        optimizer.param_groups[0]["lr"] = torch.tensor(lr) if variant in PEERS else lr
        optimizer.step()
        optimizer.zero_grad()

    # The same weights in a float32 model tell a worse model from a noisier forward pass.
    weights = strip_float8_state(model.state_dict())
    plain = build(name, seed)
    ours = held_out.chunk(ranks)[rank]
    before = {"before": validate(plain, held_out)} if variant == BASELINE else {}
    plain.load_state_dict(
        {key: w.full_tensor() if isinstance(w, DTensor) else w for key, w in weights.items()}
    )
    as_trained = validate(model, ours)
    is_plain = variant in (BASELINE, CONTROL, ROUNDED, *OPTIMIZERS)
    in_float32 = as_trained if is_plain else validate(plain, ours)
    parts = [None] * ranks
    dist.all_gather_object(parts, {"as_trained": as_trained, "in_float32": in_float32, **before})
    if rank == 0:
        result = {key: [loss for part in parts for loss in part[key]] for key in parts[0]}
        path.with_suffix(".partial").write_text(json.dumps(result))
        path.with_suffix(".partial").replace(path)
    dist.destroy_process_group()


def run(folder, name, variant, seed):
    """The result of one run, which is trained unless `folder` has it."""
    path = folder / f"{name}-{variant.replace(' ', '_')}-{seed}.json"
    if not path.exists():
        ranks, started = 2 if variant == REDUCED else 1, time.monotonic()
        with tempfile.TemporaryDirectory() as scratch:
            arguments = (ranks, f"{scratch}/store", name, variant, seed, path)
            torch.multiprocessing.start_processes(train, arguments, ranks, start_method="fork")
        print(f"{name}, {variant}, seed {seed}: {time.monotonic() - started:.0f} s", flush=True)
    return json.loads(path.read_text())


def gaps(results, variant, key):
    """For each seed, how far the validation loss lies above that seed's baseline, in percent."""
    pairs = zip(results[variant], results[BASELINE], strict=True)
    return [100 * (mean(ours[key]) / mean(baseline[key]) - 1) for ours, baseline in pairs]


def standard_error(results, variant):
    """Of one seed's gap, in percent, from the choice of held-out sequences."""
    errors = []
    for ours, baseline in zip(results[variant], results[BASELINE], strict=True):
        each = [a - b for a, b in zip(ours["as_trained"], baseline["as_trained"], strict=True)]
        errors.append(100 * stdev(each) / math.sqrt(len(each)) / mean(baseline["as_trained"]))
    return mean(errors)


def print_table(name, results):
    falls = (f"{mean(r['before']):.3f} to {mean(r['as_trained']):.3f}" for r in results[BASELINE])
    print(f"\n{name}: the baseline's validation loss fell from {', '.join(falls)}\n")
    print("| run | gap, % | each seed | standard error | on target | evaluated in float32, % |")
    print("|---|---|---|---|---|---|")
    for variant in list(results)[1:]:
        each = gaps(results, variant, "as_trained")
        cells = (
            variant,
            f"{mean(each):+.2f}",
            " ".join(f"{gap:+.2f}" for gap in each),
            f"{standard_error(results, variant):.2f}",
            f"{sum(abs(gap) <= TARGET_PERCENT for gap in each)} of {len(each)}",
            f"{mean(gaps(results, variant, 'in_float32')):+.2f}",
        )
        print(f"| {' | '.join(cells)} |")


def plot(path, tasks):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 4), layout="constrained")
    panels = figure.subplots(1, len(tasks), sharey=True, squeeze=False)[0]
    styles = {"as_trained": ("o", "as trained"), "in_float32": ("x", "evaluated in float32")}
    for axes, (name, results) in zip(panels, tasks.items(), strict=True):
        shown = [variant for variant in results if variant not in (BASELINE, BROKEN)]
        axes.axvspan(-TARGET_PERCENT, TARGET_PERCENT, color="0.9", label="target")
        for key, (marker, label) in styles.items():
            points = [(gap, v) for v in shown for gap in gaps(results, v, key)]
            axes.scatter(*zip(*points, strict=True), marker=marker, alpha=0.7, label=label)
        axes.set(title=name, xlabel="validation loss above float32, %")
    panels[0].invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--task", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--variant", nargs="+", help="Only these, beside the baseline.")
    parser.add_argument("--seeds", type=int, help="How many, in place of the task's own number.")
    parser.add_argument("--results", type=Path, default=Path("runs/convergence"))
    parser.add_argument("--plot", type=Path, help="The image to write.")
    args = parser.parse_args()
    torch.set_num_threads(1)
    args.results.mkdir(parents=True, exist_ok=True)
    tasks = {}
    for name in args.task:
        task = TASKS[name]
        seeds = task.seeds if args.seeds is None else range(args.seeds)
        tasks[name] = {
            variant: [run(args.results, name, variant, seed) for seed in seeds]
            for variant in task.variants
            if variant in (BASELINE, *(args.variant or task.variants))
        }
        print_table(name, tasks[name])
    if args.plot:
        plot(args.plot, {name: tasks[name] for name in ("scratch", "finetune") if name in tasks})


if __name__ == "__main__":
    main()
