from pathlib import Path

import pytest

from tests import standin
from tests.trainer.rank_pool import rank_pools


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Ranks on the stand-in take long, so the quick tier has only the gpu tests of one file."""
    for item in items:
        is_elsewhere = item.path.parent == Path(__file__).parent and item.path.stem != "test_device"
        if is_elsewhere and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.slow)


def pool_scope(fixture_name, config):
    """The gpu tests are a few in each file, and would spend most of their time starting ranks."""
    return "session" if config.option.markexpr.startswith("gpu") else "module"


@pytest.fixture(scope=pool_scope)
def pool(tmp_path_factory):
    with rank_pools(tmp_path_factory.mktemp("ranks")) as pool:
        yield pool


@pytest.fixture
def pool_on(pool, request):
    """Like `pool`, on "cpu" or on "gpu", which is the `gpu` fixture's kind of device."""

    def pool_on(size, where):
        if where == "cpu":
            return pool(size)
        import torch

        if not standin.is_installed() and torch.accelerator.device_count() < size:
            pytest.skip(f"needs {size} GPUs")
        return pool(size, request.getfixturevalue("gpu").type)

    return pool_on
