"""On a GPU, attention's kernels and memory follow the documents and the window."""

import pytest
import torch

from benchmarks.phantom import device
from fp8dist.launch.attention import kernels
from fp8dist.launch.attention.reach import Documents, Reach
from tests.cuda import cards
from tests.cuda.jobs import attention, step_of

PACKED = "data.packing=whole train.global_batch_size=2"


def family(name, **settings):
    settings = {"model_type": name, "head_dim": 32, "num_key_value_heads": 2, **settings}
    return " ".join(f"model.config.{key}={value}" for key, value in settings.items())


GPT_OSS = family("gpt_oss", sliding_window=16, num_local_experts=4, intermediate_size=128)
GEMMA_2 = family("gemma2", head_dim=256, sliding_window=16, num_hidden_layers=1)


@pytest.mark.parametrize(
    ("overrides", "kernel"),
    [
        (family("mistral", sliding_window=16), "flash"),
        (f"{family('llama', attention_dropout=0.1)} {PACKED}", "flash"),
        (f"{GPT_OSS} {PACKED} parallel.cp=2 parallel.tp=2", "flash"),
        (f"{GEMMA_2} {PACKED} parallel.cp=2 parallel.tp=2 data.sequence_length=256", "flex"),
        (f"{GPT_OSS} {PACKED} train.compile=true", "flash"),
        (f"{GEMMA_2} {PACKED} train.compile=true", "flex"),
        pytest.param(
            f"{GPT_OSS} {PACKED} train.dtype=float32", "flex", marks=pytest.mark.exhaustive
        ),
    ],
    ids=["window", "dropout", "sinks", "cap", "sinks-compiled", "cap-compiled", "float32"],
)
def test_a_job_gets_no_mask(overrides, kernel):
    world = 4 if "parallel" in overrides else 1
    # This card has the least shared memory, which FlexAttention's tiles must fit.
    issued = step_of("tiny", f"float8.recipe=none {overrides}", world=world, sm=89)
    assert attention(issued) == {kernel}


def test_a_job_that_keeps_a_mask_warns():
    own = "model.config.attn_implementation=sdpa"
    with pytest.raises(AssertionError, match="UserWarning: This model's attention takes a tokens"):
        step_of("tiny", f"float8.recipe=none {family('mistral', sliding_window=16)} {own}")


def _forward_and_backward(tokens, widths):
    options = {"device": "cuda", "dtype": torch.bfloat16, "requires_grad": True}
    query, key = (torch.empty(1, heads, tokens, widths[0], **options) for heads in (8, 2))
    value, sinks = torch.empty(1, 2, tokens, widths[1], **options), torch.empty(8, **options)
    with device.recording() as issued:
        reach = Reach.of(Documents.of([512] * (tokens // 512), query.device), tokens, 128)
        output = kernels.attend(query, key, value, reach, sinks=sinks)
        output.backward(torch.empty_like(output))
    assert (attention(issued), issued.names("wait")) == ({"flash"}, [])
    assert output.shape == (1, 8, tokens, widths[1])
    return torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("sm", [89, 90, 100, 120])
@pytest.mark.parametrize("widths", [(128, 128), (192, 128), (200, 200)])
def test_twice_the_tokens_take_twice_the_memory(widths, sm):
    once, twice = (cards.run(_forward_and_backward, n, widths, sm=sm) for n in (1 << 15, 1 << 16))
    assert twice == pytest.approx(2 * once, rel=0.02)


def _with_a_cap(width, dtype):
    options = {"device": "cuda", "dtype": dtype, "requires_grad": True}
    query, key = (torch.empty(2, heads, 300, width, **options) for heads in (6, 2))
    with device.recording() as issued:
        kernels.attend(query, key, key, None, cap=50.0).sum().backward()
    return attention(issued)


@pytest.mark.exhaustive
@pytest.mark.parametrize("sm", [89, 90, 100, 120])
@pytest.mark.parametrize(
    ("width", "dtype"),
    [*((width, torch.bfloat16) for width in (128, 256, 512)), (128, torch.float32)],
)
def test_flex_attention_fits_in_shared_memory(width, dtype, sm):
    assert cards.run(_with_a_cap, width, dtype, sm=sm) == {"flex"}


def _check_the_ops():
    query = torch.empty(64, 4, 32, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    key, reach = query[:, :2].contiguous(), Reach.of(Documents.of([10, 54], query.device), 64, 7)
    options = (reach.bounds, reach.longest, 7, 1.0, 0.0)
    forward, tests = torch.ops.fp8dist.flash_attention, ["test_faketensor"]
    torch.library.opcheck(forward, (query, key, key, None, *options), test_utils=tests)
    with torch.no_grad():
        saved = (query, key, key, *forward(query, key, key, None, *options))
        backward = torch.ops.fp8dist.flash_attention_backward
        arguments = [x.detach() for x in (query, *saved)]
        torch.library.opcheck(backward, (*arguments, *options), test_utils=tests)


def test_the_flash_ops_promise_a_compiler_what_the_kernels_give():
    cards.run(_check_the_ops)
