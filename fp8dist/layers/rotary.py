"""Runs a model's rotary embedding as one kernel, with the norms of queries and keys before it.

The embedding is no module, but a function that attention's `forward` finds among its globals, such
as transformers' `apply_rotary_pos_emb(q, k, cos, sin)`. For the time of that call, a stand-in takes
its place. It uses the kernel if a trial has shown that the function computes the same.
"""

import contextlib
import functools
import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8dist import compat
from fp8dist.kernels import rope
from fp8dist.kernels.producers import Norm
from fp8dist.kernels.rope import Rotation
from fp8dist.layers import producers, trial

Options = tuple[tuple[str, int], ...]
"""A call's keywords, such as `unsqueeze_dim`."""

_SPREADS: dict[str, Callable[[Tensor], Tensor]] = {
    "as it is": lambda table: table,
    "twice": lambda table: torch.cat([table, table], dim=-1),  # as in GPT-OSS
    "its first half": lambda table: table.chunk(2, dim=-1)[0].repeat_interleave(2, dim=-1),  # GLM
}
"""The ways from `cos` or `sin` to a value for each column that turns."""

waiting_norms: ContextVar[Sequence[nn.Module] | None] = ContextVar("waiting_norms", default=None)
"""Those that leave their work to the rotary embedding, if this thread is in a fused attention."""

_calls: Counter[tuple[int, str]] = Counter()
"""How many calls need each stand-in, by the id of its scope and its name."""
_lock = threading.Lock()


class RotaryForm(NamedTuple):
    """How a function spells the rotation of inputs of four dims, by tables of three."""

    heads_dim: int
    """1 or 2. The other of the two counts the positions."""
    neighbours: bool
    spread: str
    promotes: bool = False
    """Whether a wider dtype of the tables becomes that of the result."""
    is_partial: bool = False
    """Whether it takes heads that are wider than the tables, and leaves the rest as it is."""


@dataclass
class Unnormed:
    """What a waiting norm returns. All that the model does with it is to transpose it.

    It is no tensor and no tuple, so that any other use would raise.
    """

    x: Tensor
    weight: Tensor | None
    norm: Norm

    def transpose(self, first: int, second: int) -> "Unnormed":
        return Unnormed(self.x.transpose(first, second), self.weight, self.norm)


@contextlib.contextmanager
def standing_in(scope: dict[str, Any], name: str, norms: Sequence[nn.Module]) -> Iterator[None]:
    """Replaces the global `name` until the last call that needs it ends, in whichever thread."""
    key = id(scope), name
    with _lock:
        if not _calls[key]:
            scope[name] = functools.partial(_rotate_all, scope[name])
        _calls[key] += 1
        stand_in = scope[name]
    token = waiting_norms.set(norms)
    try:
        yield
    finally:
        waiting_norms.reset(token)
        with _lock:
            _calls[key] -= 1
            if not _calls[key]:
                scope[name] = stand_in.args[0]


@functools.lru_cache(64)
def rotary_form(function: Callable[..., Any], inputs: int, options: Options) -> RotaryForm | None:
    """What `function(*inputs, cos, sin, **options)` computes, if the kernel does that too."""
    call = functools.partial(function, **dict(options))
    for form in itertools.starmap(RotaryForm, itertools.product((1, 2), (False, True), _SPREADS)):
        if trial.tried(_agrees, call, inputs, form, 0) is True:
            promotes = trial.tried(_promotes, call, inputs, form)
            is_partial = trial.tried(_agrees, call, inputs, form, 8) is True
            if isinstance(promotes, bool):
                return form._replace(promotes=promotes, is_partial=is_partial)
    return None


def _rotate_all(own: Callable[..., Any], *args: Any, **options: Any) -> Any:
    if waiting_norms.get() is None:  # it stands in for another thread
        return own(*args, **options)
    inputs, tables, form = args[:-2], args[-2:], None
    if len(inputs) in (1, 2) and all(type(value) is int for value in options.values()):
        form = rotary_form(own, len(inputs), tuple(options.items()))
    if form is None or not all(_fits(x, *tables, form=form) for x in inputs):
        return own(*map(_normed, args), **options)
    cos, sin = (_SPREADS[form.spread](table).flatten(0, 1).contiguous() for table in tables)
    results = tuple([_rotate(x, cos, sin, form) for x in inputs])
    return results if len(results) > 1 else results[0]


