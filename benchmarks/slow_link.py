"""A communication-bound FSDP step on a rate-limited link. The target is twice bf16's speed.

    python -m benchmarks.slow_link [--mbit 50 100 1000 0]

Three accidents of this set-up would flatter float8, so every variant is spared them:

- gloo's reduce-scatter sends twice what it needs to, so gradients always go by all-to-all.
- gloo's ranks often take turns on the link, more so with large messages. Here both send at once.
- A CPU's bf16 matmul can be very slow, so bf16 layers multiply in float32, as float8 layers do.
"""

import argparse
import os
import statistics
import time
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from benchmarks.swiglu import SwiGLU
from benchmarks.two_hosts import limit, received_bytes, two_hosts
from fp8dist import compat, convert_to_float8_training
from fp8dist.parallel_styles import fully_shard_float8
from fp8dist.parallel_styles.reduction import AllToAllReduce

WIDTH, HIDDEN, DEPTH, TOKENS = 512, 1536, 4, 32


class Float32Matmul(nn.Linear):
    def forward(self, x):
        return F.linear(x.float(), self.weight.float()).to(x.dtype)


def blocks(depth=DEPTH):
    torch.manual_seed(0)
    return nn.Sequential(*(SwiGLU(WIDTH, HIDDEN) for _ in range(depth)))


def multiply_in_float32(model):
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = Float32Matmul
    return model


def shard(model, mesh, reduce=torch.float32, shard_one=fully_shard_float8):
    """FSDP with bf16 activations, whose gradients travel as `reduce`: a dtype, or `"float8"`."""
    in_float8 = reduce == "float8"
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32 if in_float8 else reduce)
    for module in (*model, model):
        if in_float8:
            shard_one(module, mesh=mesh, mp_policy=policy, float8_reduce=True)
        else:
            shard_one(module, mesh=mesh, mp_policy=policy)
            compat.set_reduce_scatter(module, lambda: AllToAllReduce(lambda *_: False))
    return model


def exchange(received, sent):
    """Between two ranks. Asking to receive comes first, or it would queue behind our own data."""
    rank = dist.get_rank()
    received, sent = received.view(2, -1), sent.view(2, -1)
    requests = [dist.irecv(received[1 - rank], 1 - rank), dist.isend(sent[1 - rank], 1 - rank)]
    received[rank].copy_(sent[rank])
    for request in requests:
        request.wait()


def all_to_all(sent, *_):
    received = torch.empty_like(sent)
    exchange(received, sent)
    return received


class AllGather:
    def allocate(self, size, *, dtype, device):
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor, input_tensor, group, async_op=False):
        exchange(output_tensor, input_tensor.expand(2, -1))


def training_step(model):
    for block in model:
        block.set_custom_all_gather(AllGather())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    x = torch.randn(TOKENS, WIDTH, generator=torch.Generator().manual_seed(dist.get_rank()))

    def step():
        optimizer.zero_grad()
        model(x).float().square().mean().backward()
        optimizer.step()

    step()
    return step


def measure(step):
    dist.barrier()
    start, before = time.perf_counter(), received_bytes()
    step()
    dist.barrier()
    return time.perf_counter() - start, received_bytes() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--mbit", type=int, nargs="+", default=[50, 100, 1000, 0], help="0: no limit"
    )
    parser.add_argument("--recipe", default="rowwise")
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()

    def float8():
        return convert_to_float8_training(blocks(), config=args.recipe)

    with two_hosts() as mesh, mock.patch.object(compat, "all_to_all", all_to_all):
        models = {
            "bf16 gather, float32 reduce": shard(multiply_in_float32(blocks()), mesh),
            "bf16 gather, bf16 reduce": shard(multiply_in_float32(blocks()), mesh, torch.bfloat16),
            "float8 gather, float32 reduce": shard(float8(), mesh),
            "float8 gather, float8 reduce": shard(float8(), mesh, "float8"),
        }
        steps = {name: training_step(model) for name, model in models.items()}
        for mbit in args.mbit:
            limit(mbit)
            # In turns, so that a change in the machine's load meets all variants alike.
            turns = [[measure(step) for step in steps.values()] for _ in range(args.steps)]
            results = [
                [statistics.median(figure) for figure in zip(*column, strict=True)]
                for column in zip(*turns, strict=True)
            ]
            print(f"\n{f'{mbit} Mbit/s' if mbit else 'No limit'}, load {os.getloadavg()[0]:.1f}")
            for name, (seconds, count) in zip(steps, results, strict=True):
                speed = results[0][0] / seconds
                link = f", of which the link needs {8e-6 * count / mbit:.2f} s" if mbit else ""
                print(f"  {name:<30}{count / 1e6:6.1f} MB {speed:5.2f}× {seconds:6.2f} s{link}")


if __name__ == "__main__":
    main()
