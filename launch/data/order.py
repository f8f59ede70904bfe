"""Which sequences are held out, and in which order a job trains on the rest."""

from collections.abc import Sequence
from fractions import Fraction

from fp8dist.launch.data.corpus import Corpus, Tokens
from fp8dist.launch.data.sources import some_of
from fp8dist.launch.data.words import Words
from fp8dist.launch.job import Job
from fp8dist.launch.job.seeds import shuffled


class Order:
    """Maps a position in training or validation to its sequence, from the seed alone.

    Sources take turns by their weights. Each is shuffled anew whenever it has been used up.
    """

    def __init__(self, job: Job, corpus: Corpus) -> None:
        self.job, self.corpus = job, corpus
        self.length, self.seed = job.data.sequence_length, job.train.seed
        weights = [Fraction(str(tokens.source.weight)) for tokens in corpus.training]
        shares = [weight / sum(weights) for weight in weights]
        self.ratios = _ratios(shares)
        self.totals = [tokens.sequences(self.length) for tokens in corpus.training]
        wanted = job.validation.sequences
        if corpus.validation is not None:
            self._check_size(corpus.validation, 0, 1)
            available = corpus.validation.sequences(self.length)
            self.held_out = available if wanted is None else min(wanted, available)
            self.withheld = [0] * len(weights)
        else:
            fitting = min(n // 50 / part for n, part in zip(self.totals, shares, strict=True))
            self.held_out = min(256, max(1, int(fitting))) if wanted is None else wanted
            self.withheld = _turns_before(self.held_out, self.ratios)
        batch = _turns_before(
            0 if job._only_validates else job.train.global_batch_size, self.ratios
        )
        for tokens, withheld, needed in zip(corpus.training, self.withheld, batch, strict=True):
            self._check_size(tokens, withheld, max(1, needed))
        self.epoch = sum(self.totals) - sum(self.withheld)
        """How many sequences there are to train on."""

    def training(self, position: int) -> Words:
        """A sequence, and one more word for its last target."""
        source, turn = _turn(position, self.ratios)
        size = self.totals[source] - self.withheld[source]
        epoch, index = divmod(turn, size)
        index = shuffled(index, size, self.seed, "epoch", epoch)
        return self._read(self.corpus.training[source], self.withheld[source] + index)

    def validation(self, position: int) -> Words:
        if self.corpus.validation is not None:
            return self._read(self.corpus.validation, position)
        source, turn = _turn(position, self.ratios)
        return self._read(self.corpus.training[source], turn)

    def _read(self, tokens: Tokens, index: int) -> Words:
        index = shuffled(index, tokens.sequences(self.length), self.seed, "split")
        return tokens.read(index * self.length, self.length + 1)

    def _check_size(self, tokens: Tokens, withheld: int, batch: int) -> None:
        name, key = some_of(tokens.source.files), tokens.source.key
        notes = "".join(f" {note}" for note in self.corpus.notes)
        if not tokens.targets and (tokens.length or tokens.packing != "stream"):
            raise self.job.error(key, f"no token of {name} is a target.{notes}")
        if tokens.sequences(self.length) < withheld + batch:
            needed = (withheld + batch) * self.length + (tokens.packing == "stream")
            raise self.job.error(
                key,
                f"too little data: {tokens.length:,} tokens in {name}, and a batch of {batch} with "
                f"{withheld} held-out sequences of {self.length} needs {needed:,}. Add data, or "
                f"lower data.sequence_length or train.global_batch_size.{notes}",
            )


Ratios = Sequence[tuple[int, int]]


def _ratios(shares: Sequence[Fraction]) -> Ratios:
    """Each source's share of what those before it leave. As integers, which are far quicker."""
    ratios, left = [], Fraction(1)
    for share in shares:
        ratios.append((share / left).as_integer_ratio())
        left -= share
    return ratios


def _turns_before(position: int, ratios: Ratios) -> list[int]:
    """How many of the first positions go to each source.

    The first source takes its share, rounded, and the others divide the rest in the same way.
    """
    turns = []
    for part, whole in ratios:
        turns.append((position * part + whole // 2) // whole)
        position -= turns[-1]
    return turns


def _turn(position: int, ratios: Ratios) -> tuple[int, int]:
    """The source of a position, and how many turns it has had before."""
    for source, (part, whole) in enumerate(ratios):
        turns, rest = divmod(position * part + whole // 2, whole)
        if rest + part >= whole:  # one more position would give it one more turn
            return source, turns
        position -= turns
    raise AssertionError("the last source takes all that is left")
