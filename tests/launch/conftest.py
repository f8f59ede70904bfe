import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.launch.layouts import Comparer


@pytest.fixture(scope="session")
def layouts(tmp_path_factory):
    return Comparer(tmp_path_factory)


@pytest.fixture(scope="session")
def apart():
    """Calls a function in another process, since a plan takes over the default process group."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        yield lambda function, *args, **kwargs: pool.submit(function, *args, **kwargs).result()
