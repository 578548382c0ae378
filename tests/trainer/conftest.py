from pathlib import Path

import pytest

from tests import standin


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Ranks on the stand-in take long, so the quick tier has only the gpu tests of one file."""
    for item in items:
        is_elsewhere = item.path.parent == Path(__file__).parent and item.path.stem != "test_device"
        if is_elsewhere and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.slow)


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
