"""What an expert layer sends under each recipe, on 2 × 2 ranks of FSDP and expert parallelism.

    python -m benchmarks.expert_wire

The layer has the widths of Qwen3-30B-A3B, with fewer experts. Bytes are those that a rank hands to
its collectives, scales included, as a share of the same layer's in bf16.
"""

import warnings

import torch.distributed as dist
from torch.distributed.tensor.parallel import parallelize_module

from benchmarks.recipes import for_all_layers
from fp8dist import conversion_report, convert_to_float8_training
from fp8dist.config import recipe_names
from fp8dist.parallel_styles import Float8ExpertParallel, fully_shard_float8
from tests import ranks
from tests.architectures import tiny
from tests.experts import Experts, expert_step, routed
from tests.helpers import Wire

EXPERTS, WIDTH, HIDDEN, TOKENS = 4, 2048, 768, 32
FAMILIES = ("mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "granitemoe", "llama4_text")


def traffic(recipe):
    """The bytes of each large all-to-all of a step, and of all gathers. `None` is bf16."""
    module, mesh = Experts(EXPERTS, WIDTH, HIDDEN).bfloat16(), ranks.mesh(shard=2, ep=2)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No layer was converted")
        convert_to_float8_training(
            module,
            config=recipe and for_all_layers(recipe),
            experts=True,
            module_filter_fn=lambda *_: recipe is not None,
        )
    parallelize_module(module, mesh["ep"], Float8ExpertParallel())
    fully_shard_float8(module, mesh=mesh["shard"], reshard_after_forward=True)
    x, choices, weights, grad = routed(TOKENS, EXPERTS, WIDTH, seed=dist.get_rank())
    with Wire() as wire:
        expert_step(module, x.bfloat16(), choices, weights.bfloat16(), grad.bfloat16())
    large = []
    for call in wire.of("all_to_all")[1:]:  # the first has the counts
        if large and call.bytes < large[-1] / 4:  # the scales of the one before
            large[-1] += call.bytes
        else:
            large.append(call.bytes)
    return large, sum(call.bytes for call in wire.of("all_gather"))


def float8_share(family):
    """Of the weights that a matmul reads, other than the head's and the routers'."""
    model = convert_to_float8_training(tiny(family), experts=True)
    layers = conversion_report(model).layers
    counted = [x for x in layers if not x.name.endswith(("lm_head", ".gate", ".router"))]
    return sum(x.parameters for x in counted if x.recipe) / sum(x.parameters for x in counted)


def main():
    print(f"{'':20}  tokens  gradients  FSDP gather  large all-to-alls")
    base = None
    for recipe in (None, *recipe_names()):
        large, gathered = ranks.run(4, traffic, recipe)[0]
        figures = large[0], large[2], gathered
        base = base or figures
        tokens, gradients, gather = (a / b for a, b in zip(figures, base, strict=True))
        print(f"{recipe or 'bf16':20}{tokens:8.3f}{gradients:11.3f}{gather:13.3f}{len(large):19}")
    ranks.close_all()
    print("\nShare of matmul weights in float8, head and routers aside")
    for family in FAMILIES:
        print(f"{family:20}{float8_share(family):8.1%}")


if __name__ == "__main__":
    main()
