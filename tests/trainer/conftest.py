import pytest

from tests.trainer.rank_pool import rank_pools


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    with rank_pools(tmp_path_factory.mktemp("ranks")) as pool:
        yield pool
