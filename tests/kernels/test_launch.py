"""What is worked out once: plans for each shape, and builds for all numbers of tokens."""

from unittest import mock

import pytest
import torch

from fp8dist import Float8Linear, kernels, sync_float8_amax_and_scale_history
from fp8dist.config import recipe_names
from tests.kernels.cases import target

triton = pytest.importorskip("triton", reason="Triton exists only for Linux")
from fp8dist.kernels import backend  # noqa: E402
from fp8dist.kernels.cast import plans  # noqa: E402
from fp8dist.kernels.tiles import zeros  # noqa: E402
from fp8dist.kernels.tiles.launch import Launch, Varying  # noqa: E402
from tests.kernels import builds  # noqa: E402

META = {"device": "meta", "dtype": torch.bfloat16}


@pytest.mark.parametrize("recipe", recipe_names())
def test_a_new_token_count_builds_no_kernel(recipe, monkeypatch):
    layer, asked = Float8Linear(256, 384, config=recipe, **META), set()

    def builds_for(tokens):
        asked.clear()
        x = torch.empty(tokens, 256, requires_grad=True, **META)
        y = layer(x)
        torch.autograd.grad(y, [x, layer.weight], torch.empty_like(y))
        sync_float8_amax_and_scale_history(layer)
        return set(asked)

    def note(*, key, fn, **_):
        asked.add((fn.name, key))
        return True  # Triton then builds nothing, and asks again next time

    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", note)
    with builds.building_for("sm_90", cache="of no other test"):
        builds_for(512)  # delayed scaling's first step is dynamic
        first = builds_for(512)
        assert first
        for tokens in (1, 2, 16, 17, 32, 64, 100, 128, 129, 2048, 4093, 100_000):
            assert builds_for(tokens) == first, tokens


def test_a_plan_is_made_once_and_few_are_kept(monkeypatch):
    monkeypatch.setattr(backend, "uses_triton", lambda *_: True)
    monkeypatch.setattr(Launch, "__call__", lambda *_: None)
    monkeypatch.setattr(zeros, "_spares", {})
    plans.quantize.cache_clear()
    counts = range(1, plans.MAX_PLANS + 50)
    for tokens in counts:
        for _ in range(2):
            kernels.quantize(torch.empty(tokens, 256), [target("rowwise"), target("rowwise", 0)])
    assert plans.quantize.cache_info().misses == len(counts)
    assert plans.quantize.cache_info().currsize == plans.MAX_PLANS
    assert len(zeros._spares) == 3  # for up to 512, 1024 and 2048 amaxes


def test_a_launch_keeps_a_build_for_each_dtype_and_alignment():
    kernel = mock.MagicMock(spec=triton.JITFunction)
    launch, x = Launch(kernel, 7, (Varying(16), 16), warps=4), torch.empty(8)
    for tensors in [(x, None), (x[4:], None), (x[1:], None), (x.half(), None), (x, x), (x, None)]:
        launch(*tensors)
        ran = kernel.warmup.return_value.__getitem__.return_value.call_args.args
        assert [*map(id, ran[:2]), ran[2]] == [*map(id, tensors), (16, 16)]
    assert [call.args[2] for call in kernel.warmup.call_args_list] == [(3, 16)] * 4


def test_a_cleared_buffer_stays_on_its_stream_and_out_of_graphs(monkeypatch):
    x = mock.Mock(is_cuda=True, device=torch.device("cpu"))
    monkeypatch.setattr(zeros, "_spares", {})

    def buffers(stream, *, capturing=False):
        launch = mock.Mock()
        monkeypatch.setattr("fp8dist.compat.raw_stream", lambda _: stream)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
        zeros.launch_with(launch, 4, x)
        return launch.call_args.args[1:]

    _, spare = buffers(stream=1)
    assert buffers(stream=2)[0] is not spare
    assert buffers(stream=1, capturing=True)[0] is not spare
    assert buffers(stream=1)[0] is spare
    assert buffers(stream=1)[0] is not spare
