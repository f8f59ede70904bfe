"""What the fork server does once, so that no rank of any pool has to."""

import gc
import importlib
import os

gc.disable()  # a third of the time of these imports would go to walking what they made

import torch  # noqa: E402

# A forked process would wait for good on OpenMP threads that only its parent has.
torch.set_num_threads(1)
# A fork drops PyTorch's own pool, and two threads that make the next one at once can abort.
os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
for name in (
    "peft",
    "tests.helpers",
    "tests.launch.jobs",
    "torch._dynamo.testing",
    "torch._inductor.compile_fx",
    "torch.distributed.optim",
    "torch.distributed.pipelining",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
):
    importlib.import_module(name)

# The first compile fills tables that all later ones use.
torch.compile(torch.nn.Linear(2, 2).requires_grad_(False), backend="aot_eager")(torch.ones(2))
torch.compiler.reset()

gc.freeze()
gc.set_threshold(10_000)
gc.enable()
