import pytest

from tests.support.vision import write_vision_model


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return write_vision_model(tmp_path_factory.mktemp("vision-model"))
