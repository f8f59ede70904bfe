"""The schema of a job. docs/job-keys.md lists the same keys, and a test keeps it so."""

import math
import os
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PrivateAttr

from fp8dist.launch.job.errors import JobError
from fp8dist.launch.job.layout import Layout
from fp8dist.text import printable

T = TypeVar("T")


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def _folder(value: Any) -> Any:
    if value == "":  # an unset shell variable, which `Path` would read as "."
        raise ValueError("Input should name a folder")
    if "\0" in str(value) or os.path.expanduser(str(value)).startswith("~"):
        raise ValueError("Input should be a path that can exist")
    return str(value) if type(value) is int else value


Folder = Annotated[Path, BeforeValidator(_folder)]
Int = Annotated[int, BeforeValidator(_number)]
Float = Annotated[float, BeforeValidator(_number), Field(allow_inf_nan=False)]
Count = Annotated[Int, Field(ge=1)]
Natural = Annotated[Int, Field(ge=0)]
Fraction = Annotated[Float, Field(ge=0, lt=1)]
OneOrMany = Annotated[list[T], BeforeValidator(lambda v: v if isinstance(v, list) else [v])]
AnyCase = Annotated[T, BeforeValidator(lambda v: v.lower() if isinstance(v, str) else v)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class Model(Section):
    name: str | None = None
    revision: str | None = None
    adapter: Folder | None = None
    pretrained: bool = True
    config: dict[str, Any] = {}
    factory: str | None = None
    plan: str | None = None
    trust_remote_code: bool = False


Files = Annotated[OneOrMany[str], Field(min_length=1)]


class Part(Section):
    """An entry of `data.mixture`."""

    files: Files | None = None
    dataset: str | None = None
    subset: str | None = None
    split: str = "train"
    field: str | None = None
    weight: Annotated[Float, Field(gt=0)]


class Data(Section):
    files: Files | None = None
    dataset: str | None = None
    subset: str | None = None
    split: str = "train"
    mixture: Annotated[list[Part], Field(min_length=1)] | None = None
    check_files: bool = True
    max_skipped: Annotated[Float, Field(ge=0, le=1)] = 0.05
    field: str = "text"
    labels: str | None = "labels"
    chat_template: str | None = None
    packing: AnyCase[Literal["auto", "stream", "whole", "single"]] = "auto"
    tokenizer: str | None = None
    token_dtype: AnyCase[Literal["uint8", "uint16", "uint32", "int32", "int64"]] | None = None
    sequence_length: Count = 1024
    cache_dir: Folder | None = None

    def parts(self) -> dict[str, Part]:
        """The entries of the mixture, by their dotted keys."""
        return {f"data.mixture.{n}": part for n, part in enumerate(self.mixture or ())}


class Float8(Section):
    recipe: str = "tensorwise"
    skip: OneOrMany[str] | None = None
    experts: bool = True
    reduce: bool = False
    fuse: bool = True


class Lora(Section):
    rank: Count | None = None
    alpha: Annotated[Float, Field(gt=0)] | None = None
    dropout: Fraction = 0.0
    rslora: bool = False
    targets: Annotated[OneOrMany[str], Field(min_length=1)] | None = None
    train_also: Annotated[OneOrMany[str], Field(min_length=1)] | None = None
    freeze_in_float8: bool = True
    frozen_format: Literal["float8", "nvfp4"] = "float8"

    def is_in_nvfp4(self) -> bool:
        return self.rank is not None and self.frozen_format == "nvfp4"


class Parallel(Section):
    tp: Count = 1
    cp: Count = 1
    ep: Count = 1
    pp: Count = 1
    dp_shard: Count | None = None
    dp_replicate: Count = 1
    schedule: AnyCase[Literal["1f1b", "interleaved", "zero_bubble"]] = "1f1b"
    sequence_parallel: bool = True
    reduce_dtype: AnyCase[Literal["float32", "bfloat16"]] = "float32"
    sync_once: bool = False
    timeout: Annotated[Float, Field(ge=5)] = 600

    def stages_per_rank(self) -> int:
        return 1 if self.pp == 1 or self.schedule == "1f1b" else 2

    def syncs_once(self) -> bool:
        """Whether FSDP gathers and reduces once a step, as it does in any pipeline."""
        return self.sync_once or self.pp > 1


class Train(Section):
    steps: Count = 1000
    epochs: Annotated[Float, Field(gt=0)] | None = None
    global_batch_size: Count = 32
    micro_batch_size: Count = 8
    seed: Natural = 0
    start_from: Folder | None = None
    dtype: AnyCase[Literal["auto", "bfloat16", "float32"]] = "auto"
    activation_checkpointing: bool = False
    compile: bool = False
    cuda_graphs: bool = False
    max_skipped_steps: Count = 5
    balancing_loss: bool = True


class Optimizer(Section):
    name: str = "adamw"
    options: dict[str, Any] = {}
    lr: Annotated[Float, Field(gt=0)] = 3e-4
    betas: tuple[Fraction, Fraction] = (0.9, 0.95)
    eps: Annotated[Float, Field(gt=0)] = 1e-8
    weight_decay: Annotated[Float, Field(ge=0)] = 0.1
    state_dtype: AnyCase[Literal["float32", "float8"]] = "float32"
    max_grad_norm: Annotated[Float, Field(gt=0)] | None = 1.0
    warmup_steps: Natural = 20
    decay: AnyCase[Literal["cosine", "linear", "constant"]] = "cosine"
    decay_until: Count | None = None
    min_lr_ratio: Annotated[Float, Field(ge=0, le=1)] = 0.1
    router_bias_rate: Annotated[Float, Field(ge=0)] = 0.0

    def is_users(self) -> bool:
        """Ours keep all their state by parameter, and make it before the first step."""
        return ":" in self.name


class Validation(Section):
    every: Natural = 100
    sequences: Natural | None = None
    files: Files | None = None
    split: str | None = None


class Checkpoint(Section):
    every: Natural = 500
    keep: Count = 3
    keep_best: bool = False


class Log(Section):
    every: Count = 10
    tensorboard: bool = False
    wandb: str | None = None
    numerics_every: Natural = 0


class Rules(NamedTuple):
    """How a job is read where no key decides. A run keeps those that it began under."""

    chat_packing: str | None = None
    """What `data.packing=auto` has meant for its conversations. A probe might not repeat that."""
    keeps_typed_text: bool = True
    """Otherwise a key that takes text has YAML's reading of it, such as 20261001 for 2026_10_01."""
    routes_config: bool = True
    """Whether a key of `model.config` goes to the nested or rotary setting that the model reads."""
    converts_conv1d: bool = True
    leaves_out_splits: bool = True
    """Whether a folder or a glob leaves out files such as test.jsonl."""
    reads_text_by_line: bool = True
    """Otherwise each text file of a `data.dataset` is one document."""
    verbatim_chats: bool = False
    """Then generation marks do not count, and nothing is added to a conversation or its text."""
    may_have_misread: bool = False
    """Whether the run may have begun on tokens that its files no longer give."""


class Job(Section):
    output_dir: Folder
    model: Model
    data: Data = Data()
    float8: Float8 = Float8()
    lora: Lora = Lora()
    parallel: Parallel = Parallel()
    train: Train = Train()
    optimizer: Optimizer = Optimizer()
    validation: Validation = Validation()
    checkpoint: Checkpoint = Checkpoint()
    log: Log = Log()

    _origins: dict[str, str] = PrivateAttr(default_factory=dict)
    _rules: Rules = PrivateAttr(default=Rules())
    _base: Path | None = PrivateAttr(default=None)
    """The folder whose weights stand in for those of `model.name`, after `train.start_from`."""
    _only_validates: bool = PrivateAttr(default=False)
    _commit: str | None = PrivateAttr(default=None)
    _asks_the_hub: bool = PrivateAttr(default=True)
    """False on a rank for which another fetches the model."""
    _new_tokens: dict[int, str] | None = PrivateAttr(default=None)
    """Those that `data.tokenizer` adds to the model's own, once they are known."""

    @property
    def rules(self) -> Rules:
        return self._rules

    def is_on_the_hub(self) -> bool:
        return self.model.name is not None and not os.path.isabs(self.model.name)

    def revision(self) -> str | None:
        """The commit of `model.name` that the run began on, or else what the job asks for."""
        return self._commit or self.model.revision

    def with_own_base(self) -> "Job":
        """The job for those who read pretrained weights: `model.name` says where they are."""
        if self._base is None:
            return self
        if not self._base.is_dir():
            raise JobError(
                f"{self._base} is missing, and held the weights on which that run trains its "
                "adapters. Restore it from a copy."
            )
        job = self.model_copy(deep=True)
        job.data.tokenizer = self.data.tokenizer or self.model.name or "bytes"
        job.model = Model(name=str(self._base), trust_remote_code=self.model.trust_remote_code)
        job._base = job._commit = job._new_tokens = None
        return job

    def error(self, key: str, message: str) -> JobError:
        """An error about a dotted key, which says where the user set it."""
        return JobError(printable(f"{origin(self._origins, key)}: {key}: {message}"))

    def set_default(self, key: str, value: Any) -> None:
        """Gives a dotted key a value, unless it was given one."""
        name, leaf = key.split(".")
        section: Section = getattr(self, name)
        if leaf not in section.model_fields_set:
            setattr(self, name, section.model_copy(update={leaf: value}))

    def flat(self) -> dict[str, Any]:
        """Every dotted key with its value, as JSON holds it."""
        flat: dict[str, Any] = {}
        for name, value in self.model_dump(mode="json").items():
            is_section = isinstance(value, dict)
            flat |= {f"{name}.{k}": v for k, v in value.items()} if is_section else {name: value}
        return flat

    def micro_batches(self, dp_size: int, sequences: int | None = None) -> int:
        """How many each data-parallel rank takes of `sequences`, by default of a global batch.

        It is the same on all, since every micro-batch has collectives.
        """
        sequences = self.train.global_batch_size if sequences is None else sequences
        return math.ceil(sequences / dp_size / self.train.micro_batch_size)

    def fewest_ranks(self) -> int:
        """The ranks that the layout takes, with few shards if `parallel.dp_shard` is not set."""
        parallel = self.parallel
        within = parallel.cp * parallel.tp
        shards = parallel.dp_shard or parallel.ep // math.gcd(parallel.ep, within)
        return parallel.pp * parallel.dp_replicate * shards * within

    def layout(self, world_size: int, ranks_per_node: int) -> Layout:
        """The size of each mesh axis. Raises if the ranks do not fit."""
        tp, cp, replicas = self.parallel.tp, self.parallel.cp, self.parallel.dp_replicate
        pp, ep = self.parallel.pp, self.parallel.ep
        shards = self.parallel.dp_shard or max(1, world_size // (pp * replicas * cp * tp))
        layout = Layout(pp=pp, dp_replicate=replicas, dp_shard=shards, cp=cp, tp=tp, ep=ep)
        if layout.world_size != world_size:
            axes = {name: n for name, n in reversed(layout.named().items()) if name != "ep"}
            raise JobError(
                f"impossible layout: {' × '.join(f'parallel.{name}' for name in axes)} is "
                f"{' × '.join(map(str, axes.values()))} = {layout.world_size}, but the world size "
                f"is {world_size}. Change these keys or --nproc-per-node."
            )
        if (layout.fsdp * tp) % layout.ep:
            raise self.error(
                "parallel.ep",
                f"it regroups the ranks of parallel.dp_shard × parallel.cp × parallel.tp, and "
                f"{layout.ep} does not divide their {layout.fsdp * tp}. Lower it, or add ranks.",
            )
        if self.data.sequence_length % cp:
            raise self.error(
                "parallel.cp",
                f"{cp} does not divide data.sequence_length, which is {self.data.sequence_length}.",
            )
        if ranks_per_node % tp:
            raise self.error(
                "parallel.tp",
                f"tensor parallelism stays inside a node, and {tp} does not divide a node's "
                f"{ranks_per_node} ranks. Use parallel.dp_shard across nodes.",
            )
        if self._only_validates:  # the rest is about the batch of a step
            return layout
        if self.train.global_batch_size < shards * replicas:
            raise self.error(
                "train.global_batch_size",
                f"{self.train.global_batch_size} sequences leave some of the {shards * replicas} "
                "data-parallel ranks idle. Raise it, or use fewer ranks.",
            )
        count = self.micro_batches(layout.dp)
        is_looped = self.parallel.stages_per_rank() > 1
        if count < layout.pp or (is_looped and count % layout.pp):
            raise self.error(
                "parallel.pp",
                f"{self.parallel.schedule} needs {'a multiple of' if is_looped else 'at least'} "
                f"{layout.pp} micro-batches in a step, and a rank has {count}. Change "
                "train.global_batch_size or train.micro_batch_size.",
            )
        return layout


def origin(origins: dict[str, str], key: str) -> str:
    """Where `key` was set, or else its nearest parent."""
    while key and key not in origins:
        key = key.rpartition(".")[0]
    return origins.get(key, "job")
