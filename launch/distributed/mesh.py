"""The one mesh of a job, which says which ranks share what.

| ranks that differ only in | have the same                                       |
|---------------------------|-----------------------------------------------------|
| `tp`                      | tokens, loss and amaxes, and parts of each weight   |
| `cp`                      | sequences and amaxes, and shards of each weight     |
| `dp_shard`                | shards of each weight, for other sequences          |
| `dp_replicate`            | weights, for other sequences                        |
| `pp`                      | tokens, for other layers                            |
"""

from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fp8dist.launch.job.layout import Layout


class Mesh:
    """Every group of ranks that a job uses, by its purpose. Making one is a collective."""

    def __init__(self, layout: Layout, device_type: str) -> None:
        self.layout, self.device_type = layout, device_type
        self.groups: list[ProcessGroup] = []
        """All that this rank is in."""
        dense = self._view(fsdp=layout.fsdp, tp=layout.tp)
        self.pp, self.tp = dense["pp"], dense["tp"]
        self.fsdp = self._with_replicas(dense, "fsdp")
        """For `fully_shard`: `dp_shard × cp` as one axis, after `dp_replicate` if that is used."""
        self.cp: DeviceMesh | None = None
        if layout.cp > 1:
            self.cp = self._view(dp_shard=layout.dp_shard, cp=layout.cp, tp=layout.tp)["cp"]
        self.ep: DeviceMesh | None = None
        """The ranks among which the experts of a layer are divided."""
        self.expert_fsdp: DeviceMesh | None = None
        """For `fully_shard` of the experts that `ep` has divided."""
        if layout.ep > 1:
            sparse = self._view(efsdp=layout.efsdp, ep=layout.ep)
            self.ep, self.expert_fsdp = sparse["ep"], self._with_replicas(sparse, "efsdp")
        at = layout.coordinates(dense.get_rank())
        self.dp_rank = at["dp_replicate"] * layout.dp_shard + at["dp_shard"]
        """Which of the `layout.dp` parts of a global batch is this rank's."""
        self.cp_rank, self.pp_rank = at["cp"], at["pp"]

    def _view(self, **inner: int) -> DeviceMesh:
        """The world, with the ranks of one replica of one stage grouped as `inner`."""
        axes = {"pp": self.layout.pp, "dp_replicate": self.layout.dp_replicate, **inner}
        view = init_device_mesh(self.device_type, (*axes.values(),), mesh_dim_names=(*axes,))
        self.groups += view.get_all_groups()
        return view

    def _with_replicas(self, view: DeviceMesh, shards: str) -> DeviceMesh:
        return view["dp_replicate", shards] if self.layout.dp_replicate > 1 else view[shards]
