"""Plans for the examples' models, which stand here as configs of their true sizes."""

from pathlib import Path

import pytest

from rollstream.model import precision
from rollstream.planning.checks import models
from tests.support.large import SHAPES


@pytest.fixture(scope="session")
def shape_folders(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("config") for name in SHAPES}
    for name, folder in folders.items():
        SHAPES[name].save_pretrained(folder)
    return folders


@pytest.fixture
def shapes(shape_folders, monkeypatch):
    """Under the hub's names."""
    for module in (models, precision):
        monkeypatch.setattr(module, "fetch_model", lambda p, weights: shape_folders.get(p, Path(p)))
    return shape_folders
