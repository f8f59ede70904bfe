"""What the autograd engine is doing."""

from typing import Any

import torch
from torch import Tensor


def version(tensor: Tensor) -> int:
    """Counts the in-place writes that autograd has seen."""
    return tensor._version


def in_backward() -> bool:
    """Whether this thread runs a backward pass, or a recomputation within one."""
    return torch._C._current_graph_task_id() != -1


def may_be_checkpointed() -> bool:
    """Whether hooks see the tensors that autograd saves, as those of checkpointing do."""
    if torch.compiler.is_compiling():
        return False
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def graph_is_retained() -> bool:
    """Whether the running backward leaves its graph fit for another."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def wanted_gradients(ctx: Any, count: int) -> list[bool]:
    """Which of a function's first inputs this backward asks about. All must be tensors or `None`,
    and no tensor may follow a `None`.

    `needs_input_grad` says only which inputs require one, whatever `autograd.grad` was given.
    """
    needed = ctx.needs_input_grad
    if torch.compiler.is_compiling():
        return [needed[at] for at in range(count)]
    edges = ctx.next_functions
    return [needed[at] and _will_run(edges[at][0]) for at in range(count)]


def _will_run(node: Any) -> bool:
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # raised for just those leaves that `autograd.grad` was given
        return True
