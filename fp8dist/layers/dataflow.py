"""Where a norm's input and output go, as far as the `forward` of the module around it shows.

Its readers only decide which casts the norm makes ahead, and which sums it takes on. A wrong answer
costs time, and can at worst give layers with delayed scaling the larger of their scales.
"""

import inspect
import operator
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from fp8dist.layers.fused import globals_of, plain_class
from fp8dist.layers.recognize import stand_in


class Flow(NamedTuple):
    """Of one child."""

    readers: tuple[nn.Linear, ...] = ()
    """The linear layers that get its very output, however deep they lie."""
    has_residual: bool = False
    """Whether its input is also a term of a sum."""


def flows_of_children(parent: nn.Module) -> dict[nn.Module, Flow]:
    return {
        parent.get_submodule(str(node.target)): Flow(
            tuple(_readers(parent, node)),
            any(user.target is operator.add for x in node.all_input_nodes for user in x.users),
        )
        for node in _trace(parent).graph.find_nodes(op="call_module")
    }


def rotated_children(attention: nn.Module, function: str) -> tuple[str, ...]:
    """The children whose output goes to the global `function`, and to nothing else.

    On the way it may trade its second and third dim. This answer must be right, so no variable may
    hold the output any more where the trace ends. It must also be right in evaluation, and if any
    one argument is `None` that was not, or the other way round.
    """

    def record(*args: Any, **_: Any) -> fx.Proxy:
        inputs = [x for x in args if isinstance(x, _Value)]
        return inputs[0].tracer.create_proxy("call_function", record, args, {})

    def is_only_rotated(node: fx.Node, tracer: _Tracer) -> bool:
        if len(node.users) != 1 or node in tracer.held:
            return False
        (user,) = node.users
        is_transpose = user.target == "transpose" and user.args[1:] in ((1, 2), (2, 1))
        return user.target is record or (is_transpose and is_only_rotated(user, tracer))

    scope = globals_of(plain_class(attention).forward)
    own, scope[function] = scope[function], record
    try:
        usual = _trace(attention, ["position_embeddings"])
        changes = ["training", *[p.name for p in _parameters(attention)[1:]]]
        variants = [_trace(attention, ["position_embeddings"], change) for change in changes]
    finally:
        scope[function] = own
    others = {
        node.target
        for tracer in (usual, *[each for each in variants if not each.lacks_an_argument])
        for node in tracer.graph.find_nodes(op="call_module")
        if not is_only_rotated(node, tracer)
    }
    calls = usual.graph.find_nodes(op="call_module")
    return tuple(dict.fromkeys(str(node.target) for node in calls if node.target not in others))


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
        for at, node in enumerate(_trace(child, keywords).graph.find_nodes(op="placeholder")):
            if node.target in keywords or (at < len(user.args) and user.args[at] is value):
                found += _readers(child, node)
    return found


def _parameters(module: nn.Module) -> list[inspect.Parameter]:
    _, *parameters = inspect.signature(plain_class(module).forward).parameters.values()
    return [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _trace(module: nn.Module, given: Sequence[str] = (), change: str | None = None) -> "_Tracer":
    """The module's `forward`, with each child as one node, up to where it needs real values.

    `change` is "training" to trace evaluation. Or it names an argument, which is then given if it
    would not be, and else `None`.
    """
    tracer = _Tracer(fx.Graph())
    children = {name: _Child(name, tracer) for name, _ in module.named_children()}
    forward = plain_class(module).forward
    inputs: dict[str, fx.Proxy | None] = {}
    for at, p in enumerate(_parameters(module)):
        is_given = at == 0 or p.default is p.empty or p.name in given
        if is_given != (p.name == change):
            inputs[p.name] = tracer.create_proxy("placeholder", p.name, (), {})
        elif is_given:
            inputs[p.name] = None
    copy = stand_in(module, {**children})
    copy.training = change != "training"
    for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        setattr(copy, name, tracer.create_proxy("get_attr", name, (), {}))
    with warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.simplefilter("ignore")
        try:
            tracer.note_held(forward(copy, **inputs))
        except Exception as error:  # whose frames hold the variables
            tracer.note_held(error)
            is_withheld = any(value is None for value in inputs.values())
            tracer.lacks_an_argument = is_withheld and "NoneType" in str(error)
    return tracer


class _Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self, graph: fx.Graph) -> None:
        super().__init__(graph)
        self.values: list[weakref.ref[_Value]] = []
        self.held: set[fx.Node] = set()
        """What the code could still have used where the trace ended."""
        self.lacks_an_argument = False
        """Whether it failed on a `None`, as a real call would."""

    def note_held(self, outcome: object) -> None:
        self.held = {value.node for ref in self.values if (value := ref()) is not None}

    def create_arg(self, a: Any) -> Any:
        is_kept = isinstance(a, fx.Proxy | tuple | list | dict | int)
        return super().create_arg(a) if is_kept else None

    def proxy(self, node: fx.Node) -> fx.Proxy:
        self.values.append(weakref.ref(value := _Value(node, self)))
        return value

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
