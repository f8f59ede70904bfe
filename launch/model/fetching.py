"""Brings one commit of a hub model to all ranks. Hundreds of them would hit the hub's limits."""

from collections.abc import Callable
from pathlib import Path

from torch import nn

from fp8dist.launch.distributed.world import World
from fp8dist.launch.job import Job, fingerprints
from fp8dist.launch.job.record import Record
from fp8dist.launch.model import hub, lora, vocabulary, weights
from fp8dist.launch.model.build import Constructor


def fetch_config(job: Job, world: World) -> None:
    """Fixes the job's commit, unless its run has one, and fetches what builds the model."""
    code = ["**/*.py"] if job.model.trust_remote_code else []

    def download() -> list[Path]:
        hub.load_config(job)
        return []

    _share(job, world, download, "config.json", *code)
    job._new_tokens = world.from_rank_0(lambda: vocabulary.new_tokens(job))


def load_weights(
    job: Job, world: World, model: nn.Module, construct: Constructor, before: Record | None = None
) -> list[str]:
    """Gives a sharded meta model the weights of `model.name`, and returns their keys.

    `before` is the record of a run that goes on.
    """
    _share(job, world, lambda: hub.weight_files(job), fingerprints.INDEX)
    with world.together():
        if before and world.is_first_of_node:  # each node may have a copy of its own
            lora.check_same_base(job, before)
    with world.together():
        if world.rank == 0 and not before and (note := vocabulary.describe(job, model)):
            world.say(note)
        weights.allocate(job, model, construct, world.device)
        return weights.load_pretrained(job, model, construct)


def _share(job: Job, world: World, download: Callable[[], list[Path]], *patterns: str) -> None:
    """Rank 0 asks the hub. Then one rank of each node downloads what its cache still lacks.

    Those are the files that `download` returns, and those that it leaves under `patterns`.
    """
    if not job.is_on_the_hub():
        return
    from huggingface_hub import hf_hub_download

    def ask() -> tuple[str, list[str]]:
        files, folder = download(), fingerprints.model_folder(job)
        assert folder is not None
        files += [path for pattern in patterns for path in folder.glob(pattern)]
        return folder.name, [str(path.relative_to(folder)) for path in files]

    job._commit, names = world.from_rank_0(ask)
    with world.together(), hub.explained(job, "model.name"):
        for name in names if world.is_first_of_node else ():
            hf_hub_download(str(job.model.name), name, revision=job.revision())
    job._asks_the_hub = world.rank == 0
