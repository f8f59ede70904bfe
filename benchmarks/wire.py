"""Collectives and bytes of each recipe on two ranks, beside bf16 and torchao.

    python -m benchmarks.wire

The bytes are the kernel's count on the link, with headers. Gradients of all variants go by
all-to-all, since gloo's reduce-scatter sends twice what it needs to.
"""

import functools
from collections import Counter

import torch
import torch.distributed as dist
import torchao.float8
from torch.distributed.fsdp import fully_shard

import fp8dist
from benchmarks.recipes import for_all_layers
from benchmarks.slow_link import WIDTH, blocks, multiply_in_float32, shard
from benchmarks.swiglu import (
    OUR_STYLES,
    PLAIN_STYLES,
    sequence_parallel,
    torchao_styles,
    with_torchao,
)
from benchmarks.two_hosts import received_bytes, two_hosts
from fp8dist import compat
from fp8dist.config import recipe_names

SEQUENCE = 1024


class Tap(compat.DispatchMode):
    """Runs each collective to its end, and books what arrived meanwhile to its kind."""

    def __init__(self):
        super().__init__()
        self.calls, self.bytes = Counter(), Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, *compat.TRACING_TENSORS) for kind in types):
            return NotImplemented
        if (collective := compat.collective(op, args)) is None:
            return op(*args, **(kwargs or {}))
        kind, before = collective[0], received_bytes()
        result = op(*map(as_bytes, args)) if kind == "all_gather" else op(*args)
        for leaf in compat.tree_leaves(result):
            if isinstance(leaf, torch.ScriptObject):
                dist.Work.unbox(leaf).wait()
            elif op.namespace != "c10d":
                compat.WAIT_OP(leaf)
        self.calls[kind] += 1
        self.bytes[kind] += received_bytes() - before
        return result.view(args[0].dtype) if op is compat.ALL_GATHER_OP else result


def as_bytes(value):
    """torchao gathers a float8 dtype, which gloo does not take."""
    return value.view(torch.uint8) if isinstance(value, torch.Tensor) else value


def second_step(model, x, after_step=lambda model: None):
    """Taps a step with its optimizer. The first step sets things up."""
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for _ in range(2):
        with Tap() as step:
            model(x.detach().requires_grad_()).float().square().mean().backward()
            optimizer.step()
            after_step(model)
    return step


def fsdp(convert, mesh, *, after_step=lambda model: None, **options):
    """Gathered bytes, collectives other than FSDP's own, and bytes for each weight."""
    model = shard(convert(blocks(depth=2)), mesh, **options)
    step = second_step(model, torch.randn(16, WIDTH), after_step)
    weights = sum(parameter.numel() for parameter in model.parameters())
    # Each of two ranks has half of a tensor already.
    return step.bytes["all_gather"], step.calls["all_reduce"], 2 * step.bytes.total() / weights


def tensor_parallel(convert, mesh, styles):
    """Collectives and gathered bytes of a block under sequence parallelism."""
    model = convert(blocks(depth=1).bfloat16())
    sequence_parallel(model, mesh, styles)
    step = second_step(model, torch.randn(1, SEQUENCE // 2, WIDTH, dtype=torch.bfloat16))
    return step.calls.total(), step.bytes["all_gather"]


def all_to_all(mesh, granularity):
    """The bytes of a change of the sharded dim, in bf16 if there is no `granularity`."""
    x = torch.randn(SEQUENCE, 4096, dtype=torch.bfloat16)
    if granularity is not None:
        x = fp8dist.to_float8(x, fp8dist.CastConfig(scaling_granularity=granularity))
    with Tap() as move:
        # The op that DTensor calls on a GPU. On a CPU mesh it gathers instead, whatever the dtype.
        compat.ALL_TO_ALL_OP(x, 0, 1, mesh.get_group().group_name)
    return move.bytes.total()


def rows(mesh):
    """For each variant: its name, FSDP's figures, the block's, and bytes with float8 reduction."""
    plain = multiply_in_float32
    yield "bf16", fsdp(plain, mesh), tensor_parallel(plain, mesh, PLAIN_STYLES), None

    # torchao has a float8 gather and styles of its own for tensorwise alone.
    for recipe in ("tensorwise", "rowwise", "rowwise_with_gw_hp"):
        own = recipe == "tensorwise"
        convert = functools.partial(with_torchao, recipe=recipe)
        gathering = functools.partial(convert, float8_gather=own)
        block = tensor_parallel(convert, mesh, torchao_styles(recipe))
        yield f"torchao {recipe}", fsdp(gathering, mesh, shard_one=fully_shard), block, None
        if own:
            call = torchao.float8.precompute_float8_dynamic_scale_for_fsdp
            figures = fsdp(gathering, mesh, shard_one=fully_shard, after_step=call)
            yield "  with its manual call", figures, block, None

    for recipe in recipe_names():
        convert = functools.partial(
            fp8dist.convert_to_float8_training, config=for_all_layers(recipe)
        )
        reduced = fsdp(convert, mesh, reduce="float8")[2]
        yield recipe, fsdp(convert, mesh), tensor_parallel(convert, mesh, OUR_STYLES), reduced


def main():
    with two_hosts() as mesh:
        print(f"{'':28}{'FSDP, 6 weights':<42}SwiGLU block under TP")
        print(f"{'':28}gathers  all-reduces  B/weight  reduced   collectives  gathers")
        base = None
        for name, (gathered, extra, total), (calls, block), reduced in rows(mesh):
            base = base or (gathered, block)
            print(
                f"{name:<28}{gathered / base[0]:7.3f}{extra:13}{total:10.3f}"
                f"{f'{reduced:.3f}' if reduced else '':>9}{calls:14}{block / base[1]:9.3f}",
                flush=True,
            )
        print("\nAll-to-all of a Float8Tensor, as a share of bf16's bytes")
        plain = all_to_all(mesh, None)
        for granularity in fp8dist.ScalingGranularity:
            if not granularity.name.startswith("NVFP4"):  # only layers cast to that
                print(f"{granularity.name:<28}{all_to_all(mesh, granularity) / plain:7.3f}")


if __name__ == "__main__":
    main()
