"""Reading reasoning and tool calls out of a reply."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe_run import ModelSettings
from rollstream.text.chat import Chat
from rollstream.text.reply_formats import REASONING_TAGS, TOOL_FORMATS, detect_formats
from rollstream.text.reply_parser import ReplyParser
from rollstream.text.reply_reader import ReplyReader, as_message
from tests.support.gateway import chat_for, user

PROPERTIES = {"path": {"type": "string"}, "lines": {"type": "integer"}}
TOOLS = [{"function": {"name": "read", "parameters": {"properties": PROPERTIES}}}]
CALLED = [{"name": "read", "arguments": {"path": "12", "lines": 3}}]
ARGUMENTS = '{"path": "12", "lines": 3}'
XML = "<function=read>\n<parameter=path>\n12\n</parameter>\n"
XML += "<parameter=lines>\n3\n</parameter>\n</function>"


def parse(chunks, form="hermes", prompt=""):
    parser = ReplyParser(prompt, REASONING_TAGS["think"], TOOL_FORMATS[form], TOOLS)
    pieces = [piece for chunk in chunks for piece in parser.feed(chunk)]
    message = as_message(pieces + parser.feed("", last=True))
    calls = [call["function"] for call in message.get("tool_calls", ())]
    return message.get("reasoning_content", ""), message["content"], calls


@pytest.mark.parametrize(
    ("form", "text", "expected"),
    [
        (
            "hermes",
            f'So.\n<tool_call>\n{{"name": "read", "arguments": {ARGUMENTS}}}\n</tool_call>\n',
            ("", "So.", CALLED),
        ),
        (
            "qwen3_coder",
            f"<think>\na\n</think>\n\n<tool_call>\n{XML}\n</tool_call>",
            ("a", "", CALLED),
        ),
        (
            "mistral",
            f'[TOOL_CALLS][{{"name": "read", "arguments": {ARGUMENTS}}}]',
            ("", "", CALLED),
        ),
        (
            "llama3",
            f'<|python_tag|>{{"name": "read", "parameters": {ARGUMENTS}}}',
            ("", "", CALLED),
        ),
        ("llama3", '{"name": "Ann"}', ("", '{"name": "Ann"}', [])),
        ("hermes", " a <think> b <tool \n", ("", " a <think> b <tool \n", [])),
        ("hermes", "a\n<tool_call>{}</tool_call> b", ("", "a\n<tool_call>{}</tool_call> b", [])),
        (
            "hermes",
            '<tool_call>{"name": "read", "arguments": {"a": NaN}}',
            ("", '<tool_call>{"name": "read", "arguments": {"a": NaN}}', []),
        ),
    ],
)
def test_each_format_whole_and_by_the_character(form, text, expected):
    assert parse([text], form) == parse(text, form) == expected


def test_a_prompt_that_opens_the_reasoning():
    assert parse("a\n</think>\n\nb", prompt="assistant\n<think>\n") == ("a", "b", [])


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<", "</", "{"),
    *(" ", "\n", "a", '{"name": "read"}'),
]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12), st.sampled_from(sorted(TOOL_FORMATS)))
def test_streaming_never_changes_the_message(fragments, form):
    text = "".join(fragments)
    assert parse([text], form) == parse(text, form) == parse(fragments, form)


@given(
    st.text("ab é🙂", max_size=20), st.lists(st.text("ab🙂", min_size=1, max_size=3), max_size=2)
)
def test_characters_that_span_tokens_and_stop_strings(chat_model, text, stop):
    chat = chat_for(chat_model)
    reader = ReplyReader(chat, "", stop=stop)
    for token in chat.encode(text).tolist():
        if not reader.done:
            reader.feed(token)
    reader.finish()
    said = as_message(reader.pieces)["content"]
    assert not any(each in said for each in stop)
    assert text.startswith(said + reader.stop_string) if reader.stop_string else said == text


def test_formats_come_from_the_template_unless_the_recipe_names_them():
    automatic, named = (
        ModelSettings(path="m"),
        ModelSettings(path="m", tool_parser="llama3", reasoning_parser="off"),
    )
    assert detect_formats("<tool_call><function=", automatic) == ("qwen3_coder", "think")
    assert detect_formats("[TOOL_CALLS] [THINK]", automatic) == ("mistral", "mistral")
    assert detect_formats("[TOOL_CALLS]", named) == ("llama3", "off")


def test_the_recipes_template_variables_yield_to_the_requests(chat_model):
    template = f"{chat_model}/stripping.jinja"
    chat = Chat(
        chat_model,
        ModelSettings(
            path="m", chat_template=template, chat_template_kwargs={"enable_thinking": False}
        ),
    )
    assert "</think>" in chat.render([user("hi")])
    assert "</think>" not in chat.render([user("hi")], variables={"enable_thinking": True})
    with pytest.raises(InputError, match="cannot set tokenize"):
        chat.render([user("hi")], variables={"tokenize": True})
