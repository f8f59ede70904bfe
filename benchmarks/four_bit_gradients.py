"""What the rotation and the noise of `nvfp4` do to the gradients of a pretrained model's layers.

    python -m benchmarks.four_bit_gradients

Each layer gets the input and the gradient that it has in float32, so that errors do not pile up.
The exact `dx` is that of forward's rounded weight. The model is downloaded.
"""

import copy
from statistics import mean, stdev

import torch

from benchmarks.convergence import ABLATIONS, build, data, loss_of, nvfp4_without
from fp8dist import convert_to_float8_training, kernels
from fp8dist.names import linears

BLOCKS, SEQUENCES = range(0, 25, 4), 4
LOSS_SCALES = (1.0, 1.37)
"""The noise comes from the data, so another scale draws it anew. It changes nothing else."""


def operands():
    """The layer, its input and its output's gradient, for each layer of some blocks."""
    model, found = build("finetune", 0).requires_grad_(False), []
    model.enable_input_require_grads()

    def keep(layer, inputs, output):
        output.register_hook(lambda grad: found.append((layer, inputs[0].detach(), grad)))

    layers = [layer for at in BLOCKS for layer in linears(model.model.layers[at]).values()]
    hooks = [layer.register_forward_hook(keep) for layer in layers]
    loss_of(model, data("finetune", 0)[1][:SEQUENCES]).backward()
    for hook in hooks:
        hook.remove()
    return found


def figures(exact, first, second):
    """In percent: the error, and the part of it that two draws of the noise share."""
    power, a, b = exact.square().sum(), first - exact, second - exact
    error, bias = (a * a).sum() / power, (a * b).sum().clamp_min(0) / power
    return 100 * error.sqrt().item(), 100 * bias.sqrt().item()


def measure(layer, x, grad, recipe):
    weight = kernels.dequantize(*kernels.quantize(layer.weight, [recipe._casts.weight]))
    exact = grad @ weight, grad.flatten(0, 1).T @ x.flatten(0, 1)
    layer = convert_to_float8_training(copy.deepcopy(layer).requires_grad_(), config=recipe)
    output, draws = layer(x := x.clone().requires_grad_()), []
    for scale in LOSS_SCALES:
        found = torch.autograd.grad(output, (x, layer.weight), grad * scale, retain_graph=True)
        draws.append([each / scale for each in found])
    return [figure for each in zip(exact, *draws, strict=True) for figure in figures(*each)]


def main():
    layers = operands()
    print(f"The mean over {len(layers)} layers, in percent, with its standard error.\n")
    kinds = [f"`{name}`: {kind}" for name in ("dx", "dW") for kind in ("error", "bias")]
    print(f"| run | {' | '.join(kinds)} |\n|{'---|' * 5}")
    for name, off in ABLATIONS.items():
        columns = zip(*(measure(*each, nvfp4_without(off)) for each in layers), strict=True)
        cells = (f"{mean(c):.2f} ± {stdev(c) / len(c) ** 0.5:.2f}" for c in columns)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
