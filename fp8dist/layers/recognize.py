"""Finds out whether a module computes what a fused kernel computes, by running its `forward`.

It runs on a stand-in with made-up weights, on the CPU. So the module may be on any device, the
meta device too, and neither its hooks nor the random number generators notice anything.
"""

import inspect
import itertools
import re
from typing import Any

import torch
from torch import Tensor, nn

from fp8dist.kernels.producers import ACTIVATIONS, Activation
from fp8dist.layers import trial
from fp8dist.layers.fused import AttentionForm, GateForm, NormForm, eps_of, globals_of, plain_class
from fp8dist.layers.rotary import rotary_form

_EPS_NAMES = ("eps", "variance_epsilon", "epsilon")
_NOT_A_NORM = "it does not compute an RMSNorm with a gain of w or 1 + w"
_NOT_A_GATE = "it does not compute SiLU or GELU of the gate, times up"


def is_norm(module: nn.Module) -> bool:
    """Whether the module calls itself a norm."""
    return "norm" in type(module).__name__.lower() and next(module.children(), None) is None


def is_gated_mlp(module: nn.Module) -> bool:
    """Whether the module takes one input, and has layers of the sizes of gate, up and down."""
    sizes = [(layer.in_features, layer.out_features) for layer in _projections(module).values()]
    if len(sizes) not in (2, 3) or sum(p.default is p.empty for p in _inputs(module)) != 1:
        return False
    return any(
        len(set(ups)) == 1 and sum(outs for _, outs in ups) == 2 * hidden
        for *ups, (hidden, _) in itertools.permutations(sizes)
    )


def rotary_functions(module: nn.Module) -> list[str]:
    """The globals that the module's `forward` calls, and that are named as a rotary embedding."""
    forward = inspect.unwrap(plain_class(module).forward)
    names = forward.__code__.co_names if inspect.isfunction(forward) else ()
    scope = globals_of(forward)
    return [name for name in names if re.search("rotary|rope", name) and callable(scope.get(name))]


def attention_form(module: nn.Module) -> AttentionForm | str:
    """The form of a module that has `rotary_functions`, or why no kernel computes them."""
    name, *others = rotary_functions(module)
    if "forward" in vars(module):
        return "its forward was replaced"
    if others:
        return "it has several rotary embeddings"
    function = globals_of(plain_class(module).forward)[name]
    if rotary_form(function, 2, ()) or rotary_form(function, 1, ()):
        return AttentionForm(name)
    return f"{name} does not turn pairs of columns by a cosine and a sine"


def norm_form(module: nn.Module) -> NormForm | str:
    """The form of a norm, or why no kernel computes it."""
    return _obstacle(module) or trial.tried(_norm_form, module)


def gate_form(module: nn.Module) -> GateForm | str:
    """The form of a gated MLP, or why no kernel computes it."""
    return _obstacle(module) or trial.tried(_gate_form, module)


def experts_form(module: nn.Module) -> GateForm | str:
    """The form of the gate of float8 experts, or why no kernel computes it."""
    return trial.tried(_experts_form, module)


def stand_in(module: nn.Module, members: dict[str, nn.Module | nn.Parameter | None]) -> nn.Module:
    """A module of the same class and settings, with no hooks, and only these members."""
    copy = object.__new__(plain_class(module))
    nn.Module.__init__(copy)
    own = {*vars(copy), "_float8"}
    vars(copy).update({key: value for key, value in vars(module).items() if key not in own})
    for name, member in members.items():
        setattr(copy, name, member)
    return copy


class _Layer(nn.Module):
    """Stands in for a linear layer. It returns a given output, and notes its inputs."""

    def __init__(self, output: Tensor, calls: list[nn.Module]) -> None:
        super().__init__()
        self.output, self.calls = output, calls
        self.inputs: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        self.inputs.append(x)
        self.calls.append(self)
        return self.output.clone()


def _obstacle(module: nn.Module) -> str | None:
    if "forward" in vars(module):
        return "its forward was replaced"
    if len(_inputs(module)) != 1:
        return "its forward takes more than one input"
    return None


