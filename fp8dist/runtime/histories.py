"""The update of delayed scaling's histories at the end of a step."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fp8dist.scaling import delayed
from fp8dist.scaling.spans import MeshAxis, joint_groups
from fp8dist.weights import WeightState


class _Peers(NamedTuple):
    """The ranks that share a history, and its device."""

    mesh: DeviceMesh | None
    axes: tuple[MeshAxis, ...]
    named: tuple[MeshAxis, ...]
    """The data- and context-parallel groups that the user has named."""
    device: torch.device


class HistoryUpdate:
    """Collects histories, of any number of models, so that the same ranks meet only once."""

    def __init__(self) -> None:
        self._batches: dict[_Peers, list[delayed.AmaxHistory]] = {}

    def add(self, weight: WeightState, named: tuple[MeshAxis, ...]) -> None:
        for history in weight.histories.values():
            history.notice_writes()
            peers = _Peers(weight.mesh, weight.mesh_axes, named, history.values.device)
            self._batches.setdefault(peers, []).append(history)

    @torch.no_grad()
    def run(self, group: dist.ProcessGroup | None = None) -> None:
        """Advances them all. `group` names further ranks that share them."""
        for peers, histories in self._batches.items():
            if (peers.axes or peers.named) and not dist.is_initialized():
                continue  # its job has ended
            groups = [axis.group for axis in peers.axes]
            if peers.mesh is not None:
                groups = list(joint_groups(peers.mesh, groups))
            groups += [axis.group for axis in peers.named]
            if group is not None:
                groups.append(group.group_name)
            delayed.advance(histories, list(dict.fromkeys(groups)))
