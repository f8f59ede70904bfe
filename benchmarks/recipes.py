"""The named recipes as the benchmarks take them."""

from dataclasses import replace

from fp8dist.config import named_recipe


def for_all_layers(name):
    """Without a high-precision tail, which would take most of a model of a block or two."""
    return replace(named_recipe(name), high_precision_tail=0)
