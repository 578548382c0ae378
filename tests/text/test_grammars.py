"""What a reply's grammar allows is valid, and what a model would write is allowed."""

import json
import sys
from copy import copy
from dataclasses import replace
from datetime import date, datetime
from decimal import Decimal
from random import Random
from typing import Literal
from uuid import UUID

import numpy as np
import pytest
from jsonschema import Draft202012Validator
from pydantic import BaseModel, Field

from rollstream.schemas.errors import InputError
from rollstream.text.grammars import reply_grammar
from rollstream.text.reasoning import REASONING_FORMATS
from rollstream.text.tool_formats import TOOL_FORMATS
from tests.support.chat_model import TEMPLATES
from tests.support.gateway import chat_for, user
from tests.support.grammars import Walker, read
from tests.support.templates import chat_with

WALKS = 4
TAGS = [
    *("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", '<|"|>', "\uff5cDSML\uff5c"),
    *("<|message|>", "<|channel|>", "<|start|>", "<|channel>", "[ARGS]", "<|message_model|>"),
    *(tag for form in TOOL_FORMATS.values() for tag in (form.tag, form.closing) if " " not in tag),
    *(form.closing for form in REASONING_FORMATS.values()),
]


class Node(BaseModel):
    value: int = Field(ge=1)
    next: "Node | None" = None


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(9, le=9, gt=0)


class Dog(BaseModel):
    kind: Literal["dog"]
    weight: float = Field(ge=0)


class Order(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")
    day: date
    at: datetime | None = None
    id: UUID | None = None
    size: tuple[int, bool] = (0, False)
    stock: dict[Literal["a", "b"], float] = {}


MIXED = {
    "text": {"type": "string"},
    "note": {"type": ["string", "null"], "minLength": 2, "maxLength": 9},
    "code": {"type": "string", "pattern": r"^[a-c]/\d{2}$"},
    "mode": {"enum": ["12", "it's", None, 1.5, [1], "a\nb"]},
    "either": {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "integer"}}]},
    "anything": {},
    "small": {"type": "integer", "maximum": 70, "minimum": 9},
    "loose": {"type": "object", "additionalProperties": {"type": "string", "pattern": "a."}},
    "flags": {"type": "object", "properties": {"a b": {"type": "boolean"}}, "required": ["a b"]},
}
SCHEMAS = {
    "mixed": {"type": "object", "properties": MIXED, "required": ["text", "mode", "note"]},
    "order": Order.model_json_schema(),
    "node": Node.model_json_schema(),
    "node-map": {"type": "object", "additionalProperties": {"type": "integer"}},
    "nothing": {},
}


def tools_of(**schemas):
    functions = ({"name": name, "parameters": each} for name, each in schemas.items())
    return [{"type": "function", "function": each} for each in functions]


def validate(value, schema):
    Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER).validate(value)


@pytest.fixture(scope="module", params=["tags as tokens", "tags as text"])
def walker(request, tmp_path_factory):
    source = "{% for m in messages %}{{ m.role + ': ' + m.content }}</s>{% endfor %}assistant: "
    tags = filter(None, TAGS) if request.param == "tags as tokens" else ()
    return Walker(chat_with(source, tmp_path_factory.mktemp("chat"), tags=tags))


@pytest.fixture(scope="module")
def plain(chat_model):
    return Walker(chat_for(chat_model, "plain"))


def in_format(chat, name, reasoning=None):
    support, chat = chat.tool_support, copy(chat)
    chat.tool_support = replace(support, parser=name, sample="")
    chat.reasoning = REASONING_FORMATS[
        reasoning or (name if name in REASONING_FORMATS else "think")
    ]
    chat.reasons = bool(reasoning)
    return chat


def grammar_of(walker, schema=None, tools=(), limit=4000):
    return reply_grammar(walker.chat, "", schema, tools, True, limit)


