"""Agrees on all sharded weights' amaxes in one all-reduce as a root module's forward begins.

Nothing can tell reliably that a weight has changed, so nothing is carried from one forward to the
next. A layer that is used outside a round agrees on its own amax.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fp8dist import _torch, kernels
from fp8dist.config import bytes_suffice
from fp8dist.kernels import Block, count_blocks
from fp8dist.linear.state import LayerState, Round, state_of
from fp8dist.scaling import dynamic
from fp8dist.scaling.spans import Spans, joint_groups, matrix_spans
from fp8dist.tensor.casts import is_float8

NO_PARTIAL_RESHARD = (
    "FSDP cannot combine a float8 gather with an integer reshard_after_forward. Pass True or False."
)


def add_hooks(root: nn.Module) -> None:
    """Makes each forward of `root` a round, unless it runs within one."""
    if not _torch.has_hook(root, _begin):
        root.register_forward_pre_hook(_begin)
        root.register_forward_hook(_end, always_call=True)


def remove_hooks(root: nn.Module) -> None:
    _torch.remove_hook(root, _begin)
    _torch.remove_hook(root, _end)


def add_fsdp_hooks(root: nn.Module) -> None:
    """Like `add_hooks`, but ahead of FSDP's hook, and like it, eager in a compiled model."""
    if not _torch.has_hook(root, _begin_eagerly):
        root.register_forward_pre_hook(_begin_eagerly, prepend=True)
        root.register_forward_hook(_end_eagerly, always_call=True)


def begin_for_fsdp(layer: nn.Module) -> None:
    """Begins the round early if PyTorch's `fully_shard` put its hook ahead of ours."""
    for root in reversed(_torch.modules_being_called()):
        late = _torch.has_hook(root, _begin) and not _torch.has_hook(root, _begin_eagerly)
        if not late or not _torch.is_fsdp_managed(root) or layer not in set(root.modules()):
            continue
        if any(_torch.fsdp_reshards_partly(module) for module in root.modules()):
            raise ValueError(NO_PARTIAL_RESHARD)
        add_fsdp_hooks(root)
        for module in tied_layers([root]):
            module._float8.tied = True  # type: ignore[union-attr]
        _open(root)
        return


def tied_layers(roots: Sequence[nn.Module]) -> list[nn.Module]:
    """The float8 layers whose weight another module under `roots` holds too."""
    holders: dict[int, list[nn.Module]] = {}
    for module in dict.fromkeys(module for root in roots for module in root.modules()):
        for parameter in module.parameters(recurse=False):
            holders.setdefault(id(parameter), []).append(module)
    shared = {key: group for key, group in holders.items() if len(group) > 1}
    return [
        m for key, group in shared.items() for m in group if state_of(m) and id(m.weight) == key
    ]


def gathers_float8(state: LayerState) -> bool:
    """Whether FSDP gathers this layer's weight in float8."""
    casts = state.config.casts
    suffice = bytes_suffice(state.config, casts.weight, casts.weight_for_grad_input)
    return state.wants_float8_gather and suffice and not state.tied


def scales_travel_with_data(weight: DTensor, spans: Spans, block: Block) -> bool:
    """Whether FSDP gathers the scales beside the bytes, as it can for small blocks on even shards.

    A table of all such amaxes would be an eighth as large as the weights.
    """
    rows, columns = spans
    if block[0] != 1 or block[1] is None or columns.splits(block[1]) or not rows.cuts:
        return False
    # FSDP's own axis comes before the tensor-parallel one, and must split the rows.
    first = next(p for p in weight.placements if not p.is_replicate())
    axis = weight.placements.index(first)
    splits_rows = first.dim == 0 and weight.device_mesh.size(axis) > 1  # type: ignore[attr-defined]
    ranks = 1
    for cut in rows.cuts:
        ranks *= cut.ranks
    return splits_rows and weight.shape[0] % ranks == 0


def weight_spans(weight: DTensor) -> Spans:
    return matrix_spans(weight.device_mesh, weight.placements, weight.shape)


