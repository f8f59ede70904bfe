import pytest

from tests.launch.layouts import Comparer


@pytest.fixture(scope="session")
def layouts(tmp_path_factory):
    return Comparer(tmp_path_factory)
