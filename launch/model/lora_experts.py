"""LoRA on stacked experts.

PEFT adds `B A` to a whole stack in every forward, which a float8 stack would round away, and it
interleaves the experts in `B`, which `parallel.ep` could not split. So a job keeps both factors as
stacks in the expert module, and PEFT's form appears only where adapters are read or written.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fp8dist.convert import leave_out, obstacle
from fp8dist.launch.job import Job
from fp8dist.layers import Float8Experts
from fp8dist.layers.base import restore_layer
from fp8dist.layers.experts import STACKED_WEIGHTS, expert_modules, run_in_high_precision
from fp8dist.layers.low_rank import FACTORS
from fp8dist.runtime.model import ensure_state

Factors = tuple[Tensor, Tensor]
"""A of (experts, rank, in), and B of (experts, out, rank)."""


def add(job: Job, experts: Any, rank: int, scale: float) -> None:
    if job.lora.dropout:
        raise job.error("lora.dropout", "PEFT has none for experts, and would not load them.")
    if not isinstance(experts, Float8Experts):
        if cause := obstacle(experts):
            raise job.error("lora.targets", f"these experts cannot take adapters: {cause}.")
        if ensure_state(experts).left_out is None:
            leave_out(experts, "float8.recipe is none")
        run_in_high_precision(experts)
    experts.lora_scale = scale
    for name, is_transposed in experts._stored_weights().items():
        stack = getattr(experts, name)
        count, outs, ins = (stack.mT if is_transposed else stack).shape
        for factor, shape in zip(FACTORS, [(count, rank, ins), (count, outs, rank)], strict=True):
            experts.register_parameter(
                name + factor, nn.Parameter(torch.empty(shape, device="meta"))
            )


def factors(model: nn.Module) -> dict[str, Factors]:
    """By the key of the stack that they adapt."""
    return {
        f"{name}.{stack}": (
            getattr(experts, stack + FACTORS[0]),
            getattr(experts, stack + FACTORS[1]),
        )
        for name, experts in expert_modules(model).items()
        for stack in STACKED_WEIGHTS
        if hasattr(experts, stack + FACTORS[0])
    }


@contextmanager
def hidden(model: nn.Module) -> Iterator[None]:
    taken = _take_out(model)
    try:
        yield
    finally:
        for key, pair in taken.items():
            owner, _, stack = key.rpartition(".")
            for factor, parameter in zip(FACTORS, pair, strict=True):
                setattr(model.get_submodule(owner), stack + factor, parameter)


def wrap_in_peft(
    model: nn.Module, config: Any, read: Callable[[str], Tensor], *, keeps_float8: bool
) -> Callable[[str], Tensor]:
    """Puts a meta model's adapters of experts in PEFT's wrappers. Returns `read` for those."""
    import peft

    parts: dict[str, tuple[str, int, bool]] = {}
    taken = _take_out(model)
    for name in dict.fromkeys(key.rpartition(".")[0] for key in taken):
        experts: Any = model.get_submodule(name)
        is_transposed, stacks = experts.is_transposed, [*experts._stored_weights()]
        if ensure_state(experts).left_out or not keeps_float8:
            restore_layer(experts)
            ensure_state(experts).weights = {}
        holder = nn.ModuleDict({"experts": experts})
        settings = {key: getattr(config, key) for key in ("r", "lora_alpha", "use_rslora")}
        own = peft.LoraConfig(target_modules=[], target_parameters=stacks, **settings)
        with torch.device("meta"):
            peft.inject_adapter_in_model(own, holder)
        model.set_submodule(name, holder["experts"])
        for path, wrapper in holder["experts"].named_modules(prefix=name):
            for index, part in enumerate(
                ("lora_A", "lora_B") if hasattr(wrapper, "lora_A") else ()
            ):
                stack = f"{name}.{wrapper.parameter_name}"
                is_turned = is_transposed != _peft_takes_as_transposed(experts)
                parts[f"{path}.{part}.default.weight"] = stack, index, is_turned

    def read_wrapped(key: str) -> Tensor:
        if key not in parts:
            return read(key)
        stack, index, is_turned = parts[key]
        factor = read(stack + FACTORS[1 - index]).mT if is_turned else read(stack + FACTORS[index])
        return (factor.permute(1, 2, 0).flatten(1) if index else factor.flatten(0, 1)).contiguous()

    return read_wrapped


def from_peft(wrapper: Any, down: Tensor, up: Tensor, experts: Any) -> Factors:
    """The factors for our `experts`, from the weights of PEFT's wrapper around the same stack."""
    count = wrapper.num_experts
    a, b = down.unflatten(0, (count, -1)), up.unflatten(1, (-1, count)).permute(2, 0, 1)
    is_turned = experts.is_transposed != _peft_takes_as_transposed(wrapper.get_base_layer())
    return (b.mT, a.mT) if is_turned else (a, b)


def _peft_takes_as_transposed(experts: nn.Module) -> bool:
    """Llama 4's experts are, but do not say so. PEFT's A then stands for their outputs."""
    return getattr(experts, "is_transposed", False)


def _take_out(model: nn.Module) -> dict[str, Factors]:
    taken = factors(model)
    for key in taken:
        owner, _, stack = key.rpartition(".")
        for factor in FACTORS:
            delattr(model.get_submodule(owner), stack + factor)
    return taken