def _rotate(x: Tensor | Unnormed, cos: Tensor, sin: Tensor, form: RotaryForm) -> Tensor:
    x = x.transpose(1, 2) if form.heads_dim == 1 else x  # to the order of its memory
    source, given = (x.x, x.norm.dtype) if isinstance(x, Unnormed) else (x, x.dtype)
    dtype = torch.promote_types(given, cos.dtype) if form.promotes else given
    rotation = Rotation(cos, sin, source.shape[2], form.neighbours)
    if isinstance(x, Unnormed) and dtype == given:
        y = producers.rms_norm(x.x, x.weight, producers.NormCall(x.norm, rotation=rotation))
    else:
        y = _Rotate.apply(_normed(x), rotation, dtype)
    return y.transpose(1, 2) if form.heads_dim == 1 else y


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rotation: Rotation, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(rotation.cos, rotation.sin)
        ctx.layout, ctx.dtype = rotation[2:], x.dtype
        return compat.reshape_new(rope.rotate(x.flatten(0, 2), rotation, dtype), x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        producers.refuse_double_backward()
        rotation = Rotation(*ctx.saved_tensors, *ctx.layout)
        x_grad = rope.rotate(grad.flatten(0, 2), rotation, ctx.dtype, backward=True)
        return compat.reshape_new(x_grad, grad.shape), None, None


def _normed(x: Any) -> Any:
    if not isinstance(x, Unnormed):
        return x
    return producers.rms_norm(x.x, x.weight, producers.NormCall(x.norm))


def _fits(x: Any, cos: Any, sin: Any, *, form: RotaryForm) -> bool:
    x = x.x if isinstance(x, Unnormed) else x
    for each, ndim in ((x, 4), (cos, 3), (sin, 3)):
        if not isinstance(each, Tensor) or compat.is_wrapper(each) or each.ndim != ndim:
            return False
        if each.dtype not in producers.DTYPES or each.device != x.device or each.numel() == 0:
            return False
    if cos.requires_grad or sin.requires_grad or (cos.shape, cos.dtype) != (sin.shape, sin.dtype):
        return False
    batch, positions, width = cos.shape
    width *= 2 if form.spread == "twice" else 1
    has_positions = batch in (1, len(x)) and positions == x.shape[3 - form.heads_dim]
    has_columns = width == x.shape[3] or (form.is_partial and width < x.shape[3])
    return has_positions and has_columns and width % 2 == 0 and x.shape[3] <= rope.MAX_WIDTH


# Trials


def _samples(inputs: int, form: RotaryForm, rest: int) -> list[Tensor]:
    """Inputs with different numbers of heads, and two tables in which no values are alike."""
    xs = [trial.values(heads, 16 + rest) for heads in (4, 2)[:inputs]]
    tables = torch.randn(2, 2, 9, 8 if form.spread == "twice" else 16, dtype=torch.float32)
    return [*(x.transpose(1, 2) if form.heads_dim == 1 else x for x in xs), *tables]


def _agrees(call: Callable[..., Any], inputs: int, form: RotaryForm, rest: int) -> bool:
    *xs, cos, sin = _samples(inputs, form, rest)
    results = call(*xs, cos, sin)
    tables = [_SPREADS[form.spread](table).flatten(0, 1) for table in (cos, sin)]
    for x, got in zip(xs, results if inputs > 1 else [results], strict=True):
        tokens = x.transpose(2, form.heads_dim)
        rotation = Rotation(tables[0], tables[1], tokens.shape[2], form.neighbours)
        wanted = rope.reference.rotate(tokens.flatten(0, 2), rotation, x.dtype, backward=False)
        if not trial.agrees(got, wanted.view(tokens.shape).transpose(2, form.heads_dim), [x]):
            return False
    return True


def _promotes(call: Callable[..., Any], inputs: int, form: RotaryForm) -> bool | None:
    """`None` if it treats bfloat16 in a way of its own."""
    *xs, cos, sin = _samples(inputs, form, 0)
    half, full = torch.bfloat16, torch.float32

    def dtypes(of_inputs: torch.dtype, of_tables: torch.dtype) -> set[torch.dtype]:
        results = call(*[x.to(of_inputs) for x in xs], cos.to(of_tables), sin.to(of_tables))
        return {y.dtype for y in compat.tree_leaves(results)}

    mixed = dtypes(half, full)
    is_usual = dtypes(half, half) == {half} and dtypes(full, half) == {full} and len(mixed) == 1
    return mixed == {full} if is_usual else None
