"""A transformers model's own tensor-parallel plan, in PyTorch's styles and ours."""

import inspect
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    PrepareModuleInput,
    RowwiseParallel,
    parallelize_module,
)

from fp8dist import compat
from fp8dist.layers import Float8Linear
from fp8dist.layers.experts import expert_modules
from fp8dist.names import is_in_block, tied_parameters
from fp8dist.parallel_styles.plain import (
    KeepingFrozen,
    OwnTokens,
    PlainParameters,
    PlainTokens,
    SharedByHeads,
)
from fp8dist.parallel_styles.tensor_parallel import (
    Float8ColwiseParallel,
    Float8RowwiseParallel,
    PrepareFloat8ModuleInput,
)
from fp8dist.runtime import state_of

# What each entry gives as its output, for colwise, or takes as its input, for rowwise.
_COLWISE: dict[str, Placement] = {"colwise": Shard(-1), "colwise_gather_output": Replicate()}
_ROWWISE: dict[str, Placement] = {"rowwise": Shard(-1), "rowwise_split_input": Replicate()}
_EMBEDDING = "embedding_rowwise"
_HEAD_NORM = "replicated_with_grad_allreduce"
_LATENT = "mla_kv_a_proj"
_KNOWN = (*_COLWISE, *_ROWWISE, _EMBEDDING, _HEAD_NORM, _LATENT)
_BY_HEADS = {**dict.fromkeys(("q_proj", "k_proj", "v_proj"), "colwise"), "o_proj": "rowwise"}
# transformers leaves GPT-OSS's attention whole, and in its older releases the others' too.
_ATTENTION = {
    "gpt_oss": _BY_HEADS,
    "granitemoe": _BY_HEADS,
    "deepseek_v3": {
        **dict.fromkeys(("q_proj", "q_b_proj", "kv_b_proj"), "colwise"),
        "kv_a_proj_with_mqa": _LATENT,
        "o_proj": "rowwise",
    },
}


def transformers_plan(
    model: nn.Module, *, sequence_parallel: bool = True
) -> dict[str, ParallelStyle]:
    """Translates `model.tp_plan` into a plan for `parallelize_module(model, mesh, plan)`.

    Convert the model first: float8 layers get the float8 styles, and the others PyTorch's. The
    input of an attention or MLP module is cast and gathered once for all of its layers. A head
    that is tied to the embedding stays tied. Inputs and logits are whole, plain tensors.

    With `sequence_parallel`, the residual stream is a DTensor split along the sequence, of any
    length, and the norms work on their own part of it. The mesh size must divide the number of
    key-value heads.

    In a mixture of experts, apply `Float8ExpertParallel(ranks_per_batch=mesh.size())` to the
    experts first. Each rank then routes its own part of the sequence, through routers and shared
    experts that all ranks hold. Without that style, every rank computes the whole mixture.

    Raises:
        ValueError: if the model has no plan, its plan has an unknown entry, or it has a parameter
            that the plan would leave with only part of its gradient.
    """
    mixtures = _mixtures(model)
    entries = _entries(model, mixtures)
    stream = Shard(1) if sequence_parallel else Replicate()
    # Attention and MLP modules: what lies between a block and the layers that the plan names.
    parents = {name.rpartition(".")[0] for name, entry in entries.items() if entry in _COLWISE}
    branches = {name for name in parents if is_in_block(name)}
    # A branch without a rowwise layer gathers each layer's output, and runs whole on every rank.
    split = {b for b in branches for n, e in entries.items() if e in _ROWWISE and _is_in(n, b)}
    latent = {name.rpartition(".")[0] for name, entry in entries.items() if entry == _LATENT}

    plan: dict[str, ParallelStyle] = {}
    for name, module in model.named_modules():
        parent, _, leaf = name.rpartition(".")
        if mixtures.get(name):
            plan[name] = OwnTokens(stream, stream)
        elif name in split and name not in latent:
            plan[name] = _prepare_branch(module, stream)
        elif (name in mixtures or name in branches - split) and sequence_parallel:
            plan[name] = PlainTokens(stream, Replicate(), stream)
        elif parent in latent and leaf in ("q_a_proj", "kv_a_proj_with_mqa"):
            shared = model.get_submodule(parent).qk_rope_head_dim if name in entries else 0
            plan[name] = _compress(stream, shared)  # type: ignore[arg-type]
        elif name in entries:
            reads_stream = parent not in branches or (parent in latent and leaf == "q_proj")
            arrives = stream if reads_stream else Replicate()
            plan[name] = _translate(module, entries[name], arrives, stream)
        own = {key for key, _ in module.named_parameters(recurse=False)}
        own -= {"sinks"} if name in split - latent else set()  # they are split with the heads
        if not own or (name in plan and name not in branches):
            continue
        if any(_is_in(name, mixture) for mixture in mixtures):
            continue
        if parent in latent and leaf.endswith("_a_layernorm"):
            continue  # it sees the whole latent, and the layer after it adds up its gradient
        if branch := next((b for b in branches if _is_in(name, b)), None):
            if any(e == "colwise" for n, e in entries.items() if _is_in(n, branch)):
                raise ValueError(
                    f"'{name}' has parameters that the model's plan leaves out, and each rank "
                    "would train them on its own heads or features only. Write a plan for it."
                )
        elif sequence_parallel and "Norm" in type(module).__name__:
            plan[name] = KeepingFrozen()
        elif sequence_parallel:
            raise ValueError(
                f"'{name}' is neither in the model's plan nor a norm, so it cannot work on a part "
                "of the sequence. Turn sequence_parallel off."
            )
    return _keeping_ties(model, plan, entries)


