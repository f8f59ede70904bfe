"""Which files a job trains and validates on: globs, folders and datasets of the hub."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from fp8dist.launch.data import dataset, formats
from fp8dist.launch.data.cache import Cache, name_of
from fp8dist.launch.data.dataset import Listing, Loader
from fp8dist.launch.job import Job
from fp8dist.launch.job.schema import Part

# What Spark, `datasets` and people leave beside the data, some of it with a data suffix.
_NOT_DATA = re.compile(
    r"[._].*|(readme|licen[cs]e)(\.\w+)?|cache-\w+\.arrow"
    r"|(dataset_infos?|dataset_dict|state|config)\.json",
    re.IGNORECASE,
)
_HELD_OUT_NAME = re.compile(
    r"(?<![a-z])(test(ing|set)?|val(id|idation)?|dev|eval(uation)?|h[eo]ld.?out)(?![a-z])",
    re.IGNORECASE,
)


class Source(NamedTuple):
    """Files whose documents count as one body of text."""

    key: str
    """The job key that named them."""
    files: list[str]
    """Paths, or URLs on the hub."""
    field: str
    weight: float = 1.0
    dataset: str | None = None
    listing: Listing | None = None


class Sources(NamedTuple):
    training: list[Source]
    validation: Source | None
    notes: list[str]
    """What the user may not expect of the choice."""


def find(job: Job, cache: Cache) -> Sources:
    """The job's files. Each counts once, and a validation file is never trained on."""
    data, chooser = job.data, _Chooser(job, cache)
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
        if job._only_validates:
            return Sources([], validation, chooser.notes)
    training = [chooser.source(key, part) for key, part in (data.parts() or {"data": own}).items()]
    return Sources(training, validation, chooser.notes)


class _Chooser:
    """Remembers the files that it has given out, and what it has passed over."""

    def __init__(self, job: Job, cache: Cache) -> None:
        self.job, self.cache = job, cache
        self.taken: set[str] = set()
        self.notes: list[str] = []

    def source(self, section: str, part: Part) -> Source:
        key = f"{section}.dataset" if part.dataset else f"{section}.files"
        if part.files and part.dataset:
            raise self.job.error(section, "give either files or a dataset, not both.")
        listing = self._listing(section, part) if part.dataset else None
        if listing:
            files = [*listing.files]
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
        return Source(
            key, files, part.field or self.job.data.field, part.weight, part.dataset, listing
        )

    def _matches(self, key: str, name: str) -> list[str]:
        """A file that is named in full is data, whatever it is called."""
        if os.path.isfile(name):
            return [name]
        found = [name] if os.path.isdir(name) else glob.glob(name, recursive=True)
        found = sorted(map(os.path.abspath, found))
        if all(map(os.path.isdir, found)):
            found = sorted({path for folder in found for path in self._below(folder)})
        files = [path for path in found if not os.path.isdir(path)]
        if not self.job.data.check_files:
            return files
        data = [path for path in files if _is_data(path)]
        if not data:
            raise self.job.error(key, f"found no data file in {name}. {formats.KNOWN}")
        # A folder is worth a word only if the pattern has not gone into it.
        entered = {os.path.dirname(path) for path in found}
        self._note("Left out, as no data files", sorted({*found} - {*data} - entered))
        is_for_training = key.startswith("data") and self.job.rules.leaves_out_splits
        return self._without_held_out(key, name, data) if is_for_training else data

    def _below(self, folder: str) -> Iterator[str]:
        ours = {str(self.job.output_dir), str(self.job.data.cache_dir)}
        for parent, folders, names in os.walk(folder, onerror=_raise, followlinks=True):
            folders[:] = [
                name
                for name in folders
                if not name.startswith((".", "_")) and os.path.join(parent, name) not in ours
            ]
            yield from (os.path.join(parent, name) for name in names if not name.startswith("."))

    def _without_held_out(self, key: str, name: str, files: list[str]) -> list[str]:
        """Only a word that the folder or the pattern does not have itself marks a split."""
        asked = Counter(_held_out_words(os.path.abspath(name)))
        held_out = [path for path in files if Counter(_held_out_words(path)) - asked]
        if held_out == files:
            raise self.job.error(
                key,
                f"{name} has only held-out splits: {some_of(files)}. "
                "To train on one, name it in full.",
            )
        self._note("Left out, as held-out splits (name a file in full to train on it)", held_out)
        return sorted({*files} - {*held_out})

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

    def _listing(self, section: str, part: Part) -> Listing:
        """Where the hub cannot be reached, the last answer that it gave holds."""
        name = name_of("listing", part.dataset, part.subset, part.split)
        self.cache.claim([name])
        try:
            found = dataset.listing(self.job, section, part)
            self.cache.remember(name, found._asdict())
        except dataset.UnreachableError:
            if (known := self.cache.recall(name)) is None:
                raise
            self.notes.append(f"The hub cannot be reached. Using {part.dataset} as it last was.")
            return Listing(known["files"], Loader(*known["loader"]))
        return found

    def _note(self, what: str, paths: list[str]) -> None:
        if paths:
            self.notes.append(f"{what}: {some_of(paths)}.")


def some_of(paths: list[str]) -> str:
    """The first few, for a message."""
    return ", ".join(paths[:3]) + (f" and {len(paths) - 3:,} more" if paths[3:] else "")


def _held_out_words(path: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", path)  # as in TestData
    return [word[0].lower() for word in _HELD_OUT_NAME.finditer(spaced)]


def _is_data(path: str) -> bool:
    return formats.kind(path) is not None and not _NOT_DATA.fullmatch(os.path.basename(path))


def _raise(error: OSError) -> None:
    raise error  # `os.walk` would pass over a folder that it may not read
