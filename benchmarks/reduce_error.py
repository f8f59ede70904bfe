"""The error of the float8 reduction on a real model's gradients, beside that of bf16.

    python -m benchmarks.reduce_error [--model NAME] [--ranks 2 16]

One process plays each rank in turn, on its own English text. It downloads the model.
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fp8dist.kernels.reduce import Part, decode_sum, encode

TOKENS = 128


def through_float8(gradient, ranks):
    shards = gradient.view(ranks, -1)
    parts, result = (Part(shards.shape[1], in_float8=True),), torch.empty_like(shards)
    for row, shard in zip(encode(shards, parts), result, strict=True):
        decode_sum(row[None], parts, 1.0, shard)
    return result.view(gradient.shape)


def decibels(signal, noise):
    return 10 * (signal / noise).log10()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 16])
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    texts = [text for text in topics.values() if len(text) > 10 * TOKENS]
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    matrices = [parameter for parameter in model.parameters() if parameter.ndim == 2]
    wires = {"float8": through_float8, "bf16": lambda gradient, _: gradient.bfloat16().float()}

    print("Signal-to-noise ratio of the summed gradient, in dB")
    print("ranks  sent as    all  worst matrix  worst row      bias")
    for ranks in args.ranks:
        exact = [torch.zeros_like(matrix) for matrix in matrices]
        errors = {name: [torch.zeros_like(matrix) for matrix in matrices] for name in wires}
        for text in texts[:ranks]:
            tokens = tokenizer(text[: 10 * TOKENS], return_tensors="pt").input_ids[:, :TOKENS]
            gradients = torch.autograd.grad(model(tokens, labels=tokens).loss, matrices)
            for index, gradient in enumerate(gradients):
                exact[index] += gradient
                for name, send in wires.items():
                    errors[name][index] += send(gradient, ranks) - gradient
        signal = [total.double().square().sum(1) for total in exact]
        for name, error in errors.items():
            noise = [matrix.double().square().sum(1) for matrix in error]
            power, rows = torch.cat(signal), torch.cat(noise)
            matrix = min(decibels(s.sum(), n.sum()) for s, n in zip(signal, noise, strict=True))
            row = decibels(power, rows)[power > 0].min()
            along = sum((e.double() * t).sum() for e, t in zip(error, exact, strict=True))
            print(
                f"{ranks:5}  {name:<8}{decibels(power.sum(), rows.sum()):6.1f}{matrix:14.1f}"
                f"{row:11.1f}{along / power.sum():10.1e}",
                flush=True,
            )


if __name__ == "__main__":
    main()
