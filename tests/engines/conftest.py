import pytest

from rollstream.engines.local import LocalEngine
from tests.support.models import build


@pytest.fixture
def model(tmp_path):
    return build("llama", tmp_path / "model")


@pytest.fixture
async def start():
    """Starts engines, and closes them after the test."""
    engines = []

    def start(model, **settings):
        defaults = {"end_tokens": frozenset(), "context_length": 200, "max_batch": 16}
        engines.append(LocalEngine(model, **defaults | settings))
        return engines[-1]

    yield start
    for engine in engines:
        await engine.close()
