"""What the autograd engine is doing."""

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
