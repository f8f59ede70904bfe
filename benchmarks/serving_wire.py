"""What `serving_weights` sends between two ranks and holds on one, beside a gather in bf16.

    python -m benchmarks.serving_wire

The bytes are the kernel's count on the link, with headers. The memory is that of all new tensors
but the temporaries of a cast, which is one kernel on a GPU.
"""

import warnings

import peft
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module
from transformers import AutoConfig, AutoModelForCausalLM

import fp8dist
from benchmarks.two_hosts import received_bytes, two_hosts
from fp8dist.launch.plan.probe import Probe
from fp8dist.layers.experts import expert_modules
from fp8dist.parallel_styles import Float8ExpertParallel, fully_shard_float8, transformers_plan

# So few tokens that nearly all bytes are those of float8 layers.
SIZES = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "vocab_size": 8}
SIZES |= {"num_hidden_layers": 2, "intermediate_size": 5632}
EXPERTS = {"num_local_experts": 8, "moe_intermediate_size": 768, "head_dim": 64}
FORMATS = {"rowwise": "compressed-tensors", "blockwise": "fp8"}
LAYOUTS = ("FSDP", "TP", "EP", "FSDP, frozen in float8", "FSDP, LoRA of rank 16")


def sharded(layout, recipe, mesh):
    torch.manual_seed(0)
    family, sizes = ("qwen3_moe", SIZES | EXPERTS) if layout == "EP" else ("llama", SIZES)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes))
    fp8dist.convert_to_float8_training(
        model, config=recipe, experts=True, module_filter_fn=lambda _, name: name != "lm_head"
    )
    for experts in expert_modules(model).values():
        parallelize_module(experts, mesh, Float8ExpertParallel())
    if layout == "TP":
        parallelize_module(model, mesh, transformers_plan(model))
    if "frozen" in layout:
        fp8dist.freeze_in_float8(model.requires_grad_(False))
    if "LoRA" in layout:
        config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    return fully_shard_float8(model, mesh=mesh) if "FSDP" in layout else model


def in_bf16(parameters):
    for parameter in parameters:
        if isinstance(parameter, DTensor):
            layout = {"device_mesh": parameter.device_mesh, "placements": parameter.placements}
            yield dist.tensor.empty(parameter.shape, dtype=torch.bfloat16, **layout).full_tensor()


def received(tensors):
    dist.barrier()
    before = received_bytes()
    dist.barrier()
    for _ in tensors:
        pass
    return received_bytes() - before


def main():
    warnings.filterwarnings("ignore", "The server will multiply")
    with two_hosts() as mesh:
        print(f"{'':36}bytes / bf16's   memory / one block in bf16")
        for layout in LAYOUTS:
            for recipe, format in FORMATS.items():
                model = sharded(layout, recipe, mesh)
                base = {key: p for key, p in model.named_parameters() if "lora_" not in key}
                block = sum(2 * p.numel() for key, p in base.items() if ".layers.0." in key)
                plain = received(in_bf16(base.values()))
                with Probe() as probe:
                    ours = received(fp8dist.serving_weights(model, format=format))
                shares = f"{ours / plain:14.3f}{max(probe.peaks) / block:12.2f}"
                print(f"{layout:<24}{recipe:<12}{shares}", flush=True)


if __name__ == "__main__":
    main()
