"""A CUDA graph on the CPU: it notes a block's ops, and repeats them on the same memory."""

import contextlib
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from fp8dist import compat
from fp8dist.runtime import ModelState, state_of
from tests.helpers import assert_identical, full


class Graph(TorchDispatchMode):
    """As on a GPU, a capture changes no value and reads none, and a replay raises no version."""

    def __init__(self):
        super().__init__()
        self.ops, self._before = [], []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    @contextlib.contextmanager
    def capture(self):
        def other_mode():
            return next(
                (m for m in _get_current_dispatch_mode_stack()[::-1] if m is not self), None
            )

        with (
            as_if_on_a_gpu(capturing=True),
            mock.patch.object(Tensor, "tolist", _refuse_read),
            mock.patch.object(dist.Work, "wait", _wait_unseen),
            # The library cannot see a real capture as a mode, or step out of it.
            mock.patch.object(compat, "current_dispatch_mode", other_mode),
            mock.patch.object(compat.tensors, "without_dispatch_modes", contextlib.nullcontext),
            self,
        ):
            yield
        for tensor, values in reversed(self._before):
            tensor.data.copy_(values)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch._guards.active_fake_mode():  # DTensor is working out shapes
            return op(*args, **kwargs)
        if any(kind not in (Tensor, nn.Parameter) for kind in types):
            return NotImplemented
        if op is torch.ops.aten._local_scalar_dense.default:
            _refuse_read()
        written = _tensors(compat.written_tensors(op, args, kwargs))
        self._before += [(tensor, tensor.clone()) for tensor in written]
        with _as_one_kernel() if op.namespace == "fp8dist" else contextlib.nullcontext():
            result = op(*args, **kwargs)
        if op in compat.WRAP_ASYNC_OPS:
            return result
        if not op.is_view and op.namespace != "profiler" and "empty" not in op.name():
            given = {x.untyped_storage().data_ptr() for x in _tensors((args, kwargs))}
            new = [x for x in _tensors(result) if x.untyped_storage().data_ptr() not in given]
            self._before += [(x, torch.zeros_like(x)) for x in new]  # nothing is computed yet
            aliases = compat.tree_map(_alias, (args, kwargs, result))
            self.ops.append((op, *aliases))
        return result

    def replay(self):
        for op, args, kwargs, recorded in self.ops:
            result = op(*args, **kwargs)
            if op.namespace == "c10d":
                compat.tree_leaves(result)[-1].wait()
            for old, new in zip(_tensors(recorded), _tensors(result), strict=True):
                if op.namespace == "_c10d_functional":
                    torch.ops._c10d_functional.wait_tensor(new)
                if new.data_ptr() != old.data_ptr():
                    old.copy_(new)


def as_if_on_a_gpu(*, capturing=False):
    return mock.patch.multiple(
        torch.cuda, is_initialized=lambda: True, is_current_stream_capturing=lambda: capturing
    )


@contextlib.contextmanager
def _as_one_kernel(tolist=Tensor.tolist):
    """For an op that reads values on a CPU, and is a single kernel on a GPU."""
    with as_if_on_a_gpu(), mock.patch.object(Tensor, "tolist", tolist):
        yield


def with_fixed_addresses():
    """FSDP frees a gathered weight, whose memory a graph's pool would keep."""
    resize = torch.UntypedStorage.resize_
    return mock.patch.object(
        torch.UntypedStorage, "resize_", lambda storage, size: size and resize(storage, size)
    )


def _wait_unseen(work, wait=dist.Work.wait):
    """gloo ends a reduce-scatter with a copy from a buffer of its own, which no replay refills."""
    with compat.without_dispatch_modes():
        return wait(work)


def _alias(x):
    return x.data if isinstance(x, Tensor) else x


def _tensors(values):
    return [x for x in compat.tree_leaves(values) if isinstance(x, Tensor)]


def _refuse_read(*_):
    raise RuntimeError("The host cannot read a value during a capture.")


class CudaGraph:
    """A real one, with the same two methods."""

    def __init__(self):
        self.graph = torch.cuda.CUDAGraph()
        self.replay = self.graph.replay

    def capture(self):
        return torch.cuda.graph(self.graph, stream=torch.cuda.current_stream())


class Twins:
    """Two equal models that see the same inputs. The first is graphed, and the second is not."""

    def __init__(self, build, x):
        self.models, self.start, self.x = [], x, x.clone()
        for _ in range(2):
            torch.manual_seed(0)
            self.models.append(build())
        self.optimizers = [torch.optim.SGD(m.parameters(), lr=0.01) for m in self.models]
        self.graph, self.output, self.keeps_gradients = None, None, True

    def run(self, index):
        y = self.models[index](self.x)
        y.float().sin().mean().backward()
        return y.detach()

    def update(self, index):
        own = {state.model for m in self.models[index].modules() if (state := state_of(m))}
        with mock.patch.object(ModelState, "live", own):  # or it would end the twin's step too
            self.optimizers[index].step()
        self.optimizers[index].zero_grad(set_to_none=not self.keeps_gradients)

    def warm_up(self, steps):
        """Leaves both in the middle of a step, as an accumulating trainer does."""
        for index in range(2):
            for _ in range(steps):
                self.run(index)
                self.update(index)
            self.run(index)

    def capture(self, work):
        self.graph = CudaGraph() if self.x.is_cuda else Graph()
        with self.graph.capture():
            self.output = work()

    def replay(self):
        self.graph.replay()
        return self.output

    def compare(self, steps, graphed_step=None):
        """Trains on growing inputs, which clip under any scale that has stopped."""
        for step in range(steps):
            self.x.copy_(self.start * 1.5 ** (step + 1))
            expected = self.run(1)
            self.update(1)
            if graphed_step is None:
                actual = self.replay()
                self.update(0)
            else:
                actual = graphed_step()
            assert_identical(actual, expected)
        states = [{k: full(v) for k, v in model.state_dict().items()} for model in self.models]
        assert_identical(*states)
