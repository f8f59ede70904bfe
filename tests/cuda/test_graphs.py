"""What PyTorch's CUDA build issues in a capture and between replays.

The values of replays are checked in tests/layers/test_graphs.py.
"""

import dataclasses
import gc
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint
from triton.tools.tensor_descriptor import TensorDescriptor

from benchmarks.phantom import device
from fp8dist import Float8AdamW, convert_to_float8_training
from fp8dist.config import load_recipe
from fp8dist.kernels.tiles.table import _table, device_table
from fp8dist.parallel_styles import fully_shard_float8
from tests.cuda import cards
from tests.cuda.test_matmuls import without_casts
from tests.fusable import Block
from tests.helpers import RECIPES
from tests.kernels.test_grouped import layer_and_batch, results

WIDTH = 128
ON_THE_HOST = ("upload", "download", "wait")


class Training:
    def __init__(self, model):
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot capture
        self.model, self.optimizer = model, torch.optim.SGD(model.parameters())
        self.x = torch.empty(WIDTH, WIDTH, device="cuda", dtype=torch.bfloat16, requires_grad=True)
        self.graph = torch.cuda.CUDAGraph()

    def run(self):
        self.model(self.x).sum().backward()

    def capture(self, work):
        with torch.cuda.graph(self.graph, stream=torch.cuda.current_stream()):
            return issued_by(work)


def issued_by(work):
    with device.recording() as issued:
        work()
    return issued


def float8(model, recipe, *, fuse=False, **changes):
    """With histories that hold an entry, since the phantom computes none."""
    config = dataclasses.replace(load_recipe(recipe), **changes)
    convert_to_float8_training(model, config=config, fuse=fuse)
    state = model.state_dict()
    model.load_state_dict({key: torch.ones_like(value) for key, value in state.items()})
    return model.to("cuda", torch.bfloat16)


def linear():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False))


def test_every_recipe_captures_its_eager_kernels():
    def work():
        for recipe in RECIPES:
            eager = Training(float8(linear(), recipe))
            reusing = Training(float8(linear(), recipe, reuse_weight_cast=True))
            for training in (eager, reusing):
                training.run()
            expected = issued_by(eager.run)
            assert len(issued_by(reusing.run).names("triton")) < len(expected.names("triton"))
            for training in (eager, reusing):
                captured = training.capture(training.run)
                assert captured.names("triton", "cublas") == expected.names("triton", "cublas")
                assert not captured.names(*ON_THE_HOST), recipe

    cards.run(work)


def test_experts_capture_the_matmul_that_reads_by_tma():
    def work():
        layer, batch = layer_and_batch("blockwise", "cuda", sizes=(256, 256), tokens=192)
        describe = TensorDescriptor.from_tensor
        with (
            without_casts(),
            mock.patch.object(TensorDescriptor, "from_tensor", wraps=describe) as spy,
        ):
            results(layer, batch)
            spy.reset_mock()
            with device.recording() as issued, torch.cuda.graph(torch.cuda.CUDAGraph()):
                results(layer, batch)
        return issued.names("triton"), issued.names("upload"), spy.call_count

    assert cards.run(work) == (["matmul"] * 6, [], 12)


def test_a_fused_and_checkpointed_model_under_fsdp():
    def work():
        model = float8(Block(WIDTH, WIDTH), "delayed", fuse=True)
        for module in (model.mlp, model):
            fully_shard_float8(module, mesh=init_device_mesh("cuda", (2,)), float8_reduce=True)
        training = Training(model)

        def run():
            checkpoint(model, training.x, use_reentrant=False).sum().backward()

        run()
        expected = issued_by(run)
        training.optimizer.step()
        captured = training.capture(run)
        kinds = ("triton", "cublas", "nccl", "upload", "download")
        assert captured.names(*kinds) == expected.names(*kinds)
        assert "pageable" not in captured.names("upload", "download")  # FSDP's own are pinned
        updates = []
        for _ in range(3):
            training.graph.replay()
            updates.append(issued_by(training.optimizer.step).names("nccl"))
        return updates

    assert cards.run(work, ranks=2) == [[["all_reduce"]] * 3] * 2


def test_a_whole_first_step_of_delayed_scaling_is_captured_without_a_read():
    def work():
        model = convert_to_float8_training(linear().to("cuda", torch.bfloat16), config="delayed")
        training = Training(model)
        training.run()
        with pytest.warns(UserWarning, match="every replay finds amaxes"):
            return training.capture(lambda: (training.run(), training.optimizer.step()))

    assert not cards.run(work).names(*ON_THE_HOST)


def test_a_table_outlives_the_cache_or_is_uploaded_by_each_replay():
    def work():
        training, cuda = Training(linear()), torch.device("cuda", 0)

        def table(entry):
            return lambda: device_table(((entry,),), cuda)

        known = weakref.ref(table(1)())
        assert not training.capture(table(1))
        training.graph = torch.cuda.CUDAGraph()
        assert training.capture(table(2)) == [("upload", "pinned")]
        assert issued_by(table(2)).names("upload")  # the graph's copy is still empty
        _table.cache_clear()
        gc.collect()
        assert known() is not None
        assert torch.cuda.host_memory_stats()["active_requests.current"] == 1

    cards.run(work)


def test_float8_adamw_is_refused():
    def work():
        training = Training(linear().cuda())
        with pytest.raises(RuntimeError, match="Capture forward and backward only"):
            training.capture(Float8AdamW(training.model.parameters()).step)

    cards.run(work)


def test_make_graphed_callables():
    def work():
        # It refuses a module with hooks of its own, which a converted model has.
        model = nn.Sequential(float8(linear(), "delayed"))
        training = Training(model)
        idle = len(issued_by(training.optimizer.step))
        torch.cuda.make_graphed_callables(model, (training.x,))
        for _ in range(2):
            issued = issued_by(training.run)
            assert (len(issued.names("replay")), issued.names("triton")) == (2, [])
            training.optimizer.zero_grad()
            assert len(issued_by(training.optimizer.step)) > idle

        original = torch.cuda.make_graphed_callables.__wrapped__
        with pytest.raises(RuntimeError, match="imported earlier"):
            original(nn.Sequential(float8(linear(), "delayed")), (training.x,))

    cards.run(work)


def test_reduce_overhead_graphs_the_writes_to_the_histories():
    def work():
        model = float8(linear(), "delayed")
        model.compile(mode="reduce-overhead")
        training = Training(model)
        for _ in range(3):
            training.optimizer.zero_grad()
            training.x.grad = None
            issued, update = issued_by(training.run), issued_by(training.optimizer.step)
        return issued, update, counters["inductor"]["cudagraph_skips"]

    issued, update, skips = cards.run(work)
    assert (len(issued.names("replay")), issued.names("triton", "cublas"), skips) == (2, [], 0)
    assert any("CatArray" in name for name in update.names("torch"))