def _is_in(name: str, parent: str) -> bool:
    return f"{name}.".startswith(f"{parent}.")


def _mixtures(model: nn.Module) -> dict[str, bool]:
    """The modules that hold a router and its experts, and whether those are divided."""
    mixtures = {}
    for name, experts in expert_modules(model).items():
        parent, state = name.rpartition(".")[0], state_of(experts)
        is_divided = state is not None and state.ranks_per_batch is not None
        if not parent.rpartition(".")[2].isdigit():
            mixtures[parent] = is_divided
        elif is_divided:
            raise ValueError(
                f"'{name}' lies directly in its block, so the plan cannot tell which layers see "
                "a rank's own tokens. Use expert parallelism without tensor parallelism."
            )
    return mixtures


def _entries(model: nn.Module, mixtures: Iterable[str]) -> dict[str, str]:
    """The model's plan, by the full name of each module, outside the mixtures of experts."""
    patterns = dict(getattr(model, "tp_plan", None) or {})
    if own := _ATTENTION.get(getattr(getattr(model, "config", None), "model_type", "")):
        patterns = {pattern: e for pattern, e in patterns.items() if "attn" not in pattern}
        patterns |= {f"model.layers.*.self_attn.{layer}": e for layer, e in own.items()}
    if not any(entry in _ROWWISE for entry in patterns.values()):
        raise ValueError(f"{type(model).__name__} has no tensor-parallel plan for its layers.")
    for pattern, entry in patterns.items():
        if entry not in _KNOWN and ".experts." not in f"{pattern}.":
            raise ValueError(
                f"The model's plan has the entry '{entry}' for '{pattern}', which has no "
                f"translation. The known entries are {', '.join(_KNOWN)}."
            )
    # Some releases of transformers name the embedding only if the head is tied to it.
    embedding = getattr(model, "get_input_embeddings", lambda: None)()
    entries = {}
    for name, module in model.named_modules():
        if module is embedding and isinstance(module, nn.Embedding):
            entries[name] = _EMBEDDING
        for pattern, entry in patterns.items():
            if name.count(".") == pattern.count(".") and fnmatchcase(name, pattern):
                entries[name] = entry
    return {n: e for n, e in entries.items() if not any(_is_in(n, m) for m in mixtures)}


