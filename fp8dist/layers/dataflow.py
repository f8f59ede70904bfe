"""Which layers read a norm's output, as far as the `forward` of the module around it shows.

The answer only decides which casts the norm makes ahead. A wrong one costs time, and can at
worst give layers with delayed scaling the larger of their scales.
"""

import contextlib
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn

from fp8dist.layers.fused import plain_class
from fp8dist.layers.recognize import stand_in


def readers_of_children(parent: nn.Module) -> dict[nn.Module, list[nn.Linear]]:
    """For each child, the linear layers that get its very output, however deep they lie."""
    return {
        parent.get_submodule(str(node.target)): _readers(parent, node)
        for node in _trace(parent).find_nodes(op="call_module")
    }


def _readers(module: nn.Module, value: fx.Node) -> list[nn.Linear]:
    found: list[nn.Linear] = []
    for user in value.users:
        if user.op != "call_module":
            continue
        child = module.get_submodule(str(user.target))
        if isinstance(child, nn.Linear):
            found.append(child)
            continue
        keywords = [name for name, argument in user.kwargs.items() if argument is value]
        for at, node in enumerate(_trace(child, keywords).find_nodes(op="placeholder")):
            if node.target in keywords or (at < len(user.args) and user.args[at] is value):
                found += _readers(child, node)
    return found


def _trace(module: nn.Module, given: list[str] | None = None) -> fx.Graph:
    """The module's `forward`, with each child as one node, up to where it needs real values."""
    tracer = _Tracer(fx.Graph())
    children = {name: _Child(name, tracer) for name, _ in module.named_children()}
    forward = plain_class(module).forward
    _, *parameters = inspect.signature(forward).parameters.values()
    inputs = {
        p.name: tracer.create_proxy("placeholder", p.name, (), {})
        for at, p in enumerate(parameters)
        if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        and (at == 0 or p.default is p.empty or p.name in (given or ()))
    }
    copy = stand_in(module, {**children})
    with contextlib.suppress(Exception), warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")
        forward(copy, **inputs)
    return tracer.graph


class _Tracer(fx.proxy.GraphAppendingTracer):
    def create_arg(self, a: Any) -> Any:
        is_structure = isinstance(a, fx.Proxy | tuple | list | dict)
        return super().create_arg(a) if is_structure else None

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Value(node, self)

    def iter(self, obj: fx.Proxy) -> Iterator[fx.Proxy]:
        return iter([obj[0], obj[1]])  # type: ignore[index]


class _Value(fx.Proxy):
    """Unpacks as a batch and a sequence, to get past attention's `(*x.shape[:-1], -1)`."""

    def __len__(self) -> int:
        return 2


class _Child(nn.Module):
    def __init__(self, name: str, tracer: _Tracer) -> None:
        super().__init__()
        self.name, self.tracer = name, tracer

    def forward(self, *args: Any, **kwargs: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_module", self.name, args, kwargs)
