"""The hooks that begin and end a forward of any module with float8 layers."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fp8dist import compat
from fp8dist.runtime import patches, step
from fp8dist.runtime.forward import ForwardPass
from fp8dist.runtime.model import (
    ModelState,
    ensure_state,
    tied_weights,
    weights_of,
)


def attach(root: nn.Module) -> ModelState:
    """Makes one model of the float8 layers under `root`, whose forwards begin by themselves.

    Any module with several such layers may be called as the root, so each gets the hooks.
    """
    for module in root.modules():
        if module is root or _can_be_root(module):
            ensure_state(module)
            if not compat.has_hook(module, _begin):
                module.register_forward_pre_hook(_begin)
                # With `always_call`, Dynamo guards on hooks' ids, and compiles each block anew.
                module.register_forward_hook(_end, always_call=module is root)
    model = ensure_state(root).model
    model.add_all(root)
    for weight in tied_weights([root]):
        weight.tied = True
    step.watch(root)
    patches.watch_pipelines()  # here too, since a compiled forward does not
    return model


def is_attached(root: nn.Module) -> bool:
    return compat.has_hook(root, _begin)


def detach(module: nn.Module) -> None:
    compat.remove_hook(module, _begin)
    compat.remove_hook(module, _end)


def attach_before_fsdp(root: nn.Module) -> None:
    """`attach` for a sharded module, whose weights FSDP gathers before an ordinary hook runs.

    Like FSDP's own hooks, these run eagerly in a compiled model too.
    """
    attach(root)
    state = ensure_state(root)
    if not state.begins_before_fsdp:
        state.begins_before_fsdp = True
        root.register_forward_pre_hook(_begin_eagerly, prepend=True)
        root.register_forward_hook(_end_eagerly, always_call=True)
        compat.around_fsdp_methods(root, _begin_eagerly, _end_eagerly)


@contextlib.contextmanager
def one_forward(root: nn.Module) -> Iterator[None]:
    """Makes all calls under `root` in the block one forward, in which no weight may change.

    The ranks agree on the weights' amaxes once, and cast small shards once, for all micro-batches.
    """
    forward = ensure_state(root).model.begin_forward(root)
    forward.is_held = True
    try:
        yield
    finally:
        forward.expire()


def _can_be_root(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return False
    layers = (layer for layer in module.modules() if weights_of(layer))
    # Any hook also turns off the encoder layer's fused inference path, which skips its linears.
    needed = 1 if isinstance(module, nn.TransformerEncoderLayer) else 2
    return len(list(itertools.islice(layers, needed))) == needed


def _begin(root: nn.Module, args: Any) -> None:
    # Compiled layers agree on amaxes within their graph.
    if not torch.compiler.is_compiling() and not ensure_state(root).begins_before_fsdp:
        begin_unless_nested(root)


def begin_unless_nested(root: nn.Module, args: Any = None) -> None:
    state = ensure_state(root)
    # A root begins anew when it is recomputed, since selective checkpointing expects the same ops
    # again, and after an exception that skipped `_end`.
    if (forward := state.current_forward()) is None or _is_call_of(forward, root):
        patches.watch_pipelines()
        if state.model.begin_forward(root).weight_amaxes:
            step.watch_optimizers()  # in case `_end` is skipped


def _end(root: nn.Module, *_: Any) -> None:
    if not torch.compiler.is_compiling():
        forward = ensure_state(root).forward
        if forward is not None and _is_call_of(forward, root):
            forward.end()


def _is_call_of(forward: ForwardPass, root: nn.Module) -> bool:
    return forward.root == id(root) and not forward.is_held


_begin_eagerly = compat.never_compiled(begin_unless_nested)
_end_eagerly = compat.never_compiled(_end)