def agree(weights: Sequence[tuple[DTensor, Block]]) -> list[Tensor]:
    """The amax of every block of each global weight. Weights on one mesh share an all-reduce."""
    tables: dict[int, Tensor] = {}
    meshes: dict[DeviceMesh, list[int]] = {}
    for index, (weight, _) in enumerate(weights):
        meshes.setdefault(weight.device_mesh, []).append(index)
    for mesh, indices in meshes.items():
        requests, all_spans = [], []
        for weight, block in (weights[index] for index in indices):
            all_spans.append(weight_spans(weight))
            local = _torch.local_tensor(weight).detach()
            requests.append((local, block, dynamic.offset(all_spans[-1], block)))
        filled = [
            dynamic.to_table(amax, spans, block, everywhere=True)
            for amax, spans, (_, block, _) in zip(
                kernels.amax_many(requests), all_spans, requests, strict=True
            )
        ]
        if filled[0].device.type not in (mesh.device_type, "meta"):  # offloaded to the CPU
            filled = [table.to(mesh.device_type, non_blocking=True) for table in filled]
        groups = {group: None for spans in all_spans for span in spans for group in span.groups()}
        if groups:
            filled = dynamic.all_reduce_amax(filled, joint_groups(mesh, sorted(groups)))
        tables.update(zip(indices, filled, strict=True))
    return [tables[index] for index in range(len(weights))]


def shard_amax(table: Tensor, spans: Spans, block: Block) -> Tensor:
    """The part of a weight's table that this rank's shard touches."""
    starts, lengths = zip(*(span.bounds() for span in spans), strict=True)
    offset = dynamic.offset(spans, block)
    shape = [count_blocks(*args) for args in zip(lengths, block, offset, strict=True)]
    return dynamic.window(table, dynamic.first_blocks(starts, block), shape)


def _table_block(layer: nn.Module, state: LayerState) -> Block | None:
    """The block shape of the layer's entry in the table, if it needs one."""
    weight = layer.weight
    if not isinstance(weight, DTensor) or not isinstance(weight, nn.Parameter):
        return None
    target = state.casts().weight
    if target is None or not dynamic.needs_amax(target) or is_float8(weight):
        return None
    block, spans = target.format.block, weight_spans(weight)
    if _torch.is_fsdp_managed(layer):
        # A weight gathered in high precision may be rounded on the way, which changes its amax.
        in_table = gathers_float8(state) and not scales_travel_with_data(weight, spans, block)
        return block if in_table else None
    return block if dynamic.splitting_groups(spans, block) else None


def _begin(root: nn.Module, args: Any) -> None:
    # Compiled layers agree within their graph.
    if not torch.compiler.is_compiling() and not _torch.has_hook(root, _begin_eagerly):
        _open(root)


def _open(root: nn.Module, args: Any = None) -> None:
    _end(root, None, None)  # a KeyboardInterrupt skips the hook that ends a round
    round, states, weights = None, [], []
    for layer in root.modules():
        state = state_of(layer)
        if state is None:
            continue
        # If the root itself is recomputed, selective checkpointing expects the same ops again.
        if (current := state.current_round()) is not None and current.root != id(root):
            continue
        round = round or Round(root)
        state.round, state.weight_amax = round, None
        state.forget_rehearsal()  # here too, for layers that are compiled
        if (block := _table_block(layer, state)) is not None:
            states.append(state)
            weights.append((layer.weight, block))
    if round is None:
        return
    root.__dict__["_float8_round"] = round
    if not weights:
        return
    for state, table in zip(states, agree(weights), strict=True):  # type: ignore[arg-type]
        state.weight_amax = table
    if table.is_cuda:
        round.ready = torch.Event(table.device)
        round.ready.record()


def _end(root: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling() and (round := root.__dict__.pop("_float8_round", None)):
        round.ended, round.last_input = True, None


_begin_eagerly = _torch.never_compiled(_open)
_end_eagerly = _torch.never_compiled(_end)
