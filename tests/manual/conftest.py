"""Stand-ins under the names that the manual and the examples take from the hub."""

import json
import shutil

import pytest

from tests.support.chat_model import write_chat_model
from tests.support.large import CONFIGS
from tests.support.mock_hub import MockHub
from tests.support.vision import write_smol_vision_model

CHAT_MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "Qwen/Qwen2.5-1.5B-Instruct",
    "Qwen/Qwen3-8B",
]
GSM8K_CARD = b"""---
configs:
- config_name: main
  data_files: [{split: train, path: train.jsonl}, {split: test, path: test.jsonl}]
---
"""
FETCH = """
import datasets
datasets.config.USE_PARQUET_EXPORT = False  # it would ask a second host
from rollstream.text.model_files import fetch_model
"""


def _lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def _files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def _data_sets():
    sums = _lines({"question": f"What is {n} + 1?", "answer": f"#### {n + 1}"} for n in range(40))
    opening = "\n\nHuman: Is {} a number?\n\nAssistant: ".format
    pairs = _lines(
        {"chosen": opening(n) + "Yes.", "rejected": opening(n) + "No."} for n in range(340)
    )
    return {
        "openai/gsm8k": {"README.md": GSM8K_CARD, "train.jsonl": sums, "test.jsonl": sums},
        "Anthropic/hh-rlhf": {"train.jsonl": pairs},
    }


@pytest.fixture(scope="session")
def hub_cache(tmp_path_factory):
    """Variables that give a command tiny random models and a few made-up rows, and no network.

    The large examples' models have their real shapes, and no weights.
    """
    new = tmp_path_factory.mktemp
    chat = write_chat_model(new("chat"), context=32_768)
    models = dict.fromkeys(CHAT_MODELS, _files(chat))
    models["HuggingFaceTB/SmolVLM-256M-Instruct"] = _files(write_smol_vision_model(new("vision")))
    for name, config in CONFIGS.items():
        folder = shutil.copytree(
            chat, new("large") / "model", ignore=lambda *_: ["model.safetensors"]
        )
        config.save_pretrained(folder)
        models[name] = _files(folder)
    with MockHub(models | _data_sets(), new("hub")) as hub:
        hub.run(
            FETCH,
            *(f"fetch_model({name!r}, weights={name not in CONFIGS})" for name in models),
            "datasets.load_dataset('openai/gsm8k', 'main')",
            "datasets.load_dataset('Anthropic/hh-rlhf')",
        )
    return {"HF_HOME": str(hub.home), "HF_HUB_CACHE": str(hub.home / "hub"), "HF_HUB_OFFLINE": "1"}
