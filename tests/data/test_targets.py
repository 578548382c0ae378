"""What of a row is imitated: flags on messages, labels, reasoning, broken calls and media."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.data import demonstration, preference, prompt_messages, training_tasks
from rollstream.data.examples import Dialogue, PlainText, UnfitRow
from rollstream.schemas.errors import InputError
from tests.support.data import chat, read, recipe_of, write_jsonl

Q, A = chat("u:Q"), chat("a:A")


def reply(content, **more):
    return {"role": "assistant", "content": content} | more


def part(text, kind="text", **more):
    return {"type": kind, "value": text} | more


def span(begin, end, train):
    return {"begin_offset": begin, "end_offset": end, "train": train}


def trained(example):
    later = list(enumerate(example.messages))[example.context :]
    return [m["content"] for n, m in later if m["role"] == "assistant" and n not in example.masked]


def refusal(reader, row, **keys):
    with pytest.raises(InputError) as error:
        read(reader, row, **keys)
    assert not isinstance(error.value, UnfitRow)
    return str(error.value)


def passed_over(reader, row, **keys):
    with pytest.raises(UnfitRow) as error:
        read(reader, row, **keys)
    return error.value.reason


MASKS = [
    {"weight": 0},
    {"weight": "0"},
    {"loss": False},
    {"loss_weight": 0.0},
    {"loss_scale": 0},
    {"train": False},
    {"training": "False"},
    {"step_loss_mask": 0},
    {"masked": True},
    {"label": False},
    {"weight": 1, "loss": False},
    {"train_detail": [span(0, 0, False)]},
    {"content": [part("x", train=False), part("y", weight=0)]},
]
KEEPS = [{}, {"weight": 1}, {"loss": None}, {"masked": False}, {"train_detail": [span(0, 0, True)]}]


@given(st.lists(st.sampled_from(MASKS + KEEPS), min_size=1, max_size=5), st.sampled_from(["", "S"]))
def test_a_flag_masks_its_own_message_and_no_other(flags, system):
    messages = [each for n, own in enumerate(flags) for each in (*Q, reply(str(n)) | own)]
    row = {"messages": messages, "system": system}
    if not (wanted := [str(n) for n, own in enumerate(flags) if own in KEEPS]):
        assert passed_over(demonstration, row) == "empty"
        return
    example = read(demonstration, row)
    assert trained(example) == wanted
    assert all(each.keys() == {"role", "content"} for each in example.messages)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([*Q, reply("A", weight=0.5)], "(number 2) has 'weight': 0.5"),
        ([*Q, reply("A", loss_scale=2)], "'loss_scale': 2"),
        ([*Q, reply("abc", train_detail=[span(0, 1, True)])], "'train_detail', which trains only"),
        ([*Q, reply("abc", train_detail=[span(0, 0, False), span(1, 2, True)])], "'train_detail'"),
        ([*Q, reply("abc", train_detail="0-2")], "no list of begin_offset"),
        ([*Q, reply([part("a", train=False), part("b")])], "'train' on its parts"),
        ([*Q, reply("A", reasoning_content=[part("a", train=False)])], "'train' on its parts"),
        ([Q[0] | {"train": True}, *A], "'train' set for the role user"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_named_and_means_nothing_to_rl(messages, cause):
    assert cause in refusal(demonstration, {"messages": messages})
    assert read(prompt_messages, {"messages": messages}) == Q


def test_flags_on_the_sides_of_a_pair():
    start = [Q[0] | {"loss_weight": 0}, reply("old", loss_weight=0), *Q]
    row = {"chosen": [*start, reply("A", loss_weight=1)], "rejected": [*start, reply("B")]}
    assert [trained(side) for side in read(preference, row)] == [["A"], ["B"]]
    assert passed_over(preference, row | {"chosen": [*start, reply("A", weight=0)]}) == "empty"


def test_a_missing_turn_does_not_teach_silence():
    assert trained(read(demonstration, {"messages": chat("u:Q", "a:", "u:Q", "a:A")})) == ["A"]


LAYOUTS = [
    {"messages": chat("u:name colour", "a:go away")},
    {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "go away"}]},
    {"prompt": "Q", "completion": "go away"},
    {"prompt": Q, "completion": chat("a:go away")},
    {"chosen": Q, "completion": chat("a:go away")},
    {"completion": chat("u:Q", "a:go away")},
    {"instruction": "Q", "output": "go away"},
    {"messages": chat("u:Q", "a:not labelled", "u:Q", "a:go away"), "kto_label": True},
]


@pytest.mark.parametrize("row", LAYOUTS)
def test_a_reply_that_is_labelled_bad_is_passed_over(row):
    spellings = [(False, True), ("FALSE", "TRUE"), (0, 1), ("0", "1"), (0.0, 1.0), (-1, 1)]
    spellings += [("no", "yes"), ("Bad", "Good"), ("thumbs-down", "thumbs-up"), ("FALSCH", "WAHR")]
    for column in "label", "kto_tag", "Label ", "is_correct":
        for bad, good in spellings:
            assert passed_over(demonstration, row | {column: bad}) == "labelled_bad"
            assert trained(read(demonstration, row | {column: good})) == ["go away"]


def test_the_label_may_be_within_a_column_of_feedback():
    row = {"prompt": "Q", "completion": "go away"}
    assert (
        passed_over(demonstration, row | {"feedback": {"rating": "thumbs_down"}}) == "labelled_bad"
    )
    assert trained(read(demonstration, row | {"feedback": {"rating": "thumbs_up"}})) == ["go away"]


@pytest.mark.parametrize("row", [{"text": "Once"}, {"input_ids": [1, 2]}])
def test_beside_a_text_a_number_is_a_class(row):
    assert read(demonstration, row | {"label": 0}) == read(demonstration, row)
    assert passed_over(demonstration, row | {"label": False}) == "labelled_bad"


def test_a_label_that_may_be_a_class_is_asked_about():
    for words, label in ("ham", 0), ("No.", False):
        row = {"prompt": "Q", "completion": words, "label": label}
        assert "data.columns.class=label" in refusal(demonstration, row)
        assert trained(read(demonstration, row, columns={"class": "label"})) == [words]
        row["kto_tag"] = label
        assert passed_over(demonstration, row, columns={"kto_tag": "label"}) == "labelled_bad"
    for same in "bad", 0:
        row = {"prompt": "Q", "completion": same, "label": same}
        assert trained(read(demonstration, row)) == [str(same)]
    assert "must be true or false" in refusal(demonstration, LAYOUTS[0] | {"kto_tag": "maybe"})


@pytest.mark.parametrize("rows", [[("not spam", 0)] * 8, [("It is art", 2), ("It is news", 0)]])
def test_classes_show_over_several_rows(tmp_path, rows):
    rows = [{"prompt": "Q", "completion": words, "label": label} for words, label in rows]
    with pytest.raises(InputError, match="or be the class"):
        training_tasks(recipe_of("sft", train=write_jsonl(tmp_path / "a.jsonl", rows)))


def test_the_labels_of_a_table(tmp_path):
    (path := tmp_path / "a.csv").write_text("Prompt,Completion,Label\nQ,go away,FALSE\nQ,A,TRUE\n")
    bad, good = training_tasks(recipe_of("sft", train=str(path)))
    assert passed_over(demonstration, bad.row) == "labelled_bad"
    assert trained(read(demonstration, good.row)) == ["A"]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [*Q, reply("A", reasoning="R")]},
        {"messages": [*Q, reply("A", thinking="R", reasoning_content="")]},
        {"messages": [*Q, reply([{"type": "thinking", "thinking": "R"}, part("A")])]},
        {
            "messages": [
                {"role": "user", "content": [part("Q")]},
                reply([part("R", "reasoning"), part("A")]),
            ]
        },
        {"messages": [*Q, reply("A", reasoning_content=[{"type": "text", "text": "R"}])]},
        {"messages": Q + A, "reasoning": "R"},
        {"prompt": "Q", "completion": "A", "Complex_CoT": "<think>R</think>"},
        {"prompt": "Q", "chosen": "A", "rejected": "B", "chosen_reasoning": "R", "reasoning": "J"},
    ],
)
def test_every_spelling_of_reasoning(row):
    assert read(demonstration, row).messages == [*Q, reply("A", reasoning_content="R")]


def test_a_column_that_is_not_the_replys_reasoning():
    for row in {"completion": "A", "reasoning": "on"}, {"completion": "R. A", "reasoning": "R."}:
        assert "reasoning_content" not in read(demonstration, {"prompt": "Q"} | row).messages[-1]
    row = {"prompt": "Q", "completion": "A", "reasoning": "R"}
    assert "no place for the reasoning" in refusal(demonstration, row, chat=False)
    hidden = {"unused_reasoning": "reasoning"}
    assert read(demonstration, row, chat=False, columns=hidden) == PlainText("Q", "A")


CALL = {"name": "f", "arguments": {"x": 1}}


@pytest.mark.parametrize(
    "replies",
    [
        [reply([part(json.dumps(CALL), "tool_call")] * 2)],
        [reply([{"type": "tool_use", "name": "f", "input": {"x": 1}}] * 2)],
        [reply(None, tool_calls=[{"name": "f", "parameters": {"x": 1}}] * 2)],
        [{"role": "tool_call", "content": json.dumps(CALL)}] * 2,
    ],
)
def test_every_spelling_of_two_calls(replies):
    calls = [{"id": f"call0000{n}", "type": "function", "function": CALL} for n in (1, 2)]
    expected = Dialogue([*Q, reply("", tool_calls=calls)], [])
    assert read(demonstration, {"messages": Q + replies}) == expected


@pytest.mark.parametrize(
    "broken",
    [
        reply("", tool_calls=[{"name": "f", "arguments": '{"x": '}]),
        reply("", tool_calls=[{"name": "f", "arguments": [1]}]),
        reply('<tool_call>\n{"name": "f", \n</tool_call>'),
    ],
)
def test_a_broken_call_is_refused_only_where_it_would_be_imitated(broken):
    assert "not a JSON object" in refusal(demonstration, {"messages": [*Q, broken]})
    mended = {"messages": [*Q, broken | {"weight": 0}, *Q, *A]}
    assert trained(read(demonstration, mended)) == ["A"]
    assert passed_over(demonstration, {"messages": [*Q, broken], "label": False}) == "labelled_bad"
    assert read(preference, {"prompt": Q, "chosen": A, "rejected": [broken]})[0].messages == Q + A
    pair = {"prompt": Q, "chosen": [broken], "rejected": A}
    assert "not a JSON object" in refusal(preference, pair)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [*Q, reply({"a": 1})]}, "without text"),
        ({"messages": [*Q, reply(["a", "b"])]}, "a list, where text belongs"),
        ({"messages": [*Q, reply([part("{", "tool_call")])]}, "not a JSON object with a name"),
        ({"messages": Q + A, "images": ["a.png"]}, "the image in 'images'"),
        ({"messages": Q + A, "Audio": {"path": "a"}}, "audio is never loaded"),
        ({"prompt": "Q", "completion": "A", "video": "a.MP4"}, "video is never loaded"),
        ({"messages": [{"role": "user", "content": [part("a", "video_url")]}, *A]}, "video is"),
        ({"messages": [Q[0] | {"images": ["a.png"]}, *A]}, "only with model.images=true"),
        ({"segments": [{"label": True, "text": "a"}]}, "masks pieces of a text"),
        ({"instruction": "Q", "output": "B", "corrected": "A"}, "a 'corrected' one"),
    ],
)
def test_what_is_not_text_is_not_trained_as_text(row, cause):
    assert cause in refusal(demonstration, row)


def test_a_placeholder_without_its_medium(tmp_path):
    path = write_jsonl(
        tmp_path / "a.jsonl", [{"prompt": "Is `<image>` ok?"}, {"prompt": "<image>?"}]
    )
    with pytest.raises(InputError, match=r"a\.jsonl:2: the prompt has <image>"):
        training_tasks(recipe_of(train=path))
    assert passed_over(demonstration, {"prompt": "<image>Who?", "completion": "A"}) == "no_media"
    row = {"prompt": "What is the <video> tag?", "completion": "A", "images": [], "image": "py:3"}
    assert trained(read(demonstration, row)) == ["A"]


@pytest.mark.parametrize("algorithm", ["grpo", "dpo"])
def test_no_objective_loads_a_row_without_its_audio(tmp_path, algorithm):
    row = {"prompt": "Q", "chosen": "A", "rejected": "B", "audios": ["a.wav"]}
    with pytest.raises(InputError, match=r"a\.jsonl:1: .*audio in 'audios'"):
        training_tasks(recipe_of(algorithm, train=write_jsonl(tmp_path / "a.jsonl", [row])))


def test_a_question_is_neither_lost_nor_doubled():
    row = {"question": "Sky?", "chosen": "It is blue", "rejected": "It is red"}
    assert "no field 'prompt'" in refusal(preference, row)
    assert read(demonstration, {"prompt": "Q", "completion": Q + A}).messages == Q + A


def test_other_names_for_the_sides_of_a_pair(tmp_path):
    rows = [{"chosen_messages": Q + A, "rejected_messages": Q + chat("a:B")}]
    rows += [{"instruction": "Q", "chosen_response": "A", "rejected_response": "B"}]
    tasks = training_tasks(recipe_of("dpo", train=write_jsonl(tmp_path / "a.jsonl", rows)))
    assert [[*map(trained, read(preference, task.row))] for task in tasks] == [[["A"], ["B"]]] * 2


@pytest.mark.parametrize(("column", "word"), [("rating", "negative"), ("verdict", "False")])
def test_a_verdict_that_the_reply_gives_is_its_class(column, word):
    row = {"prompt": "Q", column: word.lower()}
    assert trained(read(demonstration, row | {"completion": f"{word}."})) == [f"{word}."]
    assert passed_over(demonstration, row | {"completion": "Paris"}) == "labelled_bad"


@pytest.mark.parametrize("key", ["text", "function_calls"])
def test_a_reply_under_a_key_that_is_not_read_is_no_missing_turn(key):
    messages = [*Q, {"role": "assistant", "content": None, key: "f(x=1)"}, *Q, *A]
    assert "(number 2) without text" in refusal(demonstration, {"messages": messages})
