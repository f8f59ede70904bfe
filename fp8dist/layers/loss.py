"""The loss that a transformers model computes from `labels`, without its float32 logits."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fp8dist import compat
from fp8dist.kernels import loss as kernels
from fp8dist.kernels.loss import Squash
from fp8dist.layers import producers

_RESHAPES = (Tensor.view, Tensor.reshape, Tensor.contiguous)


class FusedLoss:
    """Stands in for a model's `loss_function`, whose own code still runs."""

    def __init__(self, own: Callable[..., Tensor]) -> None:
        self.own = own

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        if torch.compiler.is_compiling():
            return self.own(*args, **kwargs)
        with _WithoutWidening(args[0] if args else kwargs.get("logits")):
            return self.own(*args, **kwargs)


class _WithoutWidening(TorchFunctionMode):
    """Puts `logits.float()` off until an op needs it. The kernel of the cross-entropy does not."""

    def __init__(self, logits: Any) -> None:
        super().__init__()
        self.logits = logits
        self.narrow: dict[int, Tensor] = {}
        """The tensors that the loss takes for float32."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        first, kwargs = args[0] if args else None, kwargs or {}
        if func is Tensor.float and first is self.logits and _is_plain(args[0], producers.DTYPES):
            return self._as_narrow(args[0].view_as(args[0]))
        if id(first) in self.narrow:
            if func in (Tensor.shape.__get__, Tensor.device.__get__, Tensor.size):  # type: ignore[attr-defined]
                return func(*args, **kwargs)
            if func in _RESHAPES and not kwargs and not isinstance(args[-1], torch.dtype):
                return self._as_narrow(func(*args))
            if func is F.cross_entropy and _suits_the_kernel(*args, **kwargs):
                return _cross_entropy(args[0], args[1], kwargs["ignore_index"], kwargs["reduction"])
        args, kwargs = compat.tree_map(self._widened, (args, kwargs))
        return func(*args, **kwargs)

    def _as_narrow(self, x: Tensor) -> Tensor:
        self.narrow[id(x)] = x
        return x

    def _widened(self, x: Any) -> Any:
        return x.float() if id(x) in self.narrow else x


def _suits_the_kernel(logits: Tensor, targets: Tensor, **options: Any) -> bool:
    is_plain = all(options[key] is None for key in ("weight", "size_average", "reduce"))
    if not is_plain or options["label_smoothing"] or options["reduction"] not in ("sum", "mean"):
        return False
    is_matrix = logits.ndim == 2 and targets.shape == logits.shape[:1]
    return is_matrix and _is_plain(targets, [torch.int64]) and targets.device == logits.device


def _is_plain(x: Tensor, dtypes: Sequence[torch.dtype]) -> bool:
    return not compat.is_wrapper(x) and x.dtype in dtypes


def _cross_entropy(logits: Tensor, targets: Tensor, ignore_index: int, reduction: str) -> Tensor:
    is_target = targets != ignore_index
    is_known = (targets >= 0) & (targets < logits.shape[1])
    compat.assert_async((is_known | ~is_target).all(), "A label lies outside the vocabulary.")
    losses: Tensor = _TokenLosses.apply(logits, targets)
    total = losses.where(is_target, 0.0).sum()
    return total if reduction == "sum" else total / is_target.sum()


class _TokenLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        totals, picked = kernels.statistics(logits, targets, Squash()).unbind()
        ctx.save_for_backward(logits, targets, totals)
        return totals - picked

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        producers.refuse_double_backward()
        logits, targets, totals = ctx.saved_tensors
        return kernels.gradient(logits, targets, totals, grad, Squash()), None
