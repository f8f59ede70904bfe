"""A model as a chain of layers that pass on only the residual stream, which a pipeline can cut.

A part of the chain runs in the model's own forward, with stand-ins for all other layers. Nothing in
a model says whether that is right, so a trial cuts it after every block and compares the logits.
"""

import functools
import operator
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8dist import compat
from fp8dist.launch.job import Job
from fp8dist.launch.model import attention, hub, modules
from fp8dist.launch.model.microbatch import MicroBatch
from fp8dist.launch.model.modules import Elsewhere
from fp8dist.launch.model.stand_in import Unfit, agree, trial
from fp8dist.names import tied_parameters


class Chain(NamedTuple):
    """The names of all of a model's layers that have parameters."""

    before: list[str]
    """Embeddings, and the layers that text never reaches."""
    blocks: list[str]
    after: list[str]
    tied: str | None
    """The embedding, if the head shares its weight."""
    width: int
    results: int | None
    """The length of the tuple that a block returns, if it returns one."""
    labels: dict[str, dict[str, str]]
    """The text attributes of each block, such as its kind, which the model's forward may read."""

    @property
    def names(self) -> list[str]:
        return [*self.before, *self.blocks, *self.after]

    def stand_in(self, name: str, output: Tensor | None = None) -> Elsewhere:
        module = Elsewhere(output, self.results if name in self.blocks else None)
        # Llama 4 asks its embedding's weight for a device.
        vars(module).update(self.labels.get(name, {"weight": output}))
        return module

    @contextmanager
    def only(
        self, model: nn.Module, names: Sequence[str], arriving: Tensor | None, batch: MicroBatch
    ) -> Iterator[None]:
        """Leaves a model these consecutive layers. Unless they are the first, they get `arriving`.

        The model then takes only a shape and a dtype from its embeddings, which return zeros.
        """
        others = {name: self.stand_in(name) for name in self.names if name not in names}
        if arriving is not None:
            zero = torch.zeros((), dtype=arriving.dtype, device=batch.inputs.device)
            blank = zero.expand(*batch.inputs.shape, self.width)
            others |= {name: self.stand_in(name, blank) for name in self.before}
            previous = self.blocks[self.blocks.index(names[0]) - 1]
            others[previous] = self.stand_in(previous, arriving)
        with modules.replaced(model, {**others}):
            yield

    def stream_after(self, model: nn.Module, name: str, batch: MicroBatch) -> Tensor:
        """Runs the model without its head, and returns what the block `name` has returned."""
        outputs: list[Any] = []
        block, decoder = model.get_submodule(name), model.get_submodule(name.partition(".")[0])
        with block.register_forward_hook(lambda _, args, output: outputs.append(output)):
            attention.call(decoder, batch)
        (output,) = outputs
        return output if self.results is None else output[0]  # type: ignore[no-any-return]


@trial("parallel.pp")
def chain_of(job: Job, model: Any) -> Chain:
    """Raises unless the model can be cut between any two of its blocks."""
    config = hub.text_config(model)
    if any(value for key, value in vars(config).items() if key.endswith("layerdrop")):
        raise Unfit("it skips blocks at random")
    if config._attn_implementation not in (attention.NAME, "sdpa"):  # others may need a GPU
        config._attn_implementation = "eager"
    tokens = torch.arange(16, 32).view(2, 8)
    batch = MicroBatch(tokens, tokens, tokens, 0.0, (0,))
    blocks, others = _layers(model)
    with _watching(model, [*blocks, *others]) as whole:
        expected = attention.logits_of(model, batch)
    if any(map(compat.version, model.parameters())):  # as RWKV does, in all stages at once
        raise Unfit("its forward changes its own weights")
    chain = _in_order(model, blocks, others, whole, batch)
    stream = None
    with _watching(model, blocks) as cut:
        for block in blocks:
            is_last = block == blocks[-1]
            names = [*chain.before * (stream is None), block, *chain.after * is_last]
            with chain.only(model, names, stream, batch):
                if is_last:
                    logits = attention.logits_of(model, batch)
                else:
                    stream = chain.stream_after(model, block, batch)
    # What a block is given may matter only in long sequences, as a choice of the best keys does.
    given = ([call.shapes for call in calls if call.name in blocks] for calls in (whole, cut))
    if operator.ne(*given) or not agree(logits, expected):
        raise Unfit("its layers pass on more than the residual stream")
    return chain


class _Call(NamedTuple):
    name: str
    shapes: list[torch.Size]
    """Of the tensors among its arguments."""
    output: Any


@contextmanager
def _watching(model: nn.Module, names: list[str]) -> Iterator[list[_Call]]:
    calls: list[_Call] = []

    def note(name: str, _: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        shapes = [x.shape for x in compat.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        calls.append(_Call(name, shapes, output))

    with ExitStack() as hooks:
        for name in names:
            layer, hook = model.get_submodule(name), functools.partial(note, name)
            hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
        yield calls


def _in_order(
    model: Any, blocks: list[str], others: list[str], calls: list[_Call], batch: MicroBatch
) -> Chain:
    order = [call.name for call in calls]
    if [name for name in order if name in blocks] != blocks:
        raise Unfit("it does not run each of its blocks once")
    output = calls[start := order.index(blocks[0])].output
    results = len(output) if isinstance(output, tuple | list) else None
    if (shape := (output if results is None else output[0]).shape)[:-1] != batch.inputs.shape:
        raise Unfit("its residual stream is not one vector for each token")
    after = [name for name in others if name in order[start:]]
    before = [name for name in others if name not in after]
    labels = {
        name: {k: v for k, v in vars(model.get_submodule(name)).items() if isinstance(v, str)}
        for name in blocks
    }
    return Chain(before, blocks, after, _tied(model, others), shape[-1], results, labels)


def _layers(model: nn.Module) -> tuple[list[str], list[str]]:
    """The names of the blocks, and of the largest other modules that have parameters."""
    used = modules.used_by_text(model).intersection(modules.blocks(model))
    blocks = [name for name, module in model.named_modules() if module in used]
    if len(lists := {name.rpartition(".")[0] for name in blocks}) != 1:
        raise Unfit("its blocks are not in one list")
    path, others = lists.pop().split("."), []
    for depth, step in enumerate(path):
        holder = model.get_submodule(".".join(path[:depth]))
        for name, _ in holder.named_parameters(recurse=False):
            raise Unfit(f"its parameter {name} belongs to no layer")
        for name, child in holder.named_children():
            if name != step and [*child.parameters()]:
                others.append(".".join([*path[:depth], name]))
    return blocks, others


def _tied(model: Any, others: list[str]) -> str | None:
    names = {model.get_submodule(name): name for name in others}
    embedding, head = (names.get(m) for m in (model.get_input_embeddings(), modules.head(model)))
    if embedding is None or head is None:
        raise Unfit("its embedding or its head lies inside another layer")
    ties = tied_parameters(model)
    for tie in ties:
        if tie != [f"{embedding}.weight", f"{head}.weight"]:
            raise Unfit(f"{tie[0]} is tied to {tie[1]}")
    return embedding if ties else None
