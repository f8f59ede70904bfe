"""Which files a job trains and validates on: globs, folders and datasets of the hub."""

import glob
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from fp8dist.launch.data import formats
from fp8dist.launch.job import Job, Part
from fp8dist.text import one_line

# What Spark, `datasets` and people leave beside the data, some of it with a data suffix.
_NOT_DATA = re.compile(
    r"[._].*|(readme|licen[cs]e)(\.\w+)?|cache-\w+\.arrow"
    r"|(dataset_infos?|dataset_dict|state|config)\.json",
    re.IGNORECASE,
)
_HELD_OUT_NAME = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])")


class Source(NamedTuple):
    """Files whose documents count as one body of text."""

    key: str
    """The job key that named them."""
    files: list[str]
    """Paths, or URLs on the hub."""
    field: str
    weight: float = 1.0


class Sources(NamedTuple):
    training: list[Source]
    validation: Source | None
    notes: list[str]
    """What the user may not expect of the choice."""


def find(job: Job) -> Sources:
    """The job's files. Each counts once, and a validation file is never trained on."""
    data, chooser = job.data, _Chooser(job)
    own = Part(
        files=data.files, dataset=data.dataset, subset=data.subset, split=data.split, weight=1
    )
    if data.mixture and (data.files or data.dataset):
        raise job.error("data.mixture", "move data.files or data.dataset into the mixture.")
    validation = None
    if job.validation.split and not data.dataset:
        raise job.error("validation.split", "names a split of data.dataset, which is not set.")
    if job.validation.files or job.validation.split:
        split = job.validation.split
        held_out = own.model_copy(update={"split": split}) if split else Part(weight=1)
        held_out.files = job.validation.files
        validation = chooser.source("validation", held_out)
    training = [chooser.source(key, part) for key, part in (data.parts() or {"data": own}).items()]
    return Sources(training, validation, chooser.notes)


class _Chooser:
    """Remembers the files that it has given out, and what it has passed over."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.taken: set[str] = set()
        self.notes: list[str] = []

    def source(self, section: str, part: Part) -> Source:
        key = f"{section}.dataset" if part.dataset else f"{section}.files"
        if part.files and part.dataset:
            raise self.job.error(section, "give either files or a dataset, not both.")
        if part.dataset:
            files = self._of_dataset(section, part)
        elif part.subset or part.split != "train":
            raise self.job.error(section, "subset and split need a dataset.")
        elif part.files:
            files = [path for name in part.files for path in self._matches(key, name)]
        elif section == "data":
            files = [formats.BUILT_IN]
        else:
            raise self.job.error(section, "give its files, or a dataset.")
        if self.job.data.check_files:
            files = self._once(key, files)
        return Source(key, files, part.field or self.job.data.field, part.weight)

    def _matches(self, key: str, name: str) -> list[str]:
        """A file that is named in full is data, whatever it is called."""
        if os.path.isfile(name):
            return [name]
        found = [name] if os.path.isdir(name) else glob.glob(name, recursive=True)
        found = sorted(map(os.path.abspath, found))
        if all(map(os.path.isdir, found)):
            found = sorted({path for folder in found for path in self._below(folder)})
            self._mention_splits(name, found)
        files = [path for path in found if not os.path.isdir(path)]
        if not self.job.data.check_files:
            return files
        data = [path for path in files if _is_data(path)]
        if not data:
            raise self.job.error(key, f"found no data file in {name}. {formats.KNOWN}")
        # A folder is worth a word only if the pattern has not gone into it.
        entered = {os.path.dirname(path) for path in found}
        self._note("Left out, as no data files", sorted({*found} - {*data} - entered))
        return data

    def _below(self, folder: str) -> Iterator[str]:
        ours = {str(self.job.output_dir), str(self.job.data.cache_dir)}
        for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
            folders[:] = [
                name
                for name in folders
                if not name.startswith((".", "_")) and os.path.join(parent, name) not in ours
            ]
            yield from (os.path.join(parent, name) for name in names if not name.startswith("."))

    def _mention_splits(self, folder: str, files: list[str]) -> None:
        held_out = [path for path in files if _HELD_OUT_NAME.search(os.path.relpath(path, folder))]
        if held_out != files:
            self._note("Taken with the rest of the folder (data.dataset takes one split)", held_out)

    def _once(self, key: str, files: list[str]) -> list[str]:
        """Links lead to the same file, and so do a packed and an unpacked copy."""
        chosen: list[str] = []
        repeated: list[str] = []
        for path in files:
            identity = formats.unpacked_name(path if "://" in path else os.path.realpath(path))
            (repeated if identity in self.taken else chosen).append(path)
            self.taken.add(identity)
        if not chosen:
            raise self.job.error(key, f"{files[0]} is already used for validation or in a mixture.")
        self._note("Left out, as already taken for training or validation", repeated)
        return chosen

    def _of_dataset(self, section: str, part: Part) -> list[str]:
        """`datasets` knows the hub's layouts. Its URLs name a commit, so their content is fixed."""
        import datasets

        assert part.dataset
        key = "data.dataset" if section == "validation" else f"{section}.dataset"
        name, revision = part.dataset, None
        if "@" in name and not os.path.isdir(name):
            name, _, revision = name.partition("@")
        try:
            builder = datasets.load_dataset_builder(name, part.subset, revision=revision)
        except Exception as error:  # the hub client raises many unrelated types
            raise self.job.error(key, one_line(error)) from None
        splits = {str(split): files for split, files in (builder.config.data_files or {}).items()}
        if part.split not in splits:
            message = f"{name} has no split '{part.split}'. Choose from: {', '.join(splits)}."
            raise self.job.error(f"{section}.split", message)
        return list(splits[part.split])

    def _note(self, what: str, paths: list[str]) -> None:
        if paths:
            self.notes.append(f"{what}: {some_of(paths)}.")


def some_of(paths: list[str]) -> str:
    """The first few, for a message."""
    return ", ".join(paths[:3]) + (f" and {len(paths) - 3:,} more" if paths[3:] else "")


def _is_data(path: str) -> bool:
    return formats.kind(path) is not None and not _NOT_DATA.fullmatch(os.path.basename(path))


def _raise(error: OSError) -> None:
    raise error  # `os.walk` would pass over a folder that it may not read
