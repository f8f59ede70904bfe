"""Launches and bytes moved by the float8 gradient reduction of one block of Llama 3 8B.

    python -m benchmarks.reduce_launches [--ranks 2 8 64]

It runs the real reduction on meta tensors, so it needs Triton but no GPU. The all-to-all itself is
left out.
"""

import argparse
from types import SimpleNamespace
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.kernels import Block, recording
from fp8dist import compat
from fp8dist.kernels import backend, hardware
from fp8dist.parallel_styles.reduction import AllToAllReduce, _is_weight_matrix

DEVICES = {
    "H100": hardware.nvidia_support((9, 0), (12, 9)),
    "MI300": hardware.amd_support("gfx942", (6, 4)),
    "A100": hardware.nvidia_support((8, 0), (12, 9)),
}


def measure(support, ranks):
    """The name and bytes of each launch, for float32 gradients."""
    with torch.device("meta"):
        block = nn.ModuleList([nn.RMSNorm(4096), nn.RMSNorm(4096), Block()])
    gradients = [
        (module, name, parameter, parameter.numel() // ranks)
        for module in block.modules()
        for name, parameter in module.named_parameters(recurse=False)
    ]
    reduce = AllToAllReduce(_is_weight_matrix)
    reduce.expect(gradients)
    shard = torch.empty(sum(length for *_, length in gradients), device="meta")
    whole = torch.empty(ranks * len(shard), device="meta")
    group = SimpleNamespace(size=lambda: ranks, group_name="")

    def uses_triton(x, dtypes=()):
        """As on that GPU, where a kernel that needs a dtype which it lacks does not run."""
        return all(dtype in support.dtypes for dtype in dtypes)

    with (
        recording() as launches,
        mock.patch.object(hardware, "support", return_value=support),
        mock.patch.object(backend, "uses_triton", uses_triton),
        mock.patch.object(compat, "all_to_all", lambda rows, *_: torch.empty_like(rows)),
    ):
        reduce(shard, whole, group, dist.ReduceOp.AVG)
        launches.clear()  # the first step copies a table to the device
        reduce(shard, whole, group, dist.ReduceOp.AVG)
    return launches


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 8, 64])
    args = parser.parse_args()
    print("| device | ranks | launches | GB |\n|---|---|---|---|")
    for device, support in DEVICES.items():
        for ranks in args.ranks:
            launches = measure(support, ranks)
            moved = sum(size for _, size in launches)
            print(f"| {device} | {ranks} | {len(launches)} | {moved / 1e9:.2f} |")


if __name__ == "__main__":
    main()
