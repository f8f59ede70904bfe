"""How far a sampler's log-probabilities lie from the trainer's, for each recipe.

    python -m benchmarks.sampler_gap [--vllm]

The model is SmolLM2-135M, and the tokens are its own answers. Activations are bf16 on both sides.
The sampler is a few lines of PyTorch that cast as servers do, or with `--vllm` the real one, which
must be installed beside this library.
"""

import argparse
import copy
import functools
import os
import tempfile
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8dist

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ("tides", "sorting", "bread", "Rome", "primes", "bees", "jazz", "glaciers")
ANSWER = 96
CHANNELS, BLOCKS = "compressed-tensors", "fp8"


def recipe(name, **changes):
    return replace(fp8dist.Float8LinearConfig.from_recipe_name(name), **changes)


EXACT = {"round_scales_to_power_of_2": False, "dequantize_for_backward": True}
ROWS = {  # the trainer's recipe, the sampler's format, and whether that holds the recipe
    "bf16, and a bf16 sampler": (None, "bf16", False),
    "bf16": (None, CHANNELS, False),
    "tensorwise": (recipe("tensorwise"), CHANNELS, True),
    "rowwise": (recipe("rowwise"), CHANNELS, True),
    "rowwise, exact scales": (recipe("rowwise", **EXACT), CHANNELS, True),
    "blockwise": (recipe("blockwise"), BLOCKS, True),
    "blockwise, exact scales": (recipe("blockwise", **EXACT), BLOCKS, True),
    "mxfp8": (recipe("mxfp8"), BLOCKS, False),
}


def answers(model):
    """A row of tokens for each topic, which ends in `ANSWER` sampled ones."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    chats = [[{"role": "user", "content": f"Write a long essay on {t}."}] for t in TOPICS]
    rows = [tokenizer.apply_chat_template(c, add_generation_prompt=True).input_ids for c in chats]
    prompts = torch.tensor([row[-min(map(len, rows)) :] for row in rows])
    lengths = {"min_new_tokens": ANSWER, "max_new_tokens": ANSWER}
    return model.generate(
        prompts, attention_mask=torch.ones_like(prompts), do_sample=True, top_k=0, **lengths
    )


def widened(model):
    """The same function, padded with zeros to the multiples of 128 that the format fp8 needs."""
    config, share = copy.deepcopy(model.config), model.config.hidden_size / 768
    config.hidden_size, config.num_attention_heads, config.num_key_value_heads = 768, 12, 4
    config.rms_norm_eps *= share
    wide = AutoModelForCausalLM.from_config(config).eval()
    for old, new in zip(model.parameters(), wide.parameters(), strict=True):
        new.zero_()[tuple(map(slice, old.shape))] = old * (share**0.5 if old.ndim == 1 else 1)
        # Training leaves master weights between the bf16 values that a model is published in.
        new *= 1 + torch.empty_like(new).uniform_(-(2**-8), 2**-8)
    return wide


class Float32Matmul(nn.Linear):
    """A CPU multiplies bf16 many times slower."""

    def forward(self, x):
        return F.linear(x.float(), self.weight.float()).to(x.dtype)


def trainer(master, config):
    """As under FSDP's mixed precision, only the float8 layers see float32 weights."""
    model = copy.deepcopy(master)
    if config is not None:
        wanted = lambda _, name: name != "lm_head"  # noqa: E731
        fp8dist.convert_to_float8_training(model, config=config, module_filter_fn=wanted)
    for layer in model.modules():
        if not isinstance(layer, fp8dist.Float8Linear):
            for parameter in layer.parameters(recurse=False):
                parameter.data = parameter.data.bfloat16()
        if type(layer) is nn.Linear:
            layer.__class__ = Float32Matmul
    return model


def log_probabilities(model, tokens):
    is_mixed = any(parameter.dtype == torch.float32 for parameter in model.parameters())
    with torch.autocast("cpu", torch.bfloat16, is_mixed):
        hidden = model.model(tokens).last_hidden_state[:, -ANSWER - 1 : -1]
    choices = model.lm_head(hidden).float().log_softmax(-1)
    return choices.gather(-1, tokens[:, -ANSWER:, None])[..., 0]


