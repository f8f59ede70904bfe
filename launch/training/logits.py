"""Logits that are not computed yet, so that the loss can compute them a chunk at a time.

What a model does after its head differs: Gemma caps the logits, and Cohere and Granite scale them.
So the model's own code runs on a stand-in, which notes each elementwise op to repeat on the chunks.
Any other op gets the whole logits, and so gives the result that it always gave.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Placement

from fp8dist import compat
from fp8dist.config import Float8LinearConfig
from fp8dist.kernels.loss import Squash
from fp8dist.launch.model import modules
from fp8dist.layers.modes import autocast_dtype
from fp8dist.runtime import weights_of

Step = Callable[[Tensor], Tensor]

_KEEP_THE_VALUES = ("float", "to", "contiguous", "clone")
_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "true_divide", "neg", "__rsub__"),
    *("tanh", "sigmoid", "clamp", "clip"),
    *_KEEP_THE_VALUES,
}
_METADATA = (
    *(Tensor.size, Tensor.dim),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
)


class DeferredLogits(Tensor):
    """Stands for the logits of all tokens and of the whole vocabulary."""

    source: Tensor
    """A row for each token: the head's input, or its output if it has to run whole."""
    head: tuple[Step, ...]
    """Its forward, unless that has run."""
    after_head: tuple[Step, ...] = ()
    """With `head`, they turn any rows of `source` into their logits."""
    squash: Squash | None = Squash()
    """What `after_head` comes to, if the loss's kernel can do it."""
    parameters: tuple[Tensor, ...]
    """Those that `head` reads."""
    linear: tuple[Tensor, Tensor | None] | None = None
    """The weight and bias, if `head` is that of a plain linear layer."""
    compute: Callable[[], Tensor]
    """Makes the tensor that the model would have had."""
    recompute: Callable[[], Tensor]
    """The same, with a graph that nothing else shares."""
    computed: Tensor | None = None
    with_grad: bool

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
        like = torch.empty((), dtype=dtype, device=device).expand(*shape)
        return compat.wrapper_subclass(cls, like, dtype)

    def whole(self) -> Tensor:
        if self.computed is None:
            with torch.set_grad_enabled(self.with_grad):
                self.computed = self.compute()
        return self.computed

    def _then(self, op: Step, dtype: torch.dtype) -> "DeferredLogits":
        after: DeferredLogits = DeferredLogits(self.shape, dtype, self.device)
        vars(after).update(vars(self), compute=lambda: op(self.whole()))
        after.recompute = lambda: op(self.recompute())
        return after.in_graph()

    def in_graph(self) -> "DeferredLogits":
        """Gives this a place in autograd's graph, for an `autograd.Function` that may take it."""
        return _Link.apply([self], self.source, *self.parameters)  # type: ignore[no-any-return]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _METADATA:
            return compat.no_torch_function(func, types, args, kwargs)
        tensors = [x for x in compat.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        first = args[0] if args else None
        if (
            func.__name__ in _ELEMENTWISE
            and len(tensors) == 1
            and isinstance(first, DeferredLogits)
            and first.computed is None  # it may have been written to since
            and first.with_grad == torch.is_grad_enabled()
        ):
            op = functools.partial(_call_on, func, args[1:], kwargs)
            empty = op(torch.empty(0, dtype=first.dtype, device=first.device))
            after = first._then(op, empty.dtype)
            after.after_head += (op,)
            squash = first.squash if empty.is_floating_point() else None
            after.squash = squash and _folded(squash, func.__name__, args[1:], kwargs)
            return after
        args, kwargs = compat.tree_map(_whole, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise NotImplementedError(f"{op} was called on logits that have not been computed.")

    # A parallel style gathers the head's output with these. The chunks stay sharded.

    placements: tuple[Placement, ...] = ()

    def redistribute(self, *, placements: Sequence[Placement], **options: Any) -> Tensor:
        def op(logits: Any) -> Any:
            return logits.redistribute(placements=placements, **options)

        if self.computed is not None:
            return op(self.computed)  # type: ignore[no-any-return]
        after = self._then(op, self.dtype)
        after.placements = tuple(placements)
        return after

    def to_local(self) -> Tensor:
        after = self._then(DTensor.to_local, self.dtype)  # type: ignore[arg-type]
        is_replicated = self.placements and all(p.is_replicate() for p in self.placements)
        return after if is_replicated and self.computed is None else after.whole()

    def full_tensor(self) -> Tensor:
        after = self._then(DTensor.full_tensor, self.dtype)  # type: ignore[arg-type]
        return after if self.computed is None else after.whole()


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: list[DeferredLogits], *inputs: Tensor) -> Tensor:
        ctx.recompute, ctx.inputs = logits[0].recompute, inputs
        return logits[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        with torch.enable_grad():
            logits = ctx.recompute()
        wanted = [x for x in ctx.inputs if x.requires_grad]
        grads = iter(torch.autograd.grad(logits, wanted, grad))
        return None, *(next(grads) if x.requires_grad else None for x in ctx.inputs)


def _call_on(func: Any, args: Sequence[Any], kwargs: dict[str, Any], logits: Tensor) -> Tensor:
    return func(logits, *args, **kwargs)  # type: ignore[no-any-return]


def _folded(squash: Squash, name: str, args: Sequence[Any], kwargs: Any) -> Squash | None:
    """`squash` and then an elementwise op, if that is a `Squash` too."""
    if name in _KEEP_THE_VALUES:
        return squash
    if name == "tanh" and squash.cap is None:
        return Squash(squash.scale, cap=1.0)
    if name not in ("mul", "div", "true_divide") or kwargs or not args[0]:
        return None
    factor = args[0] if name == "mul" else 1 / args[0]
    if squash.cap is None:
        return Squash(squash.scale * factor)
    return Squash(squash.scale, squash.cap * factor)


def _whole(value: Any) -> Any:
    return value.whole() if isinstance(value, DeferredLogits) else value


@contextmanager
def deferring_logits(model: nn.Module) -> Iterator[None]:
    """Makes the model's head return `DeferredLogits`, if it has one that can."""
    head = _head(model)
    if head is None:
        yield
        return
    own_forward = vars(head).get("forward")
    head.forward = functools.partial(_defer, head, head.forward)
    try:
        yield
    finally:
        del head.forward
        if own_forward is not None:
            head.forward = own_forward


def _head(model: nn.Module) -> Any:
    head = modules.head(model)
    # An inner group's weights are gone again by the time of the loss.
    inner = (m for m in model.modules() if m is not model and isinstance(m, FSDPModule))
    if not hasattr(head, "out_features") or any(head in set(m.modules()) for m in inner):
        return None
    return head


def _defer(head: Any, forward: Step, input: Tensor) -> Tensor:
    if isinstance(input, DTensor) and not all(p.is_replicate() for p in input.placements):
        return forward(input)
    source, shape = input, (*input.shape[:-1], head.out_features)
    configs = [weight.config for m in head.modules() for weight in weights_of(m).values()]
    runs_whole = autocast_dtype(input) is not None or any(map(_scales_span_chunks, configs))
    if runs_whole:
        source = forward(input)
    logits: DeferredLogits = DeferredLogits(shape, source.dtype, source.device)
    logits.source, logits.with_grad = source, torch.is_grad_enabled()
    logits.head = () if runs_whole else (forward,)
    if not runs_whole and getattr(forward, "__func__", None) is nn.Linear.forward:
        logits.linear = head.weight, head.bias
    logits.parameters = () if runs_whole else tuple(head.parameters())
    logits.compute = logits.recompute = lambda: source if runs_whole else forward(source)
    return logits.in_graph()


def _scales_span_chunks(config: Float8LinearConfig) -> bool:
    """Whether a float8 head would round otherwise, or wait for other ranks, if given chunks.

    A power of two that differs from chunk to chunk changes no digit, and delayed and static scales
    do not differ. The outer scale of a four-bit cast spans all tokens.
    """
    casts = config._casts
    return config.reduce_amax_over_data_parallel or any(
        cast.format.outer_block is not None
        or (
            cast.format.block[0] is None
            and cast.format.rule == "free"
            and cast.format.static_scale is None
            and not cast.format.observe
        )
        for cast in (
            casts.input,
            casts.grad_output,
            casts.input_for_grad_weight,
            casts.grad_output_for_grad_weight,
        )
        if cast is not None
    )
