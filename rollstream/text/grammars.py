"""The grammar of a reply that must fit a JSON Schema or call a tool, in llguidance's Lark."""

import json
import math
import re
from collections.abc import Sequence
from typing import Any

from rollstream.events import Notify
from rollstream.schemas.conversations import Tool
from rollstream.text.call_grammar import calls, can_write
from rollstream.text.call_syntax import syntaxes
from rollstream.text.chat import Chat
from rollstream.text.json_grammar import JsonGrammar
from rollstream.text.json_schemas import least_bytes, unenforceable
from rollstream.text.lark_rules import ANYTHING, Rules, regex, without
from rollstream.text.reasoning import ReasoningFormat

MAX_CALLS = 32
_TOKENS_PER_CALL = 48
_ANSWER_SHARE = 4
"""Reasoning leaves at least one part in so many of the limit."""
_SPARE_TOKENS = 32
_LEAST_REASONING = 8
_GAP = r"/[ \n]{1,2}/?"


def reply_grammar(
    chat: Chat,
    prompt: str,
    schema: dict[str, Any] | None,
    tools: Sequence[Tool],
    parallel: bool,
    limit: int,
    notice: Notify = lambda _: None,
) -> str:
    """Allows reasoning, and then an answer that fits the schema or calls of these tools.

    `limit` is the reply's, in tokens. `notice` is told of what a schema asks and does not get.
    """

    def on_ignored(what: str) -> None:
        notice(f"in a schema, {what} is not enforced")

    rules, replies = Rules(chat.added_tokens), []
    try:
        if schema is not None:
            replies.append(_answer(rules, chat, JsonGrammar(schema, on_ignored), bool(tools)))
        if tools:
            functions = (tool["function"] for tool in tools)
            named = {f["name"]: JsonGrammar(_parameters(f), on_ignored) for f in functions}
            most = min(MAX_CALLS, max(2, limit // _TOKENS_PER_CALL)) if parallel else 1
            replies.append(_calls(rules, chat, named, most))
    except RecursionError:
        raise unenforceable("a $ref stands for itself, or they nest too deeply") from None
    # A token has a byte at least, so this is room enough under any tokenizer.
    needed = max(size for _, size in replies)
    if math.isinf(needed):
        raise unenforceable("it requires a value within itself, without end")
    reply = rules.rule(" | ".join(rule for rule, _ in replies))
    if not (form := chat.reasoning):
        return rules.grammar(reply)

    tags = len(form.opening + form.closing + form.then + "".join(form.answer))
    budget = limit - max(limit // _ANSWER_SHARE, int(needed) + tags + _SPARE_TOKENS)
    gap = "" if form.markup else _GAP
    after = f"{rules.literal(form.then)} {gap} {reply}"
    if form.opened_by(prompt):
        return rules.grammar(f"{_reasoning(rules, form, budget)} {after}")
    starts = [reply]
    gap = gap if chat.reasons and not prompt[-1:].isspace() else ""
    if gap and tools:
        starts.append(f"{gap} {replies[-1][0]}")
    if chat.reasons and budget >= _LEAST_REASONING and form.may_follow(prompt):
        opening = rules.literal(form.opening.rstrip())
        starts.append(f"{gap} {opening} {_reasoning(rules, form, budget)} {after}")
    return rules.grammar(" | ".join(starts))


def _reasoning(rules: Rules, form: ReasoningFormat, budget: int) -> str:
    """The rule for reasoning up to its closing tag, which is forced once the budget is spent."""
    closing, pattern = rules.literal(form.closing), re.escape(form.closing)
    if budget < _LEAST_REASONING:
        return closing
    cut = rules.rule(regex(ANYTHING) + without(pattern), f"[max_tokens={budget}]")
    if rules.begins_with_tag(form.closing):
        return f"{cut} {closing}"
    # Out of tokens, the last terminals count as matched. So the one with the tag runs out first.
    text = f"{regex(ANYTHING)} {json.dumps(form.closing)}"
    closed = rules.rule(text, f"[lazy, max_tokens={budget - 2}]")
    return f"({closed} | {cut} {closing})"


def _answer(rules: Rules, chat: Chat, schema: JsonGrammar, has_tools: bool) -> tuple[str, float]:
    """The rule for an answer that fits the schema, and the bytes that it needs."""
    before, after = chat.reasoning.answer if chat.reasoning else ("", "")
    tags = ["<|"] if chat.reasoning and chat.reasoning.markup else []  # all markup has it
    tags += [chat.require_tools().tag] if has_tools else []
    value = rules.rule(schema.of(schema.root, tags))
    rule = rules.rule(f"{rules.literal(before)} {value} {rules.after_value(after)}")
    return rule, least_bytes(schema.root, per_member=16)


def _calls(rules: Rules, chat: Chat, tools: dict[str, JsonGrammar], most: int) -> tuple[str, float]:
    """The rule for calls of the tools, and the bytes that one needs."""
    own, plain = syntaxes(chat.require_tools(), chat.tool_support.sample)
    syntax = own if can_write(own, tools) else plain
    rule = rules.rule(calls(rules, syntax, tools, most))
    around = len((syntax.first + syntax.calls[0] + syntax.last).encode())
    per_member = max(8, len(syntax.argument.encode()))
    sizes = (2 * len(name) + least_bytes(each.root, per_member) for name, each in tools.items())
    return rule, around + max(sizes)


def _parameters(function: dict[str, Any]) -> dict[str, Any]:
    """The schema of a tool's parameters. A tool that names none takes none."""
    given: dict[str, Any] = function.get("parameters") or {"properties": {}}
    has_more = given.keys() & {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}
    if given.get("properties") == {} and not given.get("required") and not has_more:
        return {"additionalProperties": False} | given
    return given