def gap(ours, theirs):
    """The mean absolute difference, and its standard error."""
    gaps = (ours - theirs).abs()
    return f"{gaps.mean():12.3f} ±{gaps.std() / gaps.numel() ** 0.5:.3f}"


class ServedLinear(nn.Module):
    """Casts each token, or each 128 of its values, so that the largest becomes 448."""

    def __init__(self, weight, scale):
        super().__init__()
        self.block = weight.shape[1] // scale.shape[1]
        spread = scale.repeat_interleave(len(weight) // len(scale), 0)
        self.values = weight.float() * spread.repeat_interleave(self.block, 1)

    def forward(self, x):
        blocks = x.float().unflatten(-1, (-1, self.block))
        scale = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-10) / 448
        rounded = (blocks / scale).to(torch.float8_e4m3fn).float() * scale
        return F.linear(rounded.flatten(-2), self.values).to(x.dtype)


def simulated(master, tokens, model, format):
    sampler, weights = trainer(master, None), dict(fp8dist.serving_weights(model, format=format))
    for key in (key for key in weights if "_scale" in key):
        name = key.rpartition(".")[0]
        sampler.set_submodule(name, ServedLinear(weights[f"{name}.weight"], weights[key]))
    return torch.cat([log_probabilities(sampler, row) for row in tokens.split(1)])


class Vllm:
    """One engine for each format, which gets every model's weights as in training."""

    def __init__(self, folder):
        self.folder, self.engines = folder, {}
        os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_ENABLE_V1_MULTIPROCESSING="0")
        os.environ.update(VLLM_CPU_KVCACHE_SPACE="1", VLLM_CPU_OMP_THREADS_BIND="nobind")

    def __call__(self, tokens, model, format):
        import vllm

        if format not in self.engines:
            fp8dist.export_model(model, f"{self.folder}/{format}", format=format)
            self.engines[format] = vllm.LLM(
                f"{self.folder}/{format}",
                load_format="dummy",
                skip_tokenizer_init=True,
                enforce_eager=True,
                enable_prefix_caching=False,
                distributed_executor_backend="uni",
                max_model_len=256,
                gpu_memory_utilization=0.2,
            )
        engine, weights = self.engines[format], fp8dist.serving_weights(model, format=format)
        engine.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        prompts = [{"prompt_token_ids": row} for row in tokens.tolist()]
        settings = vllm.SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        rows = [
            [next(iter(place.values())).logprob for place in result.prompt_logprobs[-ANSWER:]]
            for result in engine.generate(prompts, settings, use_tqdm=False)
        ]
        return torch.tensor(rows)


@torch.no_grad()
def main(use_vllm):
    torch.manual_seed(0)
    published = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokens, master = answers(published), widened(published)
    with tempfile.TemporaryDirectory() as folder:
        sample = Vllm(folder) if use_vllm else functools.partial(simulated, master)
        again = functools.cache(lambda format: sample(tokens, trainer(master, None), format))
        print(f"Mean |difference| of {tokens[:, -ANSWER:].numel()} log-probabilities")
        print(f"{'trainer':<26}{'quantized again':>19}{'our bytes':>19}{'other batch mates':>19}")
        for name, (config, format, is_held) in ROWS.items():
            if use_vllm and format == BLOCKS and not torch.cuda.is_available():
                continue  # few CPUs have vLLM's kernel for blocks
            model = trainer(master, config)
            ours = log_probabilities(model, tokens)
            cells = [gap(ours, again(format))]
            cells.append(gap(ours, sample(tokens, model, format)) if is_held else " " * 19)
            if config is not None and not use_vllm:  # the trainer against itself
                half = len(tokens) // 2
                twice = log_probabilities(model, tokens[:half].repeat(2, 1))
                cells.append(gap(ours[:half], twice[:half]))
            print(f"{name:<26}{''.join(cells)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm", action="store_true")
    main(parser.parse_args().vllm)
