"""The hooks that make a root module's forward a round, which begins by agreeing on weight amaxes.

Nothing can tell reliably that a weight has changed, so nothing is carried from one forward to the
next. A layer that is used outside a round agrees on its own amax.
"""

from typing import Any

import torch
from torch import nn

from fp8dist import compat
from fp8dist.linear import weight_table
from fp8dist.linear.state import Round, state_of, tied_states

NO_PARTIAL_RESHARD = (
    "FSDP cannot combine a float8 gather with an integer reshard_after_forward. Pass True or False."
)


def add_hooks(root: nn.Module) -> None:
    """Makes each forward of `root` a round, unless it runs within one."""
    if not compat.has_hook(root, _begin):
        root.register_forward_pre_hook(_begin)
        root.register_forward_hook(_end, always_call=True)


def remove_hooks(root: nn.Module) -> None:
    compat.remove_hook(root, _begin)
    compat.remove_hook(root, _end)


def add_fsdp_hooks(root: nn.Module) -> None:
    """Like `add_hooks`, but ahead of FSDP's hook, and like it, eager in a compiled model."""
    if not compat.has_hook(root, _begin_eagerly):
        root.register_forward_pre_hook(_begin_eagerly, prepend=True)
        root.register_forward_hook(_end_eagerly, always_call=True)


def begin_for_fsdp(layer: nn.Module) -> None:
    """Begins the round early if PyTorch's `fully_shard` put its hook ahead of ours."""
    for root in reversed(compat.modules_being_called()):
        late = compat.has_hook(root, _begin) and not compat.has_hook(root, _begin_eagerly)
        if not late or not compat.is_fsdp_managed(root) or layer not in set(root.modules()):
            continue
        if any(compat.fsdp_reshards_partly(module) for module in root.modules()):
            raise ValueError(NO_PARTIAL_RESHARD)
        add_fsdp_hooks(root)
        for state in tied_states([root]):
            state.tied = True
        _open(root)
        return


def _begin(root: nn.Module, args: Any) -> None:
    # Compiled layers agree within their graph.
    if not torch.compiler.is_compiling() and not compat.has_hook(root, _begin_eagerly):
        _open(root)


def _open(root: nn.Module, args: Any = None) -> None:
    _end(root, None, None)  # a KeyboardInterrupt skips the hook that ends a round
    round, entries = None, {}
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
        if (entry := weight_table.entry_for(layer, state)) is not None:
            entries[state] = entry
    if round is None:
        return
    root.__dict__["_float8_round"] = round
    if not entries:
        return
    for state, table in zip(entries, weight_table.agree([*entries.values()]), strict=True):
        state.weight_amax = table
    if table.is_cuda:
        round.ready = torch.Event(table.device)
        round.ready.record()


def _end(root: nn.Module, args: Any, output: Any) -> None:
    if not torch.compiler.is_compiling() and (round := root.__dict__.pop("_float8_round", None)):
        round.ended, round.last_input = True, None


_begin_eagerly = compat.never_compiled(_open)
_end_eagerly = compat.never_compiled(_end)
