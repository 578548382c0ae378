"""Plans for the examples' models, which stand here as configs of their true sizes."""

from pathlib import Path

import pytest
from transformers import AutoConfig

from rollstream.cli.checking import layout
from rollstream.model import precision
from tests.support.large import CONFIGS

SHAPES = CONFIGS | {
    "Qwen/Qwen2.5-1.5B-Instruct": AutoConfig.for_model(
        "qwen2",
        num_hidden_layers=28,
        hidden_size=1536,
        intermediate_size=8960,
        num_attention_heads=12,
        num_key_value_heads=2,
        vocab_size=151936,
        tie_word_embeddings=True,
    )
}


@pytest.fixture(scope="session")
def shape_folders(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("config") for name in SHAPES}
    for name, folder in folders.items():
        SHAPES[name].save_pretrained(folder)
    return folders


@pytest.fixture
def shapes(shape_folders, monkeypatch):
    """Under the hub's names."""
    for module in (layout, precision):
        monkeypatch.setattr(module, "fetch_model", lambda p, weights: shape_folders.get(p, Path(p)))
    return shape_folders
