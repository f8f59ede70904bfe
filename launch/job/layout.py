"""How many ranks each kind of parallelism takes. It needs no torch."""

from typing import NamedTuple

_ALWAYS_NAMED = ("dp_replicate", "dp_shard", "tp")


class Layout(NamedTuple):
    """The world is `pp × dp_replicate × dp_shard × cp × tp`, and neighbouring ranks form `tp`.

    `ep` adds no ranks. For the weights of experts, it regroups the last three as `efsdp × ep`.
    """

    pp: int = 1
    dp_replicate: int = 1
    dp_shard: int = 1
    cp: int = 1
    tp: int = 1
    ep: int = 1

    @property
    def world_size(self) -> int:
        return self.pp * self.dp * self.cp * self.tp

    @property
    def dp(self) -> int:
        """The number of parts of a global batch."""
        return self.dp_replicate * self.dp_shard

    @property
    def fsdp(self) -> int:
        """The number of shards that FSDP makes of a dense weight."""
        return self.dp_shard * self.cp

    @property
    def efsdp(self) -> int:
        """The number of shards that FSDP makes of a rank's experts."""
        return self.fsdp * self.tp // self.ep

    def coordinates(self, rank: int) -> dict[str, int]:
        """A rank's index on each of the world's five axes, outermost first."""
        found, stride = {}, self.world_size
        for name, size in self._asdict().items():
            if name != "ep":
                stride //= size
                found[name] = rank // stride % size
        return found

    def named(self) -> dict[str, int]:
        """The axes that are worth a mention."""
        return {name: n for name, n in self._asdict().items() if n > 1 or name in _ALWAYS_NAMED}

    def __str__(self) -> str:
        return " ".join(f"{name}={size}" for name, size in self.named().items())