@pytest.mark.integration
@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_every_walk_is_read_as_valid_calls(walker, name):
    chat, tools, random = in_format(walker.chat, name), tools_of(**SCHEMAS), Random(name)
    matcher = walker.start(reply_grammar(chat, "", None, tools, True, 100))
    for _ in range(WALKS):
        tokens = walker.walk(matcher, random, 20_000)
        message = read(chat, tokens, tools=tools)
        assert message["tool_calls"] and not message["content"], chat.decode(tokens)
        for call in message["tool_calls"]:
            validate(call["function"]["arguments"], SCHEMAS[call["function"]["name"]])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "minimax",
            '<minimax:tool_call>\n<invoke name="f">\n<parameter name="n">3</parameter>\n'
            '<parameter name="s">12</parameter>\n</invoke>\n</minimax:tool_call>',
        ),
        (
            "seed_oss",
            "<seed:tool_call>\n<function=f>\n<parameter=s>12</parameter>\n"
            "<parameter=n>3</parameter>\n</function>\n</seed:tool_call>",
        ),
        (
            "mistral",
            '[TOOL_CALLS][{"name": "f", "arguments": {"s":"12","n":3}, "id": "a1b2c3d4e"}]',
        ),
        (
            "kimi_k2",
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.f:12"
            '<|tool_call_argument_begin|>{"s": "12", "n": 3}<|tool_call_end|>'
            "<|tool_calls_section_end|>",
        ),
    ],
)
def test_the_formats_of_which_trl_has_no_template(walker, name, text):
    chat = in_format(walker.chat, name)
    tools = tools_of(f={"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}})
    assert walker.refused(reply_grammar(chat, "", None, tools, True, 999), text) is None
    (call,) = read(chat, chat.encode(text).tolist(), tools=tools)["tool_calls"]
    assert call["function"]["arguments"] == {"s": "12", "n": 3}


@pytest.mark.parametrize("tags", [["</arg_value>"], ["</tool_call>"]])
def test_a_tag_follows_a_value_that_cannot_go_on(tmp_path, tags):
    walker = Walker(chat_with("{{ messages }}", tmp_path, tags=tags))
    chat = in_format(walker.chat, "glm")
    chat.tool_support = replace(chat.tool_support, sample="<tool_call>f<arg_key>")
    for schema in ({"type": "integer", "maximum": 70}, {"type": "string"}):
        tools = tools_of(f={"properties": {"a": schema}})
        text = "<tool_call>f<arg_key>a</arg_key><arg_value>12</arg_value></tool_call>"
        assert walker.refused(reply_grammar(chat, "", None, tools, False, 99), text) is None


@pytest.mark.integration
@pytest.mark.parametrize("name", ["hermes", "qwen3_coder", "glm", "gemma4", "minimax", "lfm2"])
def test_a_string_with_a_high_limit_on_its_length(walker, name):
    chat, random = in_format(walker.chat, name), Random(name)
    text = {"anyOf": [{"type": "string", "maxLength": 500_000}, {"items": {"type": "null"}}]}
    tools = tools_of(f={"properties": {"a": text}, "required": ["a"]})
    matcher = walker.start(reply_grammar(chat, "", None, tools, False, 99))
    for _ in range(WALKS):
        assert read(chat, walker.walk(matcher, random, 20_000), tools=tools)["tool_calls"]


STRINGS = {"type": "array", "items": {"type": "string"}}
COUNT_OR_TEXT = {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 1}]}
XML = "<tool_call>\n<function=f>\n<parameter=a>\nVALUE\n</parameter>\n</function>\n</tool_call>"
AROUND = {
    "hermes": '<tool_call>\n{"name": "f", "arguments": {"a": VALUE}}\n</tool_call>',
    "qwen3_coder": XML,
    "olmo3": "<function_calls>f(a=VALUE)</function_calls>",
    "gemma4": "<|tool_call>call:f{a:VALUE}<tool_call|>",
}


