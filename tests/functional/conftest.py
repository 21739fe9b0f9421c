import pytest

from tests.geometry import PATHS, on_path


@pytest.fixture(params=PATHS)
def path(request, poisoned_buffers):
    """Runs a geometry test on each method of each backend."""
    with on_path(request.param):
        yield request.param
