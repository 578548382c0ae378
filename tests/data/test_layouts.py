import json
from collections import defaultdict

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from rollstream.data import demonstration, preference, prompt_messages, training_tasks
from rollstream.data.examples import Dialogue, PlainText, Tokenized, UnfitRow
from rollstream.schemas.errors import InputError
from tests.support.data import chat, read, recipe_of, write_jsonl

HH = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Now?\n\nAssistant:"
EARLIER = chat("u:Hi", "a:Hello", "u:Now?")
SHAREGPT = [
    {"from": "human", "value": "Hi"},
    {"from": "gpt", "value": "Hello"},
    {"from": "human", "value": "Now?"},
]
YES, NO = chat("a:Yes"), chat("a:No")


def transcript(messages):
    names = {"user": "Human", "assistant": "Assistant"}
    return "".join(f"\n\n{names[each['role']]}: {each['content']}" for each in messages)


@pytest.mark.parametrize(
    ("row", "example"),
    [
        ({"text": "Once"}, PlainText("", "Once")),
        ({"messages": EARLIER + YES, "prompt": "Hi"}, Dialogue(EARLIER + YES, [])),
        ({"messages": EARLIER}, Dialogue(EARLIER[:2], [])),
        (
            {"messages": EARLIER + YES, "response": "id-1", "reward": 1, "tools": []},
            Dialogue(EARLIER + YES, []),
        ),
        (
            {"messages": [EARLIER[0], EARLIER[1] | {"weight": 0}, EARLIER[2], *YES]},
            Dialogue(EARLIER + YES, [], masked=frozenset({1})),
        ),
        ({"prompt": EARLIER, "completion": YES}, Dialogue(EARLIER + YES, [], 3)),
        ({"prompt": "2+2", "completion": 4}, Dialogue(chat("u:2+2", "a:4"), [], 1)),
        ({"prompt": "Q", "response": "A", "messages": None}, Dialogue(chat("u:Q", "a:A"), [], 1)),
        (
            {"conversations": SHAREGPT[:2], "system": "Own"},
            Dialogue(chat("s:Own", "u:Hi", "a:Hello"), []),
        ),
        (
            {"instruction": "Add", "input": "1 2", "output": "3", "text": "### Instruction"},
            Dialogue(chat("u:Add\n\n1 2", "a:3"), [], 1),
        ),
        (
            {"instruction": "Now?", "input": "", "output": "Yes", "history": [["Hi", "Hello"]]},
            Dialogue(EARLIER + YES, [], 3),
        ),
        ({"chosen": HH + " Yes", "rejected": HH + " "}, Dialogue(EARLIER + YES, [], 3)),
        ({"input_ids": [5, 6], "tokenizer": "ab"}, Tokenized([5, 6], [True, True], "ab")),
        ({"input_ids": ["5", 6.0], "labels": [-100, 6]}, Tokenized([5, 6], [False, True])),
        (
            {"input_ids": [5, 6, 7], "completion_mask": [0, 1, 1], "assistant_masks": [1, 0, 1]},
            Tokenized([5, 6, 7], [False, False, True]),
        ),
        ({"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0]}, Tokenized([5, 6], [True, True])),
    ],
)
def test_layouts_for_sft(row, example):
    assert read(demonstration, row) == example


PAIRS = {
    "hh-rlhf": {"chosen": HH + " Yes", "rejected": HH + " No"},
    "hh-rlhf, split": {"prompt": HH, "chosen": " Yes", "rejected": " No"},
    "explicit": {"prompt": EARLIER, "chosen": YES, "rejected": NO},
    "text replies": {"prompt": EARLIER, "chosen": "Yes", "rejected": "No"},
    "implicit": {"chosen": EARLIER + YES, "rejected": EARLIER + NO},
    "both": {"prompt": "Now?", "chosen": EARLIER + YES, "rejected": EARLIER + NO},
    "sharegpt": {
        "conversations": SHAREGPT,
        "chosen": {"from": "gpt", "value": "Yes"},
        "rejected": {"from": "gpt", "value": "No"},
    },
}


@pytest.mark.parametrize("layout", PAIRS)
def test_the_prompt_of_a_pair_holds_all_earlier_turns(layout):
    prompt = chat("s:S", "u:Hi", "a:Hello", "u:Now?!")
    pair = read(preference, PAIRS[layout], system="S", suffix="!")
    assert pair == (Dialogue(prompt + YES, [], 4), Dialogue(prompt + NO, [], 4))


@pytest.mark.parametrize(
    "row",
    [
        PAIRS["hh-rlhf"],
        PAIRS["implicit"],
        PAIRS["sharegpt"],
        {"messages": EARLIER + YES},
        {"conversations": [*SHAREGPT, {"from": "gpt", "value": "Yes"}]},
        {"instruction": "Now?", "output": "Yes", "history": [["Hi", "Hello"]]},
    ],
)
def test_rl_takes_its_prompt_from_any_layout(row):
    assert read(prompt_messages, row) == EARLIER


def test_without_chat_strings_stay_plain_text():
    row = {"prompt": "The sky", "completion": " is blue"}
    assert read(demonstration, row, chat=False) == PlainText("The sky", " is blue")
    pair = read(preference, PAIRS["hh-rlhf"], chat=False)
    assert pair == (PlainText(HH, " Yes"), PlainText(HH, " No"))


def test_an_answer_that_begins_the_other_is_not_cut():
    pair = read(preference, {"chosen": "Coming? Yes", "rejected": "Coming? Yes, later"})
    assert pair == (PlainText("Coming?", " Yes"), PlainText("Coming?", " Yes, later"))
    longer = read(preference, {"chosen": EARLIER + YES, "rejected": EARLIER + YES + NO})
    assert longer == (Dialogue(EARLIER + YES, [], 3), Dialogue(EARLIER + YES + NO, [], 3))


WORDS = st.text("ab \n", max_size=6)


@given(WORDS, WORDS, WORDS)
def test_prompt_and_answer_rebuild_each_text(start, one, other):
    texts = ["a" + start + one, "a" + start + other]
    assume(texts[0] != texts[1] and all(map(str.strip, texts)))
    chosen, rejected = read(preference, dict(zip(("chosen", "rejected"), texts, strict=True)))
    assert [each.prompt + each.completion for each in (chosen, rejected)] == texts
    assert chosen.prompt == rejected.prompt
    assert not chosen.prompt or (
        chosen.completion[0].isspace() and rejected.completion[0].isspace()
    )


def test_sharegpt_and_openai_tool_calls_come_out_the_same():
    function = {"name": "f", "parameters": {"properties": {"x": {"default": None}}}}
    sharegpt = {
        "conversations": [
            {"from": "human", "value": "a\nb"},
            {"from": "function_call", "value": '{"name": "f", "arguments": {"x": null}}'},
            {"from": "observation", "value": "7"},
            {"from": "gpt", "value": "Yes"},
        ],
        "tools": json.dumps([function]),
    }
    tools = [{"type": "function", "function": function}]
    call = {"id": "call00001", "type": "function", "function": {"name": "f"}}

    def messages(question, content, arguments):
        calls = [call | {"function": {"name": "f", "arguments": arguments}}]
        return [
            {"role": "user", "content": question},
            {"role": "assistant", "content": content, "tool_calls": calls},
            {"role": "tool", "content": "7", "tool_call_id": "call00001"},
            *YES,
        ]

    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    openai = {"messages": messages(parts, None, '{"x": null}'), "tools": tools}
    expected = Dialogue(messages("a\nb", "", {"x": None}), tools)
    assert read(demonstration, sharegpt) == expected
    assert read(demonstration, openai) == expected


@pytest.mark.parametrize(
    ("reader", "row", "reason"),
    [
        (demonstration, {}, "empty"),
        (demonstration, {"text": " "}, "empty"),
        (demonstration, {"prompt": "Q", "completion": None}, "empty"),
        (demonstration, {"prompt": "", "completion": "A"}, "empty"),
        (demonstration, {"messages": chat("u:Q")}, "empty"),
        (demonstration, {"messages": chat("u:Q", "a:\n")}, "empty"),
        (demonstration, {"input_ids": [1, 2], "completion_mask": [1, 0]}, "empty"),
        (demonstration, {"prompt": "Q", "chosen": "A", "rejected": "A"}, "identical"),
        (preference, {"prompt": "Q", "chosen": "A", "rejected": ""}, "empty"),
        (preference, {"chosen": HH + " ", "rejected": HH + " No"}, "empty"),
        (preference, {"chosen": EARLIER + YES, "rejected": EARLIER}, "empty"),
        (preference, {"chosen": EARLIER + YES, "rejected": None}, "empty"),
        (preference, {"prompt": "Q", "chosen": "A", "rejected": "A"}, "identical"),
        (preference, {"chosen": HH + " Yes", "rejected": HH + " Yes"}, "identical"),
    ],
)
def test_a_useless_row_loads_and_is_unfit(tmp_path, reader, row, reason):
    algorithm = "sft" if reader is demonstration else "dpo"
    path = write_jsonl(tmp_path / "a.jsonl", [row])
    recipe = recipe_of(algorithm, train=path, system="S", suffix="!")
    (task,) = training_tasks(recipe)
    with pytest.raises(UnfitRow) as unfit:
        reader(task, recipe.data)
    assert unfit.value.reason == reason


@pytest.mark.parametrize(
    ("algorithm", "row", "message"),
    [
        ("sft", {"prompt": "Q", "answer": "A"}, "the row has no reply to learn from"),
        ("sft", {"q": "Q", "completion": "A"}, "the row has 'completion' but no field 'prompt'"),
        ("sft", {"messages": "Hi"}, "the field 'messages' must be a list of messages"),
        ("sft", {"messages": [{"role": "asistant", "content": "A"}]}, "a message has the role"),
        (
            "sft",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "the field 'messages' has a message (number 1) with a part that is not text",
        ),
        ("sft", {"messages": EARLIER, "tools": [{}]}, "the field 'tools' has a tool (number 1)"),
        ("sft", {"input_ids": [1, 2], "labels": [2]}, "the field 'labels' has 1 entries for 2"),
        ("sft", {"input_ids": [1, 2], "labels": [2, -100]}, "the field 'labels' must repeat"),
        ("sft", {"input_ids": [1, 2.5]}, "the field 'input_ids' must be a list of whole"),
        ("dpo", {"chosen": "A", "rejected": "B"}, "the row has 'chosen' but no field 'prompt'"),
        ("dpo", {"prompt": "Q", "chosen": "A"}, "the row has no field 'rejected'"),
        ("dpo", {"q": "Q", "chosen": "A", "rejected": "B"}, "the row has 'chosen' but no field"),
    ],
)
def test_a_malformed_row_stops_the_loading(tmp_path, algorithm, row, message):
    path = write_jsonl(tmp_path / "a.jsonl", [PAIRS["explicit"], row])
    with pytest.raises(InputError) as error:
        training_tasks(recipe_of(algorithm, train=path))
    assert str(error.value).startswith(f"a.jsonl:2: {message}")


def test_a_mapped_column_decides_the_layout(tmp_path):
    row = {"Info": {"question": "Q", "answer": "A"}, "input_ids": [1, 2]}
    columns = {"prompt": "info.question", "completion": "info.answer"}
    recipe = recipe_of("sft", train=write_jsonl(tmp_path / "a.jsonl", [row]), columns=columns)
    (task,) = training_tasks(recipe)
    assert demonstration(task, recipe.data) == Dialogue(chat("u:Q", "a:A"), [], 1)


KEYS = st.sampled_from(["role", "content", "from", "value", "tool_calls", "function", "name"])
VALUES = st.recursive(
    st.sampled_from([None, 1, True, "", "a", "user", "assistant", "tool", "function_call", HH]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
) | st.sampled_from([EARLIER, YES, EARLIER + YES, SHAREGPT])
COLUMNS = ["prompt", "completion", "chosen", "rejected", "messages", "tools", "system"]
COLUMNS += ["instruction", "output", "history", "input_ids", "labels"]


@given(st.dictionaries(st.sampled_from(COLUMNS), VALUES, max_size=4), st.booleans())
def test_any_row_is_read_or_refused_cleanly(row, as_chat):
    for reader in (demonstration, preference, prompt_messages):
        try:
            found = read(reader, row, chat=as_chat)
        except InputError:
            continue
        for example in found if reader is preference else [found]:
            if isinstance(example, Dialogue):
                assert example.context < len(example.messages)
                assert example.messages[-1]["role"] == "assistant"
                assert all(isinstance(each["content"], str) for each in example.messages)


@pytest.mark.integration
def test_the_real_hh_rlhf_pairs(shared):
    recipe = recipe_of("dpo", train=str(shared("data/hh-rlhf/harmless-base-test.jsonl.gz")))
    tasks, odd = training_tasks(recipe), defaultdict(list)
    for number, task in enumerate(tasks):
        try:
            chosen, rejected = preference(task, recipe.data)
        except UnfitRow as unfit:
            odd[unfit.reason].append(number)
            continue
        assert transcript(chosen.messages) == task.row["chosen"]
        assert transcript(rejected.messages) == task.row["rejected"]
        context = chosen.context
        assert context == rejected.context
        assert chosen.messages[:context] == rejected.messages[:context]
        assert chosen.messages[context] != rejected.messages[context]
        if not len(chosen.messages) == len(rejected.messages) == context + 1:
            odd["differ early"].append(number)
    assert len(tasks) == 2312
    assert odd == {"empty": [86, 516, 925, 1103], "differ early": [1254, 1688, 1950, 1952, 2036]}