@pytest.mark.parametrize(
    ("name", "schema", "valid", "invalid"),
    [
        ("hermes", {}, {'["<</b></tool"]': ["<</b></tool"]}, ['["<</tool_call>"]']),
        ("hermes", {}, {"[6.02e23, -1e999]": [6.02e23, -sys.float_info.max]}, ["NaN"]),
        ("olmo3", {"type": "number"}, {"1.5e-12": 1.5e-12, "2E+3": 2000}, ["1e"]),
        ("qwen3_coder", {"type": "integer"}, {str(2**70): 2**70}, ["1.5"]),
        ("olmo3", {"type": "string"}, {r"'\ud83d\uDE00\uff01'": "😀\uff01"}, [r"'\ud83d'"]),
        (
            "hermes",
            {"type": "object"},
            {'{"a b": 1, ">9": 2, "<9": 3}': {"a b": 1, ">9": 2, "<9": 3}},
            ['{"</tool_call>": 1}'],
        ),
        (
            "hermes",
            {"properties": {"b": {}}, "additionalProperties": {}},
            {'{"c": 1}': {"c": 1}},
            ['{"a</tool_call>": 1}'],
        ),
        ("qwen3_coder", COUNT_OR_TEXT, {"12": 12, "12 days": "12 days"}, ["0"]),
        ("qwen3_coder", {"type": "string", "pattern": "^[^$]$|^b$"}, {"a": "a"}, ["$", "ab"]),
        ("olmo3", STRINGS, {"['a', \"b\"]": ["a", "b"], "[]": []}, ["[1]"]),
        ("olmo3", {"type": "object"}, {'{"k": [true]}': {"k": [True]}}, ["[]"]),
        ("gemma4", {"type": "object"}, {'{"k": "a,b:"}': {"k": "a,b:"}}, ["None"]),
    ],
)
def test_one_argument(walker, name, schema, valid, invalid):
    chat, tools = in_format(walker.chat, name), tools_of(f={"properties": {"a": schema}})
    grammar = reply_grammar(chat, "", None, tools, False, 999)
    for value in (*valid, *invalid):
        text = AROUND[name].replace("VALUE", value)
        assert (walker.refused(grammar, text) is None) == (value in valid), value
        if value in valid:
            (call,) = read(chat, chat.encode(text).tolist(), tools=tools)["tool_calls"]
            assert call["function"]["arguments"] == {"a": valid[value]}


def test_a_parameter_that_python_cannot_name_is_called_in_json(walker):
    chat = in_format(walker.chat, "olmo3")
    tools = tools_of(f={"properties": {"a b": {"const": 1}}, "required": ["a b"]})
    matcher = walker.start(reply_grammar(chat, "", None, tools, False, 999))
    (call,) = read(chat, walker.walk(matcher, Random(0), 999), tools=tools)["tool_calls"]
    assert call["function"]["arguments"] == {"a b": 1}