def _translate(
    module: nn.Module, entry: str, arrives: Placement, stream: Placement
) -> ParallelStyle:
    is_float8 = isinstance(module, Float8Linear)
    if entry in _COLWISE:
        colwise = Float8ColwiseParallel if is_float8 else _PlainColwise
        return colwise(input_layouts=arrives, output_layouts=_COLWISE[entry])
    if entry == _HEAD_NORM:
        # It sees this rank's heads. Which dim holds them does not matter to a norm over the last.
        return KeepingFrozen(use_local_output=True)
    rowwise = Float8RowwiseParallel if is_float8 else _PlainRowwise
    return rowwise(
        input_layouts=_ROWWISE.get(entry, Replicate()),
        output_layouts=stream,
        # As a DTensor the stream keeps its global length, from which the model makes its masks.
        use_local_output=stream.is_replicate(),
    )


def _compress(stream: Placement, shared_by_heads: int) -> ParallelStyle:
    """For a layer that makes a latent of DeepSeek's attention. Only that is gathered."""

    def apply(_: nn.Module, shard: Callable[[ParallelStyle], None]) -> None:
        if stream.is_shard():
            shard(OwnTokens(stream, Replicate()))
        if shared_by_heads:
            shard(SharedByHeads(shared_by_heads))

    return _Around(apply)


def _prepare_branch(branch: nn.Module, stream: Placement) -> ParallelStyle:
    """Gathers the first argument, whether the block passes it by position or by keyword."""
    names = list(inspect.signature(branch.forward).parameters)
    is_float8 = any(isinstance(layer, Float8Linear) for layer in branch.children())
    prepare = (PrepareFloat8ModuleInput if is_float8 else PrepareModuleInput)(
        input_kwarg_layouts={names[0]: stream},
        desired_input_kwarg_layouts={names[0]: Replicate()},
    )

    def by_keyword(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (), {**dict(zip(names, args, strict=False)), **kwargs}

    def apply(module: nn.Module, shard: Callable[[ParallelStyle], None]) -> None:
        module.register_forward_pre_hook(by_keyword, with_kwargs=True)
        shard(prepare)
        if hasattr(module, "sinks"):
            shard(PlainParameters(Shard(0)))

    return _Around(apply)


def _keeping_ties(
    model: nn.Module, plan: dict[str, ParallelStyle], entries: dict[str, str]
) -> dict[str, ParallelStyle]:
    """Styles give each module a new weight, so the last of a tied pair takes the first's again."""
    pairs = ((group[0], name) for group in tied_parameters(model) for name in group[1:])
    for pair in pairs:
        first, layer = (name.removesuffix(".weight") for name in pair)
        if first not in entries and layer not in entries:
            continue
        if entries.get(first) != _EMBEDDING or entries.get(layer) not in _COLWISE:
            raise ValueError(f"'{first}' and '{layer}' are tied, but the plan shards them apart.")
        plan[layer] = _tied_to(model.get_submodule(first), plan[layer])
    return plan


def _tied_to(embedding: nn.Module, style: ParallelStyle) -> ParallelStyle:
    def apply(head: nn.Module, shard: Callable[[ParallelStyle], None]) -> None:
        shard(style)
        embedding.weight = head.weight  # both are split along the vocabulary

    return _Around(apply)


class _AnyLength(ParallelStyle):
    """Lets one of PyTorch's styles take an unevenly split sequence, on every release."""

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        with compat.mending_uneven_gathers(module):
            return super()._apply(module, device_mesh)  # type: ignore[safe-super]


class _PlainColwise(_AnyLength, ColwiseParallel):
    pass


class _PlainRowwise(_AnyLength, RowwiseParallel):
    pass


class _Around(ParallelStyle):
    """A style made from a function, which gets the module and a way to apply other styles."""

    def __init__(self, apply: Callable[[nn.Module, Callable[[ParallelStyle], None]], None]) -> None:
        self.apply = apply

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        def shard(style: ParallelStyle) -> None:
            parallelize_module(module, device_mesh, style, src_data_rank=self.src_data_rank)

        self.apply(module, shard)
        return module
