"""`doctor` and the GPU tests in parts, so that `gpu_check` can build their kernels side by side."""

import re
import sys
from pathlib import Path

from benchmarks.phantom import process
from fp8dist.diagnostics.doctor import doctor as examine

TESTS = Path(__file__).parent.parent / "tests"


def doctor(recipe, device):
    sys.exit(0 if examine(device, recipes=[recipe]) else 1)


def run_tests(part, count, folder=TESTS):
    """Runs every `count`th GPU test. A file that lacks a package fails, and the rest still run."""
    import pytest

    class Part:
        @pytest.hookimpl(trylast=True)
        def pytest_collection_modifyitems(self, items):
            items[:] = items[part::count]

    # The other files import packages that a GPU machine need not have.
    files = sorted(folder.rglob("test_*.py"))
    files = [str(path) for path in files if re.search(r"mark\.gpu|on_triton", path.read_text())]
    options = ["-m", "gpu", "--continue-on-collection-errors", "-p", "no:cacheprovider"]
    if process.is_loaded():  # printing a tensor would allocate by a size that no kernel wrote
        options.append("--assert=plain")
    sys.exit(int(pytest.main([*files, *options, "-q", "--tb=short", "-rfE"], plugins=[Part()])))
