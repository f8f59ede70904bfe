"""When an earlier cast of an input or a weight still holds."""

import weakref

from torch import Tensor

from fp8dist import _torch
from fp8dist.linear.state import LayerState, Round
from fp8dist.scaling.dynamic import Memo


def input_memo(round: Round, x: Tensor, cuts: object) -> Memo | None:
    """The casts that the previous layer made of this very input, for the next one to extend."""
    if x.is_inference():
        return None  # it has no version counter, so a write would go unseen
    # Selective checkpointing replays ops by count, so reuse must not cross into its dispatch mode.
    conditions = (_torch.version(x), id(_torch.current_dispatch_mode()), cuts)
    shared = round.shared_input
    if shared is None or shared[0]() is not x or shared[1] != conditions:
        memo: Memo = {}
        shared = round.shared_input = (weakref.ref(x, lambda _: memo.clear()), conditions, memo)
    return shared[2]


def weight_memo(state: LayerState, weight: Tensor) -> Memo | None:
    """The casts of the weight since the last optimizer step, or write that autograd saw."""
    if weight.is_inference() or _torch.current_dispatch_mode() is not None:
        return None
    kept = state.kept_weight
    if kept is None or kept[0] != (id(weight), _torch.version(weight)):
        kept = state.kept_weight = ((id(weight), _torch.version(weight)), {})
    return kept[1]
