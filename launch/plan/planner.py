"""What a job will convert, hold and send at a world size that is not at hand."""

import copy
import gc
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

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
from fp8dist.launch.model.parallelize import compute_dtype, split_layers
from fp8dist.launch.plan.dry_pipeline import DryPipeline
from fp8dist.launch.plan.dry_step import Figures, dry_step, fake_mesh, peak
from fp8dist.launch.plan.timing import plain_flops
from fp8dist.launch.training import stages
from fp8dist.launch.training.step import Trainer
from fp8dist.layers import Float8Conv1D
from fp8dist.runtime.model import weights_under
from fp8dist.text import one_line

_DEPTH = 3
"""A first, a middle and a last block. Every further one adds what the fourth does."""


@dataclass
class Plan:
    """A job on `world_size` ranks. Where it cannot work there, a `JobError` says why.

    All figures are for one step of a stage's first rank, whose shards are the largest.
    """

    job: Job
    world_size: int
    ranks_per_node: int
    every_layer: bool = False
    expert_load: float = 1
    """The tokens that reach a rank's experts, as a multiple of the mean over ranks."""

    def __post_init__(self) -> None:
        if not self.expert_load >= 1:
            raise JobError("--expert-load must be at least 1, which is an even load.")
        self.ranks_per_node = min(self.ranks_per_node, self.world_size)
        dtype = self.job.train.dtype.replace("auto", "bfloat16")  # as on a GPU
        self.job = job = with_keys(self.job, {"train.dtype": dtype, "train.compile": False})
        self.model = build_model(job, constructor(job))
        check_fit(job, self.model, top_token=0)

    @cached_property
    def layout(self) -> Layout:
        return self.job.layout(self.world_size, self.ranks_per_node)

    @cached_property
    def figures(self) -> Figures:
        return self.step(self.job, self.layout)

    @cached_property
    def baseline(self) -> Figures:
        """The figures without float8. LoRA's frozen base then has the dtype of the activations."""
        job = self.job
        plain = with_keys(job, {"optimizer.state_dtype": "float32", "lora.frozen_format": "float8"})
        plain.float8 = Float8(recipe="none")
        if plain.flat() == job.flat() and not job.lora.rank:
            return self.figures
        other = replace(self, job=plain)
        for parameter in other.model.parameters():
            if job.lora.rank and not parameter.requires_grad:
                parameter.data = parameter.data.to(compute_dtype(job, "cuda"))
        return other.figures

    def layers(self) -> tuple[ConversionReport, dict[str, str]]:
        """What is converted, and what is padded by the name of the layer."""
        with fake_mesh(self.layout) as mesh:
            model = self._split_model(self.job, mesh)
            return conversion_report(model), dict(_padding(model, mesh))

    def step(self, job: Job, layout: Layout) -> Figures:
        """Steps this job under any layout, for which `job` has the keys.

        Of a pipeline, it gives the fullest rank's memory and the busiest rank's work.
        """
        # No rank in the middle has more blocks or more micro-batches in flight than the second.
        pp_ranks = sorted({0, 1 % layout.pp, layout.pp - 1})
        ranks = [self.step_rank(job, layout, rank) for rank in pp_ranks]
        fullest, busiest = max(ranks, key=peak), max(ranks, key=plain_flops)
        memory = ("memory", "peak")
        figures = Counter({key: value for key, value in busiest.items() if key[0] not in memory})
        figures.update({key: value for key, value in fullest.items() if key[0] in memory})
        return figures

    def step_rank(self, job: Job, layout: Layout, pp_rank: int) -> Figures:
        """Steps a few blocks of each kind, then one more to learn what each of the rest adds."""
        load = min(self.expert_load, layout.ep)  # at that, one rank gets all tokens
        with fake_mesh(layout, pp_rank) as mesh:
            model = self._split_model(job, mesh)
            kinds = [] if self.every_layer else _kinds(model)
            if layout.pp > 1:
                own = {n for names in stages.own_layers(job, model, mesh).values() for n in names}
                kinds = [[name for name in kind if name in own] for kind in kinds]
            kinds = [kind for kind in kinds if len(kind) > _DEPTH + 1]
            # Layers are dropped after tensor parallelism, whose plan may name them by their index.
            spare = [name for kind in kinds for name in kind[_DEPTH - 1 : -1]]
            shallow = _step_without(spare, job, model, mesh, load)
            figures = shallow.copy()
            for kind in kinds:
                fewer = [name for name in spare if name != kind[_DEPTH - 1]]
                deeper = _step_without(fewer, job, self._split_model(job, mesh), mesh, load)
                for key, value in deeper.items():
                    figures[key] += (value - shallow[key]) * (len(kind) - _DEPTH)
        return figures

    def _split_model(self, job: Job, mesh: Mesh) -> nn.Module:
        """The whole model before FSDP, whose set-up costs time for each layer and each rank."""
        # Fusing tries every block on real tensors, so a copy is much quicker. But a user's own
        # model may have closures, which would still refer to the original.
        is_users = job.model.factory is not None
        model = build_model(job, constructor(job)) if is_users else copy.deepcopy(self.model)
        with _explained("cannot be sharded", mesh):
            split_layers(job, model, mesh)
        return model


def with_keys(job: Job, overrides: dict[str, Any]) -> Job:
    """A copy with other values for some dotted keys."""
    job = job.model_copy()
    for key, value in overrides.items():
        section, leaf = key.split(".")
        setattr(job, section, getattr(job, section).model_copy(update={leaf: value}))
    return job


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
        is_cast = any(weight.frozen_as is None for weight in weights_under([layer]))
        if is_cast and padded != [rows, columns]:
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
