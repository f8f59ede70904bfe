"""The weights that a run begins on: random ones, those of `model.name`, or another run's.

A checkpoint of `train.start_from` is loaded as it is if the job trains the same tensors. If not, it
is exported in float32, with any adapters merged, and then loaded like any pretrained model.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from fp8dist.launch.data import corpus
from fp8dist.launch.distributed.world import World
from fp8dist.launch.export import for_export
from fp8dist.launch.export.command import export_run
from fp8dist.launch.job import Job, JobError, as_job_error, record, warn
from fp8dist.launch.job.record import Record
from fp8dist.launch.model import fetching, hub, vocabulary, weights
from fp8dist.launch.model.build import Constructor, check_fit, rounding_to_nvfp4
from fp8dist.launch.run import checkpoint

# These follow the tokenizer, or say nothing about what the model computes.
_NOT_COMPARED = ("vocab_size", "_token_id", "_name_or_path", "_version", "dtype", "architectures")
_NEW_BASE = f"{record.BASE}.partial"


class Start(NamedTuple):
    keys: list[str]
    """Those of the pretrained model's files, under which an export stores its tensors."""
    facts: dict[str, Any] | None = None
    """Which checkpoint it was, for the record."""
    note: str = ""


def begin(
    job: Job,
    world: World,
    model: nn.Module,
    construct: Constructor,
    before: Record | None = None,
    scratch: Path | None = None,
) -> Start:
    """Gives a sharded meta model its first weights.

    Args:
        before: the record of an earlier launch that left no checkpoint.
        scratch: a folder of this node, for what would otherwise be written to `output_dir`.
    """
    if job.train.start_from is not None:
        try:
            return _from_a_run(job, world, model, construct, scratch)
        except JobError as error:
            raise job.error("train.start_from", str(error)) from None
    if job.model.name and job.model.pretrained:
        return Start(fetching.load_weights(job, world, model, construct, before))
    with world.together():
        weights.allocate(job, model, construct, world.device)
        weights.initialize(job, model, construct, world.device)
    return Start([])


@contextmanager
def leaving_no_base(job: Job, world: World) -> Iterator[None]:
    """Removes what `begin` has written, unless `keep_base` took it."""
    try:
        yield
    finally:
        if world.rank == 0:
            shutil.rmtree(job.output_dir / _NEW_BASE, ignore_errors=True)


def keep_base(job: Job) -> None:
    """Call it once the run has a record. A base without one may be all that is left of another."""
    if job._base == job.output_dir / _NEW_BASE:
        shutil.rmtree(kept := job.output_dir / record.BASE, ignore_errors=True)
        job._base = job._base.rename(kept)


def prepare_for_checkpoint(
    job: Job, world: World, model: nn.Module, construct: Constructor, run: Record | None
) -> list[str]:
    """Gives the model its memory, and under LoRA the base on which `run` trained.

    Returns the keys of that base.
    """
    with world.together():
        based = job.with_own_base()
        if not job.lora.rank:
            weights.allocate(job, model, construct, world.device)
            return []
    return fetching.load_weights(based, world, model, construct, run)


def check_data_fits(job: Job, world: World, model: nn.Module, top_token: int) -> None:
    """Call it once the run has its base, which may have learned tokens that `model.name` lacks."""
    based = job.with_own_base()
    based._new_tokens = world.from_rank_0(lambda: vocabulary.new_tokens(based))
    with world.together():
        check_fit(based, model, top_token)


