import shutil

import numpy as np
import pytest

from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe.run import ModelSettings
from rollstream.text.chat import Chat
from rollstream.text.decoding import Decoder
from tests.support import tiny

QUESTION = [{"role": "user", "content": "1 + 2?"}]


def test_a_prompt_ends_where_the_assistant_begins(tiny_model):
    tokens = Chat(tiny_model).prompt_tokens(QUESTION)
    assert tokens.dtype == np.int32
    assert Decoder(tiny_model).decode(tokens) == "<user>1 + 2?<end><assistant>"


def test_a_reply_loses_its_end_token_and_no_other_special_token(tiny_model):
    chat = Chat(tiny_model)
    tag, three = tiny.SPECIALS.index("<system>"), len(tiny.SPECIALS) + 3
    assert chat.reply_text(np.array([tag, three, tiny.END])) == "<system>3"
    assert chat.reply_text([three, three]) == "33"
    assert chat.reply_text([]) == ""


@pytest.mark.parametrize(
    ("template", "message"),
    [("{{ raise_exception('no system role') }}", "failed: no system role"), ("{% if", "failed")],
)
def test_a_template_that_raises(tiny_model, tmp_path, template, message):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(template)
    with pytest.raises(InputError, match=message):
        Chat(folder).prompt_tokens(QUESTION)


def test_a_template_file_as_an_editor_saves_it(tiny_model, tmp_path):
    saved = tiny.TEMPLATE.replace("{% endfor %}", "{% endfor %}\r\n") + "\r\n\r\n"
    (tmp_path / "own.jinja").write_text(saved, encoding="utf-16", newline="")
    chat = Chat(tiny_model, ModelSettings(path="m", chat_template=str(tmp_path / "own.jinja")))
    assert chat.render(QUESTION) == "<user>1 + 2?<end><assistant>"
