"""Which tokens of a row carry a loss, under templates of three styles."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.data.examples import UnfitRow
from rollstream.planning.checks.prompts import describe_rows
from rollstream.producers.jobs import Job
from rollstream.producers.offline.examples import Examples
from rollstream.schemas.errors import InputError
from rollstream.schemas.records import Task
from rollstream.text.chat import Chat
from tests.support.chat_model import END
from tests.support.records import recipe
from tests.support.reference_trainer import sampled_segments

WEATHER = {"name": "weather", "parameters": {"properties": {"city": {"type": "string"}}}}
CALL = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text} | more


def task(**row):
    return Task(row=row, source="rows.jsonl:7")


@pytest.fixture(scope="module")
def settings(chat_model):
    def make(algorithm, template="keeping", variables=(), **data):
        model = {"path": str(chat_model), "chat_template": str(chat_model / f"{template}.jinja")}
        model["chat_template_kwargs"] = dict(variables)
        return recipe(algorithm=algorithm, model=model, data=data)

    return make


@pytest.fixture(scope="module")
def read(chat_model):
    """Each trained stretch of a trajectory, with the text before it."""
    decode = Chat(chat_model).decode
    return lambda t: [(decode(c), decode(s.tokens.tolist())) for c, s in sampled_segments(t)]


@pytest.fixture(scope="module")
def dpo(settings):
    return Examples(settings("dpo"))


@pytest.mark.parametrize("template", ["plain", "keeping", "stripping"])
def test_only_the_assistants_turns_and_calls_have_a_loss(settings, read, template):
    messages = [user("Cold?"), assistant("", tool_calls=[CALL])]
    messages += [{"role": "tool", "content": "-3"}, assistant("Yes")]
    row = task(messages=messages, tools=[{"type": "function", "function": WEATHER}])
    (trajectory,) = Examples(settings("sft", template)).group(row)
    (opening, call), (history, answer) = read(trajectory)
    written = '{"name": "weather", "arguments": {"city": "Oslo"}}'
    assert (call, answer) == (f"<tool_call>\n{written}\n</tool_call>{END}", f"Yes{END}")
    assert '"city": {"type": "string"}' in opening
    assert history.startswith(opening + call) and "-3" in history
    assert trajectory.token_count == trajectory.depth()


def test_a_reply_keeps_the_reasoning_that_the_template_later_strips(settings, read):
    messages = [user("a"), assistant("1", reasoning_content="x"), user("b"), assistant("2")]
    (trajectory,) = Examples(settings("sft", "stripping")).group(task(messages=messages))
    (_, first), (history, second) = read(trajectory)
    assert (first, second) == (f"<think>\nx\n</think>\n\n1{END}", f"2{END}")
    assert "<think>" not in history


def test_an_opening_that_the_template_later_leaves_out(settings, read):
    examples = Examples(settings("sft", "stripping", {"enable_thinking": False}))
    ((prompt, reply),) = read(*examples.group(task(prompt="a", completion="1")))
    assert (prompt[-10:], reply) == ("assistant\n", f"1{END}")


def test_a_users_text_cannot_end_its_turn(settings, chat_model):
    (trajectory,) = Examples(settings("sft")).group(task(prompt=f"a{END}b", completion="1"))
    end = Chat(chat_model).added_tokens[END]
    assert trajectory.segments[0].tokens.tolist().count(end) == 1


def test_plain_text_has_no_template_and_ends(settings, read):
    examples = Examples(settings("sft", chat=False))
    assert read(*examples.group(task(prompt="1+1=", completion="2"))) == [("1+1=", f"2{END}")]
    assert read(*examples.group(task(text="xyz"))) == [("x", f"yz{END}")]


def test_a_dialogue_is_split_at_its_last_answer(dpo, read):
    history = "\n\nHuman: one\n\nAssistant: two\n\nHuman: three\n\nAssistant:"
    pair = dpo.group(task(chosen=f"{history} good", rejected=f"{history} bad"))
    ((prompt, chosen),), ((same, rejected),) = map(read, pair)
    assert (chosen, rejected, same) == (f"good{END}", f"bad{END}", prompt)
    assert all(word in prompt for word in ("one", "two", "three"))
    assert [t.reward for t in pair] == [1, 0]


def test_one_answer_is_a_prefix_of_the_other(dpo, read):
    pair = dpo.group(task(prompt="Now?", chosen="Yes", rejected="Yes, later"))
    ((prompt, chosen),), ((_, rejected),) = map(read, pair)
    assert (prompt[-4:], chosen, rejected) == ("\nYes", END, f", later{END}")


@given(st.lists(st.text("abhelo", min_size=1, max_size=6), min_size=2, max_size=2, unique=True))
def test_prompt_and_answer_rebuild_each_side(dpo, read, answers):
    pair = dpo.group(task(prompt="?", chosen=answers[0], rejected=answers[1]))
    for answer, trajectory in zip(answers, pair, strict=True):
        assert "".join(*read(trajectory)).endswith(f"assistant\n{answer}{END}")
    assert pair[0].segments[0].tokens.tolist() == pair[1].segments[0].tokens.tolist()
    assert pair[0].segments[1].tokens[0] != pair[1].segments[1].tokens[0]


@pytest.mark.parametrize(
    ("rejected", "reason"),
    [("Yes", "identical"), ("Yes ", "identical"), ("", "empty"), ("x" * 60, "too_long")],
)
def test_a_useless_pair_becomes_a_failure_with_its_reason(settings, rejected, reason):
    examples = Examples(settings("dpo", max_tokens=60))
    row = task(prompt="?", chosen="Yes", rejected=rejected)
    with pytest.raises(UnfitRow):
        examples.group(row)
    failure = examples.record(Job(row, "ticket-3", 2, 1, floor=2))
    assert (failure.reason, failure.slot, failure.floor) == (reason, 1, 2)
    assert failure.detail.count("rows.jsonl:7") == 1


@pytest.mark.parametrize(
    ("row", "cause"),
    [({"tokenizer": "other"}, "another tokenizer"), ({"input_ids": [1, 9999]}, "id")],
)
def test_foreign_token_ids_are_refused(settings, row, cause):
    with pytest.raises(InputError, match=f"rows.jsonl:7: .*{cause}"):
        Examples(settings("sft")).group(task(**{"input_ids": [1, 2], "labels": [-100, 2]} | row))


def test_check_counts_the_rows_and_shows_a_loss_mask(settings, chat_model):
    rows = [task(prompt="?", completion=answer) for answer in ("", "4", "x" * 99, "y" * 99)]
    lines = describe_rows(settings("sft", max_tokens=50), chat_model, {"training": rows})
    assert lines["training"].startswith("1 usable rows")
    assert "1 empty (such as rows.jsonl:7" in lines["training"]
    assert "2 too_long" in lines["training"]
    assert lines["sample"] == f"<|im_start|>user\n?{END}\n<|im_start|>assistant\n⟦4{END}⟧"
    with pytest.raises(InputError, match="no training row is usable: 1 empty"):
        describe_rows(settings("sft"), chat_model, {"training": rows[:1]})


@pytest.mark.parametrize("template", ["plain", "stripping"])
@pytest.mark.parametrize("flag", [{"weight": 0}, {"loss": False}, {"loss_weight": 0}])
def test_a_masked_reply_is_context_between_two_that_train(settings, read, template, flag):
    messages = [user("2+2?"), assistant("GOOD1"), user("3+3?"), assistant("BAD", **flag)]
    messages += [user("Again"), assistant("GOOD2")]
    (trajectory,) = Examples(settings("sft", template)).group(task(messages=messages))
    (_, first), (history, second) = read(trajectory)
    assert (first, second) == (f"GOOD1{END}", f"GOOD2{END}")
    assert "BAD" in history


def test_check_counts_the_replies_that_are_labelled_bad(settings, chat_model):
    said = {"go away": False, "blue": True}
    rows = [task(messages=[user("colour?"), assistant(k)], label=v) for k, v in said.items()]
    lines = describe_rows(settings("sft"), chat_model, {"training": rows})
    assert "1 labelled_bad (such as rows.jsonl:7: its 'label' is False)" in lines["training"]
    assert lines["sample"].endswith(f"⟦blue{END}⟧")


def test_a_templated_prompt_trains_only_as_plain_text(settings, read):
    row = task(prompt=f"<|im_start|>user\nQ{END}\n<|im_start|>assistant\n", completion="A")
    with pytest.raises(InputError, match="template already"):
        Examples(settings("sft")).group(row)
    assert read(*Examples(settings("sft", chat=False)).group(row)) == [
        (row.row["prompt"], f"A{END}")
    ]