def _from_a_run(
    job: Job, world: World, model: nn.Module, construct: Constructor, scratch: Path | None
) -> Start:
    assert job.train.start_from is not None
    folder, source = checkpoint.find_named(job.train.start_from, world)
    run = folder.parent.parent
    has_new_tokens = world.from_rank_0(lambda: _compare(job, source, run))
    has_same_adapters = _adapters(job) == _adapters(source.job)
    if job.model.factory is not None and not has_same_adapters:
        raise JobError(f"with model.factory, a job must keep the lora keys of {run}.")
    is_exported = job.model.factory is None and (has_new_tokens or not has_same_adapters)
    with world.together():
        now, then = map(rounding_to_nvfp4, (job, for_export.as_stored(source.job, run)))
    if is_exported and source.job.lora.rank and now and then:
        loss = (
            f"the adapters of {run} would be merged, and rounding to NVFP4 again would take most "
            "of their change away. Keep its lora keys and tokens, or choose a float8.recipe and a "
            "lora.frozen_format other than nvfp4."
        )
        if job.lora.rank:
            raise JobError(loss)
        warn(f"At the start, {loss}")  # the master weights keep it, and train on
    if job.lora.rank and not is_exported and now != then:
        warn(
            f"This job and {run} do not round the same weights to NVFP4, so the adapters begin on "
            "another base than they learned on. Check lora.frozen_format, float8.recipe, "
            "float8.skip and float8.experts."
        )

    # The run keeps its own base, so that its source can go on training or be deleted.
    base = (scratch or job.output_dir) / _NEW_BASE
    job._base = base if is_exported or source.job._base else None
    is_writer = world.is_first_of_node if scratch else world.rank == 0
    with world.together(), as_job_error(ValueError):
        if is_writer:
            shutil.rmtree(base, ignore_errors=True)
            if is_exported:
                export_run(folder, base, format="float32", for_servers=False)
            elif source.job._base:
                theirs = str(source.job.with_own_base().model.name)
                shutil.copytree(theirs, base, copy_function=_link)

    if is_exported:
        keys = fetching.load_weights(job.with_own_base(), world, model, construct)
    else:
        keys = prepare_for_checkpoint(job, world, model, construct, source)
        checkpoint.load_weights(folder, model, world, histories=False)
        keys = keys or world.from_rank_0(lambda: for_export.source_keys(run / record.MODEL))
    if not job.lora.rank:  # its own checkpoints will hold every weight
        job._base = None
        with world.together():
            if is_writer:
                shutil.rmtree(base, ignore_errors=True)

    note = f"Starting from the weights of {folder}."
    if source.job.lora.rank:
        note += " Its adapters are merged into them." if is_exported else " Its adapters train on."
    if job._base and not scratch:
        note += f" The adapters' base is in {job.output_dir / record.BASE}."
    facts = {"checkpoint": str(folder), "run": source.id, "has_chatted": source.has_chatted}
    return Start(keys, facts | {"base": bool(job._base)}, note)


def _adapters(job: Job) -> tuple[object, ...] | None:
    """All that decides which tensors a LoRA checkpoint holds, and what they compute."""
    if not (rank := (lora := job.lora).rank):
        return None
    modules = ({*(names or ())} for names in (lora.targets, lora.train_also))
    return rank, lora.alpha or 2 * rank, lora.rslora, *modules, job.model.adapter


def _compare(job: Job, source: Record, run: Path) -> bool:
    """Warns of changes to the model, and returns whether the job's tokenizer has new tokens."""
    for_export.check(run, source)
    stored = for_export.as_stored(source.job, run)
    then = dict(_settings(stored))
    for key, value in _settings(job):
        if then.get(key, value) != value:
            warn(f"The model's {key} was {then[key]!r} in {run}, and is {value!r} in this job.")
    before, now = corpus.load_tokenizer(stored), corpus.load_tokenizer(job)
    if before is None:
        if now is not None:
            warn(f"{run} had no tokenizer. Check that its token ids mean the same in this job's.")
        return False
    old, new = before.get_vocab(), (now or hub.byte_tokenizer()).get_vocab()
    if lost := [token for token, index in old.items() if new.get(token) != index]:
        token = min(lost, key=old.__getitem__)
        raise JobError(
            f"{run} was trained with {token!r} as token {old[token]}, which it is not in this "
            f"job's tokenizer. Set data.tokenizer={stored.data.tokenizer}, or one that adds to it."
        )
    if before.chat_template and before.chat_template != getattr(now, "chat_template", None):
        warn(f"{run} had another chat template than this job. Check data.chat_template.")
    return len(new) > len(old)


def _settings(job: Job) -> Iterator[tuple[str, Any]]:
    if job.model.factory is not None:
        return iter(job.model.config.items())
    settings = hub.load_config(job).get_text_config().to_dict()
    return ((key, value) for key, value in settings.items() if not key.endswith(_NOT_COMPARED))


def _link(source: str, copy: str) -> None:
    """A copy that takes no space, where the file system allows that."""
    try:
        os.link(source, copy)
    except OSError:
        shutil.copyfile(source, copy)
