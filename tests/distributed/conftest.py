import pytest

from tests.distributed import cases
from tests.distributed.pair import Pair


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    pair = Pair(tmp_path_factory.mktemp("pair") / "store")
    pair(cases.lower_the_gram_threshold)
    yield pair
    pair.close()
