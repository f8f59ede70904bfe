"""Bytes that Inductor's GPU kernels would move outside the matmuls of an 8B MLP, beside torchao.

    python -m benchmarks.inductor_bytes [--list] [--recipes rowwise mxfp8]

It needs no GPU. Inductor schedules forward and backward for Triton with a GPU's thresholds, and
stops before it writes code. Each kernel counts what it reads and what it leaves in memory.
"""

import argparse
import contextlib
from typing import NamedTuple
from unittest import mock

import torch
import torchao.float8
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx, config, debug, ir, scheduler
from torch._inductor.codegen.triton import TritonScheduling
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V

import fp8dist
from benchmarks.swiglu import SwiGLU
from fp8dist.kernels import hardware

TOKENS, WIDTH, HIDDEN = 8192, 4096, 14336


@contextlib.contextmanager
def as_on_a_gpu():
    """On a CPU, Inductor keeps other intermediates and reorders no loops, and we emulate."""
    with (
        config.patch(cpu_backend="triton", force_disable_caches=True),
        mock.patch.object(ir, "is_cpu", return_value=False),
        mock.patch.object(ir, "is_gpu", return_value=True),
        mock.patch.object(scheduler, "is_gpu", return_value=True),
        mock.patch.object(scheduler.BaseSchedulerNode, "is_cpu", return_value=False),
        mock.patch.object(scheduler.Scheduler, "create_backend", triton_backend),
        mock.patch.object(hardware, "support", h100),
    ):
        yield


class Access(NamedTuple):
    dtype: torch.dtype
    elements: int


class Kernel(NamedTuple):
    reads: list[Access]
    writes: list[Access]

    @property
    def moved(self):
        return sum(dtype.itemsize * elements for dtype, elements in self.reads + self.writes)


def schedule(graph, inputs):
    """The kernels that Inductor would generate for a graph."""
    compile_fx.view_to_reshape(graph)
    with torch.no_grad():
        fake_mode = compile_fx.fake_tensor_prop(graph, inputs)
    compile_fx.record_original_output_strides(graph)
    with V.set_fake_mode(fake_mode), debug.DebugContext():
        compile_fx._recursive_post_grad_passes(graph)
        lowering = GraphLowering(graph, inputs, shape_env=fake_mode.shape_env)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            lowering.init_wrapper_code()
            lowering._update_scheduler()
            return [describe(node) for node in lowering.scheduler.nodes if not node.is_extern()]


def describe(node):
    def accessed(dependencies, names):
        """Each buffer once, with as many elements as the kernel touches."""
        sizes = dict.fromkeys(sorted(names), 0)
        for access in dependencies:
            if access.name in sizes:
                touched = min(access.get_numel(), V.graph.get_numel(access.name))
                sizes[access.name] = max(sizes[access.name], int(touched))
        return [Access(V.graph.get_dtype(name), size) for name, size in sizes.items()]

    inside = {node, *node.get_nodes()}
    read = {access.name for access in node.read_writes.reads} - set(node.get_buffer_names())
    kept = {
        buffer.get_name()
        for buffer in node.get_outputs()
        if any(user.node not in inside for user in buffer.users)
    }
    return Kernel(accessed(node.read_writes.reads, read), accessed(node.read_writes.writes, kept))


def h100(device):
    return hardware.nvidia_support((9, 0), (12, 9))


def triton_backend(owner, device):
    return TritonScheduling(owner)


def measure(model, tokens=TOKENS):
    """The kernels of one forward and backward. No tensor is ever written, so none takes memory."""
    found = []

    def inner_compile(graph, inputs, **options):
        results = [
            getattr(node, "meta", {}).get("val") for node in graph.graph.output_node().args[0]
        ]
        found.extend(schedule(graph, inputs))
        return make_boxed_func(lambda *_: [allocate(result) for result in results])

    def allocate(like):
        if like is None:
            return None
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)

    def backend(graph, inputs):
        return compile_fx.compile_fx(graph, inputs, inner_compile)

    torch.compiler.reset()
    x = torch.empty(tokens, model.gate.in_features, dtype=torch.bfloat16, requires_grad=True)
    with as_on_a_gpu():
        y = torch.compile(model, backend=backend, fullgraph=True)(x)
        torch.autograd.grad(y, [x, *model.parameters()], torch.empty_like(y))
    return found


def mlp(width=WIDTH, hidden=HIDDEN):
    with torch.device("meta"):
        return SwiGLU(width, hidden).bfloat16().to_empty(device="cpu")


def ours(recipe):
    return fp8dist.convert_to_float8_training(mlp(), config=recipe)


def torchaos(recipe):
    config = torchao.float8.Float8LinearConfig.from_recipe_name(recipe)
    return torchao.float8.convert_to_float8_training(mlp(), config=config)


def full_size(accesses):
    return [access for access in accesses if access.elements >= TOKENS * WIDTH]


def names(accesses):
    shapes = {TOKENS * WIDTH: "input", WIDTH * HIDDEN: "weight", TOKENS * HIDDEN: "hidden"}
    return " ".join(
        f"{shapes.get(elements, elements)}:{str(dtype).removeprefix('torch.')}"
        for dtype, elements in full_size(accesses)
    )


def main():
    libraries = {"fp8dist": ours, "torchao": torchaos}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--recipes", nargs="+", default=["tensorwise", "rowwise"])
    parser.add_argument("--libraries", nargs="+", default=list(libraries), choices=libraries)
    parser.add_argument("--list", action="store_true", help="show each kernel's large tensors")
    args = parser.parse_args()
    print("| recipe | library | kernels | GB | full-size float32 tensors |\n|---|---|---|---|---|")
    for recipe in args.recipes:
        for library in args.libraries:
            found = measure(libraries[library](recipe))
            moved = sum(kernel.moved for kernel in found)
            wide = sum(x.dtype == torch.float32 for k in found for x in full_size(k.writes))
            print(f"| `{recipe}` | {library} | {len(found)} | {moved / 1e9:.2f} | {wide} |")
            for kernel in found if args.list else ():
                reads, writes = names(kernel.reads), names(kernel.writes)
                print(f"    {kernel.moved / 1e6:6.0f} MB  {reads} → {writes}", flush=True)


if __name__ == "__main__":
    main()
