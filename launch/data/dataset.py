"""`data.dataset`: the files of a split, and the rows that `load_dataset` gives for them."""

import dataclasses
import glob
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import fsspec

from fp8dist.launch.data import formats, tables
from fp8dist.launch.data.formats import Record
from fp8dist.launch.job import Job, JobError
from fp8dist.launch.job.schema import Part
from fp8dist.text import one_line


class Loader(NamedTuple):
    """One of the builders of `datasets`, with what the dataset's card sets for it."""

    builder: str
    options: dict[str, Any]

    def adds_nothing(self, path: str) -> bool:
        """Whether our own reader gives the file's rows too. It can name the line of a fault."""
        kind = formats.kind(path)
        usual = ("csv", {"sep": "\t"}) if kind == "tsv" else (kind, {})
        return self == usual and kind != "text"


class UnreachableError(JobError):
    pass


class Listing(NamedTuple):
    """A split, in a form that JSON can hold."""

    files: dict[str, tuple[int, str] | None]
    """For a file on the hub, its size and the hash of its content."""
    loader: Loader


def listing(job: Job, section: str, part: Part) -> Listing:
    """Raises `UnreachableError` if the hub does not answer."""
    import datasets

    assert part.dataset
    name, subset, split, revision = part.dataset, part.subset, part.split, None
    key = "data.dataset" if section == "validation" else f"{section}.dataset"
    if "@" in name and not os.path.isdir(name):
        name, _, revision = name.partition("@")
    # With its own cache, `datasets` would answer from that offline, and name no files.
    with _explained(job, key, name), tempfile.TemporaryDirectory() as scratch:
        builder = datasets.load_dataset_builder(name, subset, revision=revision, cache_dir=scratch)
    config, common = builder.config, vars(datasets.BuilderConfig())
    splits = {str(split): files for split, files in (config.data_files or {}).items()}
    if split not in splits:
        message = f"{name} has no split '{split}'. Choose from: {', '.join(splits)}."
        raise job.error(f"{section}.split", message)
    defaults = builder.BUILDER_CONFIG_CLASS()
    options = {
        field.name: value.to_dict() if isinstance(value, datasets.Features) else value
        for field in dataclasses.fields(config)
        if field.name not in common
        and (value := getattr(config, field.name)) != getattr(defaults, field.name)
    }
    with _explained(job, key, name):
        files = {path: _stamp(path) if "://" in path else None for path in splits[split]}
    return Listing(files, Loader(builder.name, options))


def check_access(job: Job, key: str, dataset: str, path: str) -> None:
    """A gated dataset shows its card and its list of files to all, and refuses only its data."""
    with _explained(job, key, dataset), formats.open_raw(path) as file:
        file.read(1)


def records(path: str, loader: Loader) -> Iterator[Record]:
    import datasets

    datasets.logging.set_verbosity(datasets.logging.CRITICAL)  # it logs each error that it raises
    options = dict(loader.options)
    if "features" in options:
        options["features"] = datasets.Features.from_dict(options["features"])
    try:
        # Streaming stores nothing, but leaves a lock file in the cache.
        with tempfile.TemporaryDirectory() as scratch:
            given = {"data_files": glob.escape(path), "cache_dir": scratch, **options}
            builder = datasets.load_dataset_builder(loader.builder, **given)
            rows = builder.as_streaming_dataset(split="train").with_format("arrow")
        yield from tables.numbered(tables.rows_of(rows.iter(64)))
    except Exception as error:  # each builder has a parser, and errors, of its own
        raise JobError(f"{path}: datasets cannot read it ({one_line(error)}).") from None


def _stamp(url: str) -> tuple[int, str]:
    """A URL names a commit, which also changes when only the README does."""
    filesystem, path = fsspec.url_to_fs(url)
    found = filesystem.info(path)
    return found["size"], found.get("blob_id") or url


@contextmanager
def _explained(job: Job, key: str, name: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, HfHubHTTPError

    try:
        yield
    except Exception as error:  # the hub client raises many unrelated types
        causes = [*_causes(error)]
        if any(isinstance(cause, GatedRepoError) for cause in causes):
            raise job.error(
                key,
                f"{name} is a gated dataset. Ask for access on its page on the hub, and then run "
                "`hf auth login` or set HF_TOKEN.",
            ) from None
        codes = [one.response.status_code for one in causes if isinstance(one, HfHubHTTPError)]
        is_down = any(code == 429 or code >= 500 for code in codes)
        if is_down or any(isinstance(cause, ConnectionError | TimeoutError) for cause in causes):
            advice = "Run `fp8dist tokenize` with this job where the hub can be reached."
            raise UnreachableError(str(job.error(key, f"{one_line(error)}. {advice}"))) from None
        raise job.error(key, one_line(error)) from None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
