import json
import shutil

import pytest

from rollstream.schemas.errors import InputError
from rollstream.text.model_files import ModelFacts, fetch_model, read_facts
from rollstream.text.model_folder import has_chat_template
from tests.support import tiny
from tests.support.mock_hub import MockHub

SETUP = """
from rollstream.text.model_files import fetch_model
def fetch(name, **options):
    return sorted(path.name for path in fetch_model(name, **options).iterdir())
"""


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_facts(folder):
    assert fetch_model(str(folder)) == folder
    assert read_facts(folder) == ModelFacts(tiny.VOCAB_SIZE, tiny.CONTEXT, frozenset({tiny.END}))


def test_end_tokens_come_from_every_file(folder):
    edit(folder / "config.json", eos_token_id=0, text_config={"vocab_size": 99, "eos_token_id": 7})
    edit(folder / "generation_config.json", eos_token_id=[2, 11])
    assert read_facts(folder) == ModelFacts(99, tiny.CONTEXT, frozenset({0, 7, 2, 11, tiny.END}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"config.json": None}, "has no config.json"),
        ({"config.json": "{\n,"}, "config.json:2: not valid JSON"),
        ({"config.json": '{"vocab_size": 5}'}, "max_position_embeddings"),
        ({"tokenizer.json": "{}"}, "is not a tokenizer"),
        ({"tokenizer.json": None}, "has no tokenizer.json"),
        ({"model.safetensors": None}, "has no model.safetensors"),
        ({"model.safetensors": "version https://git-lfs"}, "git lfs pull"),
        (
            {
                "model.safetensors": None,
                "model.safetensors.index.json": '{"weight_map": {"w": "m-2"}}',
            },
            "lacks m-2",
        ),
    ],
)
def test_a_broken_folder_gets_one_message(folder, changes, message):
    for name, content in changes.items():
        (folder / name).unlink() if content is None else (folder / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read_facts(fetch_model(str(folder)))


def test_the_template_may_be_in_the_tokenizers_config(folder):
    (folder / "chat_template.jinja").unlink()
    assert not has_chat_template(folder)
    edit(folder / "tokenizer_config.json", chat_template=tiny.TEMPLATE)
    assert has_chat_template(folder)


@pytest.mark.integration
def test_a_hub_model_is_fetched_once_and_no_more_of_it_than_needed(folder, tmp_path):
    (folder / "generation_config.json").unlink()
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    extras = {"pytorch_model.bin": b"x", "onnx/config.json": b"x", "onnx/model.safetensors": b"x"}
    repos = {"org/tiny": files | extras, "org/gated": files, "org/old": {"config.json": b"{}"}}
    with MockHub(repos, tmp_path / "home") as hub:
        small, whole, gated, old, unknown = hub.run(
            SETUP,
            "fetch('org/tiny', weights=False)",
            *(f"fetch('org/{name}')" for name in ("tiny", "gated", "old", "absent")),
        )
        assert small == str(sorted(files.keys() - {"model.safetensors"}))
        assert whole == str(sorted(files))
        assert "org/gated is gated" in gated
        assert "org/old has no model.safetensors" in old
        assert "the hub has no such model" in unknown

        hub.requests.clear()
        heavy = "{'torch', 'transformers'} & __import__('sys').modules.keys()"
        assert hub.run(SETUP, "fetch('org/tiny')", heavy) == [whole, "set()"]
        assert hub.requests == []

    next(hub.home.rglob("*tiny/snapshots/*/chat_template.jinja")).unlink()
    [cut_short] = hub.run(SETUP, "fetch('org/tiny')")
    assert f"from the hub at http://127.0.0.1:{hub.server_port} failed" in cut_short