def test_an_answer_may_begin_as_a_call_without_tags_does(walker):
    chat, tools = in_format(walker.chat, "llama3"), tools_of(f={})
    schema = {"properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
    grammar = reply_grammar(chat, "", schema, tools, True, 999)
    for text in ('{"name": "fay", "age": 3}', '{"age": 3}', '{"name": "f", "parameters": {}}'):
        assert walker.refused(grammar, text) is None


@pytest.mark.integration
@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("name", REASONING_FORMATS)
def test_a_model_that_never_stops_reasoning_still_answers_within_the_limit(walker, name, opened):
    chat = in_format(walker.chat, "hermes", name)
    form, random = chat.reasoning, Random(name)
    prompt = form.switch + form.opening * opened
    schema = {"type": "integer", "minimum": -(10**17), "maximum": 10**17}
    matcher = walker.start(reply_grammar(chat, prompt, schema, [], False, 200))
    first = [] if opened else chat.encode(form.opening).tolist()
    assert matcher.consume_tokens(first)
    ends = [*chat.end_tokens, *chat.added_tokens.values()]

    def go_on(allowed):
        tokens = np.flatnonzero(allowed).tolist()
        return random.choice([each for each in tokens if each not in ends] or tokens)

    tokens = first + walker.walk(matcher, random, 200 - len(first), go_on)
    message = read(chat, tokens, prompt)
    assert isinstance(json.loads(message["content"]), int)
    assert len(message["reasoning_content"].encode()) > 60

    said = f"{form.opening * (not opened)}a < b{form.closing}{form.then}{'7'.join(form.answer)}"
    for limit, fits in ((200, True), (20, False)):
        grammar = reply_grammar(chat, prompt, {"type": "integer"}, [], False, limit)
        assert (walker.refused(grammar, said) is None) == fits


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("on", [False, True])
def test_it_reasons_only_if_the_template_has_that_on(plain, chat_model, template, on):
    chat = chat_for(chat_model, template)
    prompt = chat.render([user("hi")], variables={"enable_thinking": on})
    grammar = reply_grammar(chat, prompt, {"type": "integer"}, [], False, 999)
    reasons = template == "keeping" or (template == "stripping" and on)
    assert (plain.refused(grammar, "<think>\nSo.\n</think>\n\n7") is None) == reasons
    assert plain.refused(grammar, "7") is None


class Priced(BaseModel):
    price: Decimal
    tags: set[str] = set()


ZOD_EMAIL = {"type": "string", "format": "email", "pattern": r"^(?!\.)(?!.*\.\.)[\w.]+@[a-z.]+$"}
PAIR = {"properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
MANY = {"properties": {f"p{n}": {"type": "null"} for n in range(70)}, "required": ["p68"]}
CASES = [
    (Priced.model_json_schema(), ['{"price": "1.50", "tags": ["a"]}'], ['{"price": []}']),
    (Node.model_json_schema(), ['{"value":1,"next":{"value":2,"next":null}}'], ['{"value": 0}']),
    ({"$schema": "http://json-schema.org/draft-07/schema#"} | ZOD_EMAIL, ['"a@b.c"'], ['"a"']),
    ({"type": "integer", "maximum": 2**53 - 1, "minimum": 1 - 2**53}, ["-5"], [str(2**53)]),
    ({"type": "integer", "minimum": 0, "exclusiveMinimum": True}, ["1", "9" * 41], ["0"]),
    (
        {"type": "number", "minimum": 0, "maximum": 1},
        ["0.25", "1", "0.00001", "0." + "3" * 60],
        ["1.5"],
    ),
    ({"type": "integer"}, [str(2**62), "9" * 41], ["1.5"]),
    ({"type": "number"}, ["-1.5", "-0.0", "6.022e23", "1e-10", "3.141592653589793"], ["1e", "01"]),
    ({"type": "number", "maximum": sys.float_info.max}, ["1e30"], ['"1"']),
    ({"type": "number", "minimum": 1e20}, [str(2 * 10**20)], ["1"]),
    ({"type": "integer", "maximum": -(10**20)}, [str(-2 * 10**20)], ["-1"]),
    ({"type": "integer", "minimum": 1 - 10**18}, [str(10**20)], [str(-2 * 10**18)]),
    ({"type": "number", "minimum": 5e-324}, ["1.5"], ["-1"]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 1e-10}, ["0.00000000001"], ["0", "0.1"]),
    ({"type": "number", "minimum": -9.95, "maximum": 9.95}, ["9.9", "-9.9", "9.95"], ["9.96"]),
    ({"type": "number", "minimum": 0.15, "maximum": 0.255}, ["0.2", "0.25"], ["0.1", "0.26"]),
    ({"type": "string"}, [r'"\u00e9 \ud83d\ude00"', '"é 😀"'], [r'"\ud83d"']),
    ({"type": "object", "required": ["a"]}, ['{"a": 1, "b": 2}'], ['{"b": 2}']),
    ({"type": "string", "nullable": True, "format": "path"}, ["null", '"é"'], [r'"\ud800"']),
    ({"type": "any", "description": "?"}, ['[1, {"a": "b"}]', '"a"'], ["a"]),
    ({"type": "string", "pattern": r"(a)\1", "maxLength": 2}, ['"aa"'], ['"aaa"']),
    ({"type": "string", "pattern": "b+"}, [r'"a\nbc"'], ['"ac"']),
    ({"type": "array", "items": [{"const": 1}], "additionalItems": False}, ["[1]"], ["[1, 1]"]),
    ({"items": {"type": "null"}, "minItems": 1, "maxItems": 2}, ["[null, null]"], ["[]"]),
    ({"anyOf": [{"not": {}}, {"type": "boolean"}]}, ["true"], ["1"]),
    (PAIR, ["{}", '{"a": 2, "b": 1}', '{"b":1}'], ['{"a": 1, "a": 1}', '{"c": 1}']),
    (PAIR | {"required": ["a", "b"]}, ['{"a":1,"b":2}'], ['{"a": 1}', '{"b": 1, "a": 2}']),
    (PAIR | {"additionalProperties": True}, ['{"a": 1, "ab": ""}', '{"c": 1}'], ['{"a": ""}']),
    (PAIR | {"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, ['{"b": 1}'], ["{}"]),
    ({"allOf": [PAIR, {"properties": {"a": {"minimum": 5}}}]}, ['{"a": 5}'], ['{"a": 4}']),
    ({"type": "object", "patternProperties": {"^x": {"const": 1}}}, ['{"xy": 1}'], ['{"y": 1}']),
    ({"type": "integer", "multipleOf": 5, "minimum": 1}, ["15", "5" * 30], ["12", "0"]),
    ({"type": "array", "maxItems": 2**53, "items": {"maximum": 10**400}}, ["[1]"], ["1"]),
    ({"type": "string", "pattern": r'^\p{L}\\"\s$'}, [r'"é\\\"\t"'], [r'"é\"\t"', r'"1\\\" "']),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, ["0.25"], ["0", "0.0", "0.6"]),
    (MANY, ['{"p1": null, "p68": null}'], ['{"p1": null}']),
]


@pytest.mark.parametrize(("schema", "valid", "invalid"), CASES)
def test_the_schemas_that_clients_send(plain, schema, valid, invalid):
    grammar = grammar_of(plain, schema)
    assert [text for text in valid + invalid if plain.refused(grammar, text) is None] == valid


def test_a_range_holds_exactly_its_numbers(plain):
    random = Random(0)
    marks = [-120, -19.5, -1, -0.09, 0, 0.001, 0.5, 1, 9, 9.95, 10, 199, 2**53]
    texts = {
        json.dumps(round(mark + step, 4))
        for mark in marks
        for step in (-1, -0.05, -0.01, 0, 0.01, 1)
    }
    for _ in range(10 * WALKS):
        kind = random.choice(["integer", "number"])
        keys = [random.choice([m.lower(), f"exclusive{m}", "x"]) for m in ("Minimum", "Maximum")]
        schema = {"type": kind} | dict(zip(keys, sorted(random.sample(marks, 2)), strict=True))
        validator = Draft202012Validator(schema)
        matcher = plain.start(grammar_of(plain, {"anyOf": [schema, {"type": "null"}]}))
        for text in (each for each in texts if kind == "number" or "." not in each):
            tokens = [*plain.chat.encode(text).tolist(), min(plain.chat.end_tokens)]
            allowed = matcher.validate_tokens(tokens) == len(tokens)
            assert allowed == validator.is_valid(json.loads(text)), (schema, text)


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_walk_is_a_valid_answer(plain, name):
    matcher, random = plain.start(grammar_of(plain, SCHEMAS[name])), Random(name)
    for _ in range(WALKS):
        message = read(plain.chat, plain.walk(matcher, random, 20_000))
        validate(json.loads(message["content"]), SCHEMAS[name])


def test_what_is_passed_over_is_announced(plain):
    notices = []
    schema = {"type": "array", "uniqueItems": True, "items": {"type": "string", "format": "path"}}
    schema = {"anyOf": [schema, {"type": "integer", "maximum": 2**64}]}
    reply_grammar(plain.chat, "", schema, [], False, 99, notices.append)
    bound = "a bound of 1e+18 or more in size, or under 1e-40,"
    assert {*notices} == {
        f"in a schema, {what} is not enforced" for what in ("uniqueItems", "format path", bound)
    }


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "colour"}, "Invalid type: colour"),
        ({"$ref": "#/nowhere"}, "points to nothing"),
        ({"$ref": "other.json"}, "no pointer into the schema"),
        ({"$ref": "#"}, "stands for itself"),
        ({"properties": {"a": {"$ref": "#"}}, "required": ["a"]}, "without end"),
        ({"properties": {"a": "string"}}, "must be an object or boolean"),
        ({"properties": []}, "properties must be an object"),
        ({"maxLength": True}, "'maxLength', got true"),
        ({"multipleOf": 0}, "invalid multiple of"),
        ({"properties": {"a": {"enum": []}}, "required": ["a"]}, "'a' is unsatisfiable"),
        ({"allOf": [{"anyOf": [{"minProperties": n} for n in range(30)]}] * 9}, "alternatives"),
    ],
)
def test_a_schema_that_makes_no_sense_is_refused_with_the_cause(plain, schema, cause):
    for given in ({"schema": schema}, {"tools": tools_of(f=schema)}):
        with pytest.raises(InputError, match=cause):
            grammar_of(plain, **given)


def test_parameters_must_be_an_object(plain):
    with pytest.raises(InputError, match="no object fits the parameters of the tool f"):
        grammar_of(plain, tools=tools_of(f={"type": "string"}))


@pytest.mark.parametrize(("limit", "most"), [(50, 2), (256, 5), (30_000, 32)])
def test_parallel_calls_end(plain, limit, most):
    grammar = grammar_of(plain, tools=tools_of(f={}), limit=limit)
    call = '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'
    assert plain.refused(grammar, "\n".join([call] * most)) is None
    assert plain.refused(grammar, "\n".join([call] * (most + 1))) == f"\n{call}"
