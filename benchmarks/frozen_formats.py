"""What each format of frozen weights does to SmolLM2's predictions.

    python -m benchmarks.frozen_formats

The blocks' linear weights are rounded, and all else runs in float32. The text is the Python
language reference that ships with Python. The rows of NF4 need bitsandbytes, which runs on a CPU.
"""

import copy
import functools
import importlib.util
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fp8dist import kernels
from fp8dist.config import named_recipe
from fp8dist.kernels.quantized import FOUR_OVER_SIX, NVFP4

MODEL, ROWS, LENGTH = "HuggingFaceTB/SmolLM2-135M", 16, 256


def ours(format, weight):
    """The rounded values, and the bytes that they take."""
    (q,) = kernels.quantize(weight, [kernels.Target(format)])
    return kernels.dequantize(q), sum(part.nbytes for part in q.parts)


def nf4(weight, *, nested):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    data, state = quantize_4bit(weight, blocksize=64, quant_type="nf4", compress_statistics=nested)
    scales = state.absmax.nbytes + (state.state2.absmax.nbytes if nested else 0)
    return dequantize_4bit(data, state), data.nbytes + scales


FORMATS = {
    "float8, rowwise": functools.partial(ours, named_recipe("rowwise")._casts.weight.format),
    "nvfp4, amax to 6": functools.partial(ours, NVFP4),
    "nvfp4, four over six": functools.partial(ours, FOUR_OVER_SIX),
}
if importlib.util.find_spec("bitsandbytes"):
    FORMATS["NF4"] = functools.partial(nf4, nested=False)
    FORMATS["NF4, double quantization"] = functools.partial(nf4, nested=True)


@torch.no_grad()
def main():
    exact = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    texts = (tokenizer(text[: 20 * LENGTH]).input_ids for text in dict.fromkeys(topics.values()))
    rows = torch.tensor([ids[:LENGTH] for ids in texts if len(ids) >= LENGTH][:ROWS])
    wanted = [exact(row[None]).logits.log_softmax(-1) for row in rows]
    print(f"{rows.numel()} tokens\n{'format':26}{'of bf16':>8}{'error':>8}{'KL':>8}{'±':>7}")
    for name, round_ in FORMATS.items():
        model, size, count, error, norm = copy.deepcopy(exact), 0, 0, 0, 0
        for weight in (p for p in model.model.layers.parameters() if p.ndim == 2):
            values, taken = round_(weight.detach())
            size, count = size + taken, count + weight.numel()
            error, norm = error + (values - weight).square().sum(), norm + weight.square().sum()
            weight.copy_(values)
        kl = torch.stack(
            [
                (p.exp() * (p - model(row[None]).logits.log_softmax(-1))).sum(-1).mean()
                for row, p in zip(rows, wanted, strict=True)
            ]
        )
        figures = f"{size / (2 * count):8.3f}{(error / norm).sqrt():8.2%}"
        print(f"{name:26}{figures}{kl.mean():8.4f}{kl.std() / len(kl) ** 0.5:7.4f}", flush=True)


if __name__ == "__main__":
    main()
