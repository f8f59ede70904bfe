"""What a job will convert, hold and send at a world size that is not at hand."""

import gc
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import nn

from fp8dist import compat, conversion_report
from fp8dist.inventory import ConversionReport
from fp8dist.kernels.grid import ceil_div, round_up
from fp8dist.kernels.padding import ALIGNMENT
from fp8dist.launch.distributed.mesh import Mesh
from fp8dist.launch.job import Job, JobError
from fp8dist.launch.job.layout import Layout
from fp8dist.launch.job.schema import Float8
from fp8dist.launch.model.build import build_model, check_fit, constructor
from fp8dist.launch.model.modules import Elsewhere, blocks
from fp8dist.launch.model.parallelize import split_layers
from fp8dist.launch.plan.dry_pipeline import DryPipeline
from fp8dist.launch.plan.dry_step import Figures, dry_step, fake_mesh, peak
from fp8dist.launch.plan.timing import plain_flops
from fp8dist.launch.training import stages
from fp8dist.launch.training.step import Trainer
from fp8dist.layers import Float8Conv1D, Float8Layer
from fp8dist.runtime.model import weights_under
from fp8dist.text import one_line

_DEPTH = 3
"""A first, a middle and a last block. Every further one adds what the fourth does."""


@dataclass(frozen=True)
class Plan:
    """The figures are for one step of a stage's first rank, whose shards are the largest."""

    job: Job
    layout: Layout
    ranks_per_node: int
    expert_load: float
    """The tokens that reach this rank's experts, as a multiple of the mean over ranks."""
    conversion: ConversionReport
    padding: dict[str, str]
    """What is padded, by the name of the layer."""
    figures: Figures
    baseline: Figures
    """The same job without float8."""


def plan(
    job: Job,
    world_size: int,
    ranks_per_node: int,
    *,
    every_layer: bool = False,
    expert_load: float = 1,
) -> Plan:
    """Steps `job` on fake tensors. Raises a `JobError` if it cannot work on this many ranks."""
    ranks_per_node = min(ranks_per_node, world_size)
    layout = job.layout(world_size, ranks_per_node)
    if not 1 <= expert_load <= layout.ep:
        raise JobError(
            f"--expert-load must lie between 1, for an even load, and parallel.ep, which is "
            f"{layout.ep}: one rank then gets all tokens."
        )
    job = _as_on_a_gpu(job)
    with fake_mesh(layout) as mesh:
        model = _split_model(job, mesh)
        conversion, padding = conversion_report(model), dict(_padding(model, mesh))
    figures = baseline = figures_of(job, layout, every_layer=every_layer, expert_load=expert_load)
    optimizer = job.optimizer.model_copy(update={"state_dtype": "float32"})
    plain = job.model_copy(update={"float8": Float8(recipe="none"), "optimizer": optimizer})
    if (job.float8, job.optimizer) != (plain.float8, plain.optimizer):
        baseline = figures_of(plain, layout, every_layer=every_layer, expert_load=expert_load)
    return Plan(job, layout, ranks_per_node, expert_load, conversion, padding, figures, baseline)


def figures_of(
    job: Job, layout: Layout, *, every_layer: bool = False, expert_load: float = 1
) -> Figures:
    """A step's figures. Of a pipeline: the fullest rank's memory, and the busiest rank's work."""
    job, ranks = _as_on_a_gpu(job), []
    # No rank in the middle has more blocks or more micro-batches in flight than the second.
    for pp_rank in sorted({0, 1 % layout.pp, layout.pp - 1}):
        with fake_mesh(layout, pp_rank) as mesh:
            ranks.append(_extrapolate(job, mesh, every_layer, expert_load))
    fullest, busiest, memory = max(ranks, key=peak), max(ranks, key=plain_flops), ("memory", "peak")
    figures = Counter({key: value for key, value in busiest.items() if key[0] not in memory})
    figures.update({key: value for key, value in fullest.items() if key[0] in memory})
    return figures


def _as_on_a_gpu(job: Job) -> Job:
    job = job.model_copy(deep=True)
    if job.train.dtype == "auto":
        job.train.dtype = "bfloat16"
    job.train.compile = False
    return job


def _split_model(job: Job, mesh: Mesh) -> nn.Module:
    """The whole model before FSDP, whose set-up costs time for each layer and each rank."""
    model = build_model(job, constructor(job))
    check_fit(job, model, top_token=0)
    with _explained("cannot be sharded", mesh):
        split_layers(job, model, mesh)
    return model


