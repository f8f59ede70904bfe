"""Three ways to run float8 layers as CUDA graphs in your own loop. It needs a GPU.

python examples/cuda_graphs.py
"""

import torch
import torch.nn.functional as F
from torch import nn

from fp8dist import convert_to_float8_training

TOKENS, WIDTH, STEPS = 256, 256, 20


def by_hand(model, x):
    """One graph holds the forward, the loss and the backward."""
    fixed = x.clone()  # a replay reads the addresses that the capture saw
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # the warm-up builds the kernels
        F.mse_loss(model(fixed), fixed).backward()
    torch.cuda.current_stream().wait_stream(stream)
    model.zero_grad()  # so that a replay writes the gradients, and does not add to them

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        loss = F.mse_loss(model(fixed), fixed)
        loss.backward()

    def compute_gradients(batch):
        fixed.copy_(batch)
        graph.replay()
        return loss

    return compute_gradients


def as_a_callable(model, x):
    """The model's forward and backward are a graph each. It must have no hooks of its own."""
    return _with_a_loss(torch.cuda.make_graphed_callables(nn.Sequential(model), (x,)))


def compiled(model, x):
    """The compiler captures what it has built, once it has run."""
    return _with_a_loss(torch.compile(model, mode="reduce-overhead"))


def _with_a_loss(model):
    def compute_gradients(batch):
        model.zero_grad()
        loss = F.mse_loss(model(batch), batch)
        loss.backward()
        return loss

    return compute_gradients


def train(way):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
    convert_to_float8_training(model.to("cuda", torch.bfloat16), config="rowwise")
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    batches = torch.randn(STEPS, TOKENS, WIDTH, device="cuda", dtype=torch.bfloat16)
    compute_gradients, losses = way(model, batches[0].clone()), []
    for batch in batches:
        losses.append(compute_gradients(batch).item())
        optimizer.step()
    return losses


def main():
    results = {way.__name__: train(way) for way in (by_hand, as_a_callable, compiled)}
    for name, losses in results.items():
        print(f"{name}: the loss went from {losses[0]:.3f} to {losses[-1]:.3f}")
    return results


if __name__ == "__main__":
    main()