def _norm_form(module: nn.Module) -> NormForm | str:
    parameters = dict(module.named_parameters())
    eps = next((name for name in _EPS_NAMES if hasattr(module, name)), None)
    if eps is None or [p.ndim for p in parameters.values()] not in ([], [1]):
        return _NOT_A_NORM
    name = next(iter(parameters), None)
    width = len(parameters[name]) if name else getattr(module, "normalized_shape", [64])[-1]
    x, weight = trial.values(width), torch.randn(width, dtype=torch.float32)

    def run(x: Tensor, weight: Tensor, *, training: bool = True) -> Tensor:
        gain = nn.Parameter(weight) if name else None
        return stand_in(module, {name or "weight": gain}).train(training).forward(x)  # type: ignore[no-any-return]

    normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps_of(module, eps))
    half, half_weight = x.bfloat16(), weight.bfloat16()
    for offset in (0, 1):
        wanted = normed * (weight + offset) if name else normed
        if all(trial.agrees(run(x, weight, training=mode), wanted, [x]) for mode in (True, False)):
            in_half = run(half, half_weight)
            dtypes = in_half.dtype, run(x, half_weight).dtype
            if dtypes != (torch.bfloat16, torch.float32) or not trial.is_close(
                in_half, wanted, 0.05
            ):
                return "it treats bfloat16 in a way of its own"
            return NormForm(name, eps, offset, promotes=run(half, weight).dtype == torch.float32)
    return _NOT_A_NORM


def _gate_form(module: nn.Module) -> GateForm | str:
    projections, skipped = _projections(module), _skipped(module)
    outputs = {name: trial.values(layer.out_features) for name, layer in projections.items()}
    forms = set()
    for training in (True, False):
        calls: list[nn.Module] = []
        layers = {name: _Layer(output, calls) for name, output in outputs.items()}
        x = trial.values(next(iter(projections.values())).in_features)
        y = stand_in(module, {**skipped, **layers}).train(training).forward(x)
        if any(len(layer.inputs) != 1 for layer in layers.values()):
            return _NOT_A_GATE
        ups = [name for name, layer in layers.items() if layer.inputs[0] is x]
        downs = [name for name in layers if name not in ups]
        if len(downs) != 1 or not trial.agrees(y, outputs[downs[0]], [outputs[downs[0]]]):
            return "it changes its input or its output"
        hidden, kinds = layers[downs[0]].inputs[0], _kinds(module, skipped)
        found = [
            GateForm(activation, names, downs[0], kinds, calls[0] is not layers[names[0]])
            for names in itertools.permutations(ups)
            if (activation := _activation(hidden, [outputs[name] for name in names]))
        ]
        forms.add(found[0] if found else _NOT_A_GATE)
    return forms.pop() if len(forms) == 1 else _NOT_A_GATE


def _experts_form(module: nn.Module) -> GateForm | str:
    skipped = _skipped(module)
    width = module.get_parameter("down_proj").shape[1 if module.is_transposed else 2]
    both = trial.values(2 * width).detach().flatten(0, 1).requires_grad_()
    found = {
        _activation(stand_in(module, {**skipped}).train(mode)._apply_gate(both), [both])  # type: ignore[operator]
        for mode in (True, False)
    }
    if len(found) != 1 or (activation := found.pop()) is None:
        return _NOT_A_GATE
    return GateForm(activation, ("gate_up_proj",), "down_proj", _kinds(module, skipped))


def _activation(hidden: Tensor, sources: list[Tensor]) -> Activation | None:
    """The activation that makes `hidden` of gate and up, which may be the halves of one tensor."""
    gate, up = sources if len(sources) == 2 else sources[0].chunk(2, dim=-1)
    matches = (
        name for name, act in ACTIVATIONS.items() if trial.agrees(hidden, act(gate) * up, sources)
    )
    return next(matches, None)


def _inputs(module: nn.Module) -> list[inspect.Parameter]:
    return list(inspect.signature(plain_class(module).forward).parameters.values())[1:]


def _projections(module: nn.Module) -> dict[str, Any]:
    """The linear layers, and what wraps one as a LoRA adapter does."""
    return {
        name: child
        for name, child in module.named_children()
        if hasattr(child, "in_features") and hasattr(child, "out_features")
    }


def _skipped(module: nn.Module) -> dict[str, nn.Module]:
    """Stand-ins for the other children. They have no parameters, so one that needs any fails."""
    projections = _projections(module)
    return {
        name: stand_in(child, {**_skipped(child)})
        for name, child in module.named_children()
        if name not in projections
    }


def _kinds(module: nn.Module, names: dict[str, nn.Module]) -> tuple[tuple[str, Any], ...]:
    return tuple((name, type(getattr(module, name))) for name in names)
