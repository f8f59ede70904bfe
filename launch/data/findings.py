"""What tokenizing met in a file that the user should hear of, counted, with its first place."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from fp8dist.launch.job import JobError

_FEW_BAD_RECORDS = 10
_BAD_SHARE = 0.05
_BAD = {
    "null": "skipped, since the text is null",
    "cut": "repaired, by removing half of a surrogate pair (a cut emoji)",
    "no answer": "skipped, since the assistant has no turn",
}
_REPORTED = _BAD | {
    "too long": "skipped, since the conversation is longer than data.sequence_length",
    "split": "split, since the document is longer than data.sequence_length",
}


@dataclass
class Findings:
    counts: Counter[str] = field(default_factory=Counter)
    """Of each kind of finding, and of all `records`."""
    first: dict[str, str] = field(default_factory=dict)

    def add(self, kind: str, place: str) -> None:
        self.counts[kind] += 1
        self.first.setdefault(kind, place)


def report(files: Mapping[str, Findings]) -> list[str]:
    """A line for each kind of finding. Raises if the bad records are more than a few strays."""
    counts, first = Counter[str](), dict[str, str]()
    for path, findings in files.items():
        counts.update(findings.counts)
        first = {kind: f"{path}{place}" for kind, place in findings.first.items()} | first
    total = counts["records"]
    lines = {
        kind: f"{counts[kind]:,} of {total:,} records {what}. The first is {first[kind]}."
        for kind, what in _REPORTED.items()
        if counts[kind]
    }
    bad = sum(counts[kind] for kind in _BAD)
    if bad > max(_FEW_BAD_RECORDS, _BAD_SHARE * total):
        details = " ".join(lines[kind] for kind in _BAD if kind in lines)
        raise JobError(
            f"over {_BAD_SHARE:.0%} of the records are bad: {details} "
            "Check data.field, or clean the data."
        )
    return list(lines.values())