def _extrapolate(job: Job, mesh: Mesh, every_layer: bool, expert_load: float) -> Figures:
    """Steps a few blocks of each kind, and then one more to learn what each of the rest adds."""
    model = _split_model(job, mesh)
    kinds = [] if every_layer else _kinds(model)
    if mesh.layout.pp > 1:
        own = {name for names in stages.own_layers(job, model, mesh).values() for name in names}
        kinds = [[name for name in kind if name in own] for kind in kinds]
    kinds = [kind for kind in kinds if len(kind) > _DEPTH + 1]
    # Layers are dropped after tensor parallelism, whose plan may name them by their index.
    spare = [name for kind in kinds for name in kind[_DEPTH - 1 : -1]]
    shallow = _step_without(spare, job, model, mesh, expert_load)
    figures = shallow.copy()
    for kind in kinds:
        fewer = [name for name in spare if name != kind[_DEPTH - 1]]
        deeper = _step_without(fewer, job, _split_model(job, mesh), mesh, expert_load)
        for key, value in deeper.items():
            figures[key] += (value - shallow[key]) * (len(kind) - _DEPTH)
    return figures


def _kinds(model: nn.Module) -> list[list[str]]:
    """The names of the blocks, in groups that have the same layers, recipes and sharding."""
    names = {module: name for name, module in model.named_modules()}
    kinds: dict[object, list[str]] = {}
    for block in blocks(model):
        name = names[block]
        parameters = [
            (p.shape, p.requires_grad, getattr(p, "placements", None)) for p in block.parameters()
        ]
        recipes = [weight.config for weight in weights_under(block.modules())]
        key = (name.rpartition(".")[0], repr(block), *parameters, *recipes)
        kinds.setdefault(key, []).append(name)
    return list(kinds.values())


def _step_without(
    names: list[str], job: Job, model: nn.Module, mesh: Mesh, expert_load: float
) -> Figures:
    if mesh.layout.pp > 1:
        for name in names:  # the other blocks keep their stages
            model.set_submodule(name, Elsewhere())
    else:
        _drop(model, names)
    gc.collect()  # an optimizer's step looks after every float8 layer that is still alive
    with _explained("cannot be sharded", mesh):
        trainer = Trainer(job, model, mesh, DryPipeline)
    hint = " (if it needs its full depth, pass --every-layer)" if names else ""
    with _explained(f"fails in its first step{hint}", mesh), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they would be about this machine, not the job's
        return dry_step(trainer, expert_load)


def _drop(model: nn.Module, names: list[str]) -> None:
    places = [(model.get_submodule(n.rpartition(".")[0]), model.get_submodule(n)) for n in names]
    for parent, block in places:
        assert isinstance(parent, nn.ModuleList | nn.Sequential)
        del parent[list(parent).index(block)]


def _padding(model: nn.Module, mesh: Mesh) -> Iterator[tuple[str, str]]:
    """The layers whose shapes do not suit FSDP's equal shards, or the float8 matmul."""
    shards = mesh.layout.fsdp
    for name, layer in model.named_modules():
        if not isinstance(layer, nn.Linear | nn.Embedding | Float8Conv1D):
            continue
        rows, columns = compat.local_tensor(layer.weight).shape
        notes = []
        if rows % shards:
            each = ceil_div(rows, shards)
            notes.append(f"FSDP pads {rows} rows to {each * shards}")
            if empty := shards - ceil_div(rows, each):
                notes.append(f"{empty} of its {shards} shards are empty")
        padded = [round_up(size, ALIGNMENT) for size in (rows, columns)]
        if isinstance(layer, Float8Layer) and padded != [rows, columns]:
            notes.append(f"the matmul pads {rows} × {columns} to {padded[0]} × {padded[1]}")
        if notes:
            yield name, "; ".join(notes)


@contextmanager
def _explained(failure: str, mesh: Mesh) -> Iterator[None]:
    """Whatever PyTorch or the model raises here, it would raise on the cluster."""
    try:
        yield
    except JobError:
        raise
    except compat.NEEDS_VALUES_ERRORS as error:
        raise JobError(
            f"The model reads the values of a tensor ({error}), and a "
            "plan has only shapes. Try this job with a short real run instead."
        ) from None
    except Exception as error:
        size, cause = mesh.layout.world_size, one_line(error)
        raise JobError(
            f"On {size} ranks the model {failure}: {type(error).__name__}: {cause}"
        ) from None
