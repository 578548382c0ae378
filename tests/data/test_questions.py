"""The model sees the whole question, and nothing that gives the answer away."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.data import demonstration, preference, prompt_messages, prompt_tools
from rollstream.data.prompts import prompt_if_any
from rollstream.schemas.errors import InputError
from tests.support.data import chat, read

LETTERS, NUMBERS = "Q?\n\nA. red\nB. blue\nC. green", "Q?\n\n0. red\n1. blue\n2. green"
COLOURS = ["red", "blue", "green"]
BY_LETTER = dict(zip("ABC", COLOURS, strict=True))


def question(row, **keys):
    return read(prompt_messages, {"prompt": "Q?"} | row, **keys)[-1]["content"]


@pytest.mark.parametrize(
    ("row", "asked"),
    [
        ({"choices": COLOURS, "answer": 1, "subject": "art"}, NUMBERS),
        ({"endings": COLOURS, "label": "1"}, NUMBERS),
        ({"choices": {"text": COLOURS, "label": [*"ABC"]}, "answerKey": "B"}, LETTERS),
        ({"options": COLOURS, "answer": "B", "answer_index": 1, "cot_content": "blue"}, LETTERS),
        ({"options": BY_LETTER, "answer": "blue", "explanation": "As the sky."}, LETTERS),
        ({"Choices": '["red", "blue", "green"]'}, LETTERS),
        ({"choices": [{"text": c, "label": int(c == "blue")} for c in COLOURS]}, LETTERS),
        ({"options": ["A)1", "B)2"], "correct": "B", "rationale": "1+1"}, "Q?\n\nA)1\nB)2"),
        ({"options": "a ) 1 , b ) 2"}, "Q?\n\na ) 1 , b ) 2"),
        (BY_LETTER | {"D": None, "Answer": "B"}, LETTERS),
        ({f"option_{k.lower()}": v for k, v in BY_LETTER.items()}, LETTERS),
        ({"option1": "Al", "option2": "Bo", "answer": "2"}, "Q?\n\n1. Al\n2. Bo"),
        ({"sol1": "Al", "sol2": "Bo", "label": 0}, "Q?\n\n0. Al\n1. Bo"),
        ({"context": "P.", "answers": {"text": ["P"]}, "title": "T"}, "P.\n\nQ?"),
        ({"passage": "P.", "answer": True}, "P.\n\nQ?"),
        ({"article": "P.", "options": COLOURS, "answer": "B"}, "P.\n\n" + LETTERS),
        ({"context": {"contexts": ["P.", "R."], "labels": ["x"]}}, "P.\n\nR.\n\nQ?"),
        ({"context": {"title": ["T"], "sentences": [["P.", " R."]]}}, "T: P. R.\n\nQ?"),
        ({"a": 1, "b": 2, "c": 3, "answer": 6, "context": 4096, "support": "S"}, "Q?"),
        ({"answer_a": "x", "answer_b": "y", "choices": [], "context": " "}, "Q?"),
    ],
)
def test_the_choices_and_the_passage_are_shown_once(row, asked):
    assert question(row) == asked
    assert question(row | {"prompt": asked}) == asked


def test_every_objective_asks_the_same():
    row, asked = {"prompt": "Q?", "passage": "P.", "choices": COLOURS}, f"P.\n\n{LETTERS}!"
    assert question(row, suffix="!") == asked
    examples = [read(demonstration, row | {"completion": "B"}, suffix="!")]
    examples += read(preference, row | {"chosen": "B", "rejected": "A"}, suffix="!")
    assert [each.messages[0]["content"] for each in examples] == [asked] * 3
    assert read(demonstration, row | {"completion": "B"}, suffix="!", chat=False).prompt == asked


def test_an_instruction_comes_before_its_context_and_keeps_its_input():
    row = {"instruction": "Sum up", "context": "P.", "response": "A"}
    assert read(demonstration, row).messages == chat("u:Sum up\n\nP.", "a:A")
    row = {"instruction": "Add", "input": "1 2"}
    assert read(prompt_messages, row, prompt_field="instruction") == chat("u:Add\n\n1 2")
    row = {"article": "P.", "question": "Q?"}
    assert read(prompt_messages, row, prompt_field="article") == chat("u:P.\n\nQ?")


def test_choices_that_a_question_names_in_passing():
    row = {"prompt": "Is it red, blue or green?", "choices": COLOURS}
    assert question(row | {"answer": "blue"}) == row["prompt"]
    assert question(row | {"answer": "B"}).endswith("B. blue\nC. green")


def test_a_recipe_that_asks_for_a_letter_gets_letters():
    assert question({"choices": COLOURS, "answer": 1}, system="Give the letter.") == LETTERS


@given(st.lists(st.text("xyz", min_size=1), min_size=2, max_size=5, unique=True))
def test_the_prompt_is_the_same_whichever_choice_is_right(texts):
    for answers in range(len(texts)), "ABCDE"[: len(texts)], texts:
        assert len({question({"choices": texts, "answer": each}) for each in answers}) == 1


@pytest.mark.parametrize(
    ("row", "keys"),
    [
        ({"evidence": "E."}, {}),
        ({"story": "The one to write."}, {}),
        ({"context": "Paris", "answer": "Paris"}, {}),
        ({"context": "P."}, {"fields": ["context"]}),
        ({"context": "P.", "prompt": chat("u:Q?")}, {}),
    ],
)
def test_a_doubtful_passage_is_refused_until_the_recipe_decides(row, keys):
    column = next(iter(row))
    with pytest.raises(InputError, match=f"columns.passage={column} .*unused_{column}={column}"):
        question(row, **keys)
    assert question(row, columns={f"unused_{column}": column}, **keys) == "Q?"
    shown = question(row | {"passage": row[column]}, columns={"passage": column}, **keys)
    assert shown == f"{row[column]}\n\nQ?"


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"context": {"tests": ["assert f()"]}}, "cannot be read as the question's passage"),
        ({"options": {"Paris": 1, "Rome": 0}}, "cannot be read as the question's choices"),
        ({"choices": ["the right one"]}, "cannot be read as the question's choices"),
        ({"choices": COLOURS, "answer": 3}, "counts the choices in 'choices' from 1"),
        ({"prompt": "Which of these?", "Incorrect Answer 1": "x"}, "shuffle them"),
    ],
)
def test_what_cannot_be_shown_safely_is_refused_except_to_an_agent(row, cause):
    with pytest.raises(InputError, match=cause):
        question(row)
    row = {"prompt": "Q?"} | row
    assert read(prompt_if_any, row) == chat(f"u:{row['prompt']}")


@pytest.mark.parametrize("column", ["system", "System", "system_prompt"])
@pytest.mark.parametrize("row", [{"prompt": "Q"}, {"prompt": chat("u:Q")}, {"instruction": "Q"}])
def test_a_rows_own_system_message_reaches_the_prompt(row, column):
    row = row | {column: "Own", "output": "A"}
    assert read(prompt_messages, row, system="Other") == chat("s:Own", "u:Q")
    assert read(demonstration, row, system="Other").messages == chat("s:Own", "u:Q", "a:A")


def test_a_system_column_joins_a_system_message_that_lacks_it():
    for own, whole in ("One", "One"), ("Two", "Two\n\nOne"):
        row = {"prompt": chat("s:One", "u:Q"), "system": own}
        assert read(prompt_messages, row) == chat(f"s:{whole}", "u:Q")


def test_tools_that_are_not_for_the_model():
    with pytest.raises(InputError, match=r"without a name.*unused_tools=tools"):
        read(prompt_tools, {"tools": ["search"]})
    assert read(prompt_tools, {"tools": ["search"]}, columns={"unused_tools": "tools"}) == []


def test_an_agent_is_not_handed_what_its_tools_are_to_find():
    row = {"prompt": "Q?", "context": {"title": ["T"], "sentences": [["P."]]}, "choices": COLOURS}
    assert read(prompt_if_any, row) == chat(f"u:{LETTERS}")
    assert read(prompt_if_any, row | {"passage": "R."}) == chat(f"u:R.\n\n{LETTERS}")
    assert read(prompt_if_any, {"context": "Q?"}, prompt_field="context") == chat("u:Q?")


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Write.", "story": "Once.", "completion": "A Tale\n\nOnce."},
        {"prompt": "Write.", "passage": "Once.", "completion": "Once.\n"},
        {"messages": chat("u:Write.", "a:Once."), "passage": "Once."},
    ],
)
def test_a_passage_that_is_the_reply_is_not_shown(row):
    with pytest.raises(InputError, match="may give its answer away"):
        read(demonstration, row)


def test_solutions_are_no_choices():
    assert question({"sol1": "return a + b", "sol2": "return sum(a)", "answer": 7}) == "Q?"
