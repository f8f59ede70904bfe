"""What the fork server imports once for all tests. None of it may ask what the card is."""

import importlib
import sys

sys.modules["torchao"] = None  # transformers would import it, and it asks
for name in (
    "fp8dist.launch.run.worker",
    "tests.cuda.cards",
    "torch._inductor.compile_fx",
    "transformers.models.auto.modeling_auto",
    "transformers.models.llama.modeling_llama",
):
    importlib.import_module(name)
del sys.modules["torchao"]
