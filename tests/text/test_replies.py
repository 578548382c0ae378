"""Reading reasoning and tool calls out of a reply."""

from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe.run import ModelSettings, ReasoningParser, ToolParser
from rollstream.text.chat import Chat
from rollstream.text.reasoning import REASONING_FORMATS, after_reasoning
from rollstream.text.reply_parser import ReplyParser
from rollstream.text.reply_reader import ReplyReader, as_message
from rollstream.text.tool_formats import TOOL_FORMATS
from tests.support.gateway import chat_for, user

PROPERTIES = {"path": {"type": "string"}, "lines": {"type": "integer"}}
TOOLS = [{"function": {"name": "read", "parameters": {"properties": PROPERTIES}}}]
CALLED = [{"name": "read", "arguments": {"path": "12", "lines": 3}}]
ARGUMENTS = '{"path": "12", "lines": 3}'
XML = "<function=read>\n<parameter=path>\n12\n</parameter>\n"
XML += "<parameter=lines>\n3\n</parameter>\n</function>"


def parse(chunks, form="hermes", prompt=""):
    reasoning = REASONING_FORMATS.get(form, REASONING_FORMATS["think"])
    parser = ReplyParser(prompt, reasoning, TOOL_FORMATS[form], TOOLS)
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
        (
            "gpt_oss",
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>commentary"
            "<|message|>So.<|end|><|start|>assistant<|channel|>commentary to=functions.read "
            f"<|constrain|>json<|message|>{ARGUMENTS}",
            ("a", "So.", CALLED),
        ),
        (
            "gpt_oss",
            "<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b",
            ("a", "b", []),
        ),
        (
            "kimi_k2",
            "<|tool_calls_section_begin|> <|tool_call_begin|>functions.read:12"
            f"<|tool_call_argument_begin|>{ARGUMENTS}<|tool_call_end|><|tool_calls_section_end|>",
            ("", "", CALLED),
        ),
        (
            "mistral_args",
            f"[TOOL_CALLS]read[CALL_ID]a1b2c3d4e[ARGS]{ARGUMENTS}[TOOL_CALLS]read[ARGS]{ARGUMENTS}",
            ("", "", 2 * CALLED),
        ),
        (
            "minimax",
            '<minimax:tool_call>\n<invoke name="read">\n<parameter name="path">12</parameter>\n'
            '<parameter name="lines">3</parameter>\n</invoke>\n</minimax:tool_call>',
            ("", "", CALLED),
        ),
        (
            "seed_oss",
            f"<seed:think>a</seed:think><seed:tool_call>\n{XML}\n</seed:tool_call>",
            ("a", "", CALLED),
        ),
        (
            "lfm2",
            r"""<|tool_call_start|>[a-b.c(from='it\'s \d "x=f(1)"', -i=True)]<|tool_call_end|>""",
            ("", "", [{"name": "a-b.c", "arguments": {"from": 'it\'s \\d "x=f(1)"', "-i": True}}]),
        ),
        (
            "gemma4",
            '<|tool_call>call:a-b{-i:None,text:<|"|>{a:"None"}<|"|>}<tool_call|>',
            ("", "", [{"name": "a-b", "arguments": {"-i": None, "text": '{a:"None"}'}}]),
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


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("glm", "<tool_call>read"),
        ("glm", "<tool_call>read<arg_key>path</arg_key><arg_value>1</tool_call>"),
        ("qwen3_coder", "<tool_call><function=read><parameter=path>1</function></tool_call>"),
        ("olmo3", "<function_calls>read(path='a)</function_calls>"),
        ("olmo3", "<function_calls>read('a')</function_calls>"),
        ("olmo3", "<function_calls>read(path=open('a'))</function_calls>"),
        ("mistral_args", '[TOOL_CALLS]read[ARGS]{}[TOOL_CALLS]read[ARGS]{"pa'),
        ("gemma4", '<|tool_call>call:read{path:<|"|>a'),
    ],
)
def test_a_call_that_is_cut_off_or_malformed_stays_text(form, text):
    assert parse([text], form) == parse(text, form) == ("", text, [])


@given(
    st.sampled_from(sorted(TOOL_FORMATS)),
    st.dictionaries(
        st.from_regex(r"[a-z][a-z_-]{0,5}", fullmatch=True),
        st.recursive(
            st.none() | st.booleans() | st.integers(-99, 99) | st.text("a'\"\\\n,=({é "),
            st.lists,
            max_leaves=3,
        ),
        max_size=3,
    ),
)
def test_what_a_format_writes_it_reads(form, arguments):
    calls = [{"name": "read", "arguments": arguments}]
    assert parse([TOOL_FORMATS[form].write(calls)], form) == ("", "", calls)


@pytest.mark.parametrize("form", REASONING_FORMATS.values(), ids=REASONING_FORMATS)
def test_the_answer_is_what_follows_the_reasoning(form):
    assert after_reasoning(f"{form.opening}3{form.closing}{'4'.join(form.answer)}") == "4"
    assert after_reasoning(f"{form.opening}It is 4") is None
    assert after_reasoning("4".join(form.answer)) == "4"


def test_the_recipe_names_every_format():
    assert set(get_args(ToolParser)) == set(TOOL_FORMATS)
    assert set(get_args(ReasoningParser)) == set(REASONING_FORMATS)


def test_a_prompt_that_opens_the_reasoning():
    assert parse("a\n</think>\n\nb", prompt="assistant\n<think>\n") == ("a", "b", [])


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "<", "</", "{"),
    *(" ", "\n", "a", '{"name": "read"}', "{}", " to=functions.read", "<|message|>", "<|end|>"),
    *("<|channel|>analysis", "<|channel|>final", "<|start|>assistant", "<|content_thinking|>"),
    *("<|content_invoke_tool_json|>", "<|end_message|>", "<|message_model|>", " to=self"),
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
