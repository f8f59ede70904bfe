import gc
import os
import sys

import pytest
import torch

from benchmarks.phantom import process
from tests.sampling import sample_grids


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_configure(config):
    """Hides the card unless only GPU tests run, since a job takes any card that it sees."""
    if config.getoption("markexpr").partition(" and ")[0] != "gpu" and not process.is_loaded():
        os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="-1")


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    sample_grids(items)
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU, and -m gpu"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from walking all that the tests import, now and later."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(10_000)
        gc.enable()


def pytest_sessionfinish():
    # Not imported above, or the packages that it needs would be needed by every test.
    if ranks := sys.modules.get("tests.ranks"):
        ranks.close_all()
