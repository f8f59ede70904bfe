"""The token cache: a shard for each data file, which is checked whenever a job starts.

Jobs can share a cache. Each lists the shards that it uses, and a shard on no list is stale.
"""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock

from fp8dist.launch.data import words
from fp8dist.launch.data.findings import Findings
from fp8dist.launch.data.words import Words
from fp8dist.launch.job import Job, migrations
from fp8dist.launch.job.disk import replace_text, replacing, sha256

_FOLDER = "format-2"
_BLOCK = 1 << 16
"""Short documents are joined up to this, since each call into NumPy has a fixed cost."""


class Shard(NamedTuple):
    """The words of one data file."""

    path: Path
    length: int
    targets: int
    top_token: int
    sha256: str
    findings: Findings


def name_of(*parts: Any) -> str:
    """A file name that changes with any of `parts`."""
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:24]


class Cache:
    """`data.cache_dir`, as one job sees it. Given a `scratch` folder, it writes only there."""

    def __init__(self, job: Job, scratch: Path | None = None) -> None:
        assert job.data.cache_dir
        self.folder = self.home = job.data.cache_dir / _FOLDER
        if scratch is not None:
            self.folder = scratch / _FOLDER
            self.folder.mkdir()
            for path in (*self.home.glob("*.json"), *self.home.glob("*.tokens")):
                (self.folder / path.name).symlink_to(path)  # a write replaces the link
        self.is_private = job.data.cache_dir.is_relative_to(job.output_dir)
        # A private cache moves with its run, whose name may then change.
        label = "" if self.is_private else f"{job.output_dir.name:.40}-"
        self.own_list = self.folder / f"{label}{name_of(self.relative(job.output_dir))}.job"
        self.claimed: set[str] = set()

    def relative(self, path: str | Path) -> str:
        """A name for `path` that stays the same when the whole project moves."""
        return os.path.relpath(path, self.home)

    def claim(self, names: Iterable[str]) -> None:
        """Adds to this job's list, so that no other job drops these shards."""
        self.claimed.update(names)
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".lock"):
            replace_text(self.own_list, "\n".join(sorted({*self.claimed, *_names(self.own_list)})))

    def keep_only(self, names: Iterable[str]) -> None:
        """Makes `names` this job's list, and drops every shard that is then on no list."""
        with FileLock(self.folder / ".lock"):
            replace_text(self.own_list, "\n".join(sorted({*names})))
            used = {name for path in self.folder.glob("*.job") for name in _names(path)}
            for path in self.folder.glob("[!.]*"):
                if path.suffix != ".job" and path.name.partition(".")[0] not in used:
                    path.unlink(missing_ok=True)
        if self.is_private:
            migrations.drop_former_cache(self.folder.parent)

    def has_trace_of(self, name: str) -> bool:
        return (self.folder / f"{name}.json").exists()

    def load(self, name: str) -> Shard | None:
        """The shard, if it is finished and every byte of it is as it was written."""
        path = self.folder / f"{name}.tokens"
        if (summary := self.recall(name)) is None or not path.exists():
            return None
        if sha256([path]) != summary["sha256"]:
            return None
        findings = Findings(Counter(summary.pop("counts")), summary.pop("first"))
        return Shard(path, findings=findings, **summary)

    def load_or_write(self, name: str, chunks: Iterable[Words], findings: Findings) -> Shard:
        """Writes the shard, unless another job just has. `findings` fills as `chunks` is read."""
        path = self.folder / f"{name}.tokens"
        with FileLock(path.with_suffix(".lock")):
            if (shard := self.load(name)) is not None:
                return shard
            length, targets, top_token, digest = 0, 0, 0, hashlib.sha256()
            with replacing(path, sync=False) as file:  # the checksums catch a power cut
                for group in words.in_groups(chunks, _BLOCK):
                    block = np.concatenate(group, dtype=words.DTYPE)
                    file.write(block.data)
                    digest.update(block.data)
                    length += len(block)
                    targets += int(np.count_nonzero(block < words.NO_TARGET))
                    top_token = max(top_token, int((block & words.ID).max(initial=0)))
            summary: dict[str, Any] = {"length": length, "targets": targets, "top_token": top_token}
            summary["sha256"] = digest.hexdigest()
            self.remember(name, summary | {"counts": findings.counts, "first": findings.first})
            return Shard(path, findings=findings, **summary)

    def joint_sha256(self, shards: Sequence[Shard]) -> str:
        """The hash of the shards end to end. It takes one core a long time, so it is kept."""
        if len(shards) == 1:
            return shards[0].sha256
        name = name_of([shard.sha256 for shard in shards])
        return str(self.once(name, lambda: {"sha256": sha256(s.path for s in shards)})["sha256"])

    def once(self, name: str, find: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """Facts that stay true under this name, which are found only the first time."""
        self.claim([name])
        with FileLock(self.folder / f"{name}.lock"):
            if (known := self.recall(name)) is None:
                self.remember(name, known := find())
        return known

    def remember(self, name: str, facts: dict[str, Any]) -> None:
        with replacing(self.folder / f"{name}.json", sync=False) as file:
            file.write(json.dumps([facts, name_of(name, facts)], default=str).encode())

    def recall(self, name: str) -> dict[str, Any] | None:
        try:
            facts, checksum = json.loads((self.folder / f"{name}.json").read_bytes())
        except (FileNotFoundError, ValueError, TypeError):
            return None
        return facts if checksum == name_of(name, facts) else None


def _names(job_list: Path) -> list[str]:
    return job_list.read_text(errors="replace").split() if job_list.exists() else []
