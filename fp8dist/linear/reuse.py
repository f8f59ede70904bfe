"""When an earlier cast of an input or a weight still holds."""

import weakref

import torch
from torch import Tensor

from fp8dist import compat
from fp8dist.linear.state import LayerState, Round, SharedInput
from fp8dist.scaling.dynamic import Memo


def shared_input(round: Round, x: Tensor, cuts: object) -> SharedInput | None:
    """What the previous layer has made of this very input, for the next one to use."""
    if x.is_inference():
        return None  # it has no version counter, so a write would go unseen
    # Selective checkpointing replays ops by count, so reuse must not cross into its dispatch mode.
    stream = torch.cuda.current_stream(x.device) if x.is_cuda else None
    conditions = (compat.version(x), id(compat.current_dispatch_mode()), stream, cuts)
    last = round.last_input
    if last is None or last[0]() is not x or last[1] != conditions:
        casts: Memo = {}
        reference = weakref.ref(x, lambda _: casts.clear())
        last = round.last_input = (reference, conditions, SharedInput(casts, {}))
    return last[2]


def weight_memo(state: LayerState, weight: Tensor) -> Memo | None:
    """The casts of the weight since the last optimizer step, or write that autograd saw."""
    if weight.is_inference() or compat.current_dispatch_mode() is not None:
        return None
    kept = state.kept_weight
    if kept is None or kept[0]() is not weight or kept[1] != compat.version(weight):
        kept = state.kept_weight = (weakref.ref(weight), compat.version(weight), {})
    return kept[2]
