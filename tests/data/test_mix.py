from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.data import evaluation_tasks, prompt_messages, training_tasks
from rollstream.data.tasks import shuffle, whose_turn
from rollstream.producers import fingerprints
from rollstream.schemas.errors import InputError
from tests.support.data import chat, recipe_of, write_jsonl


@pytest.fixture
def rows(tmp_path):
    def write(name, count, field="prompt"):
        return write_jsonl(
            tmp_path / f"{name}.jsonl", [{field: f"{name}{n}"} for n in range(count)]
        )

    return write


def prompts(tasks):
    return [task.row["prompt"] for task in tasks]


def test_one_set_keeps_the_order_of_stored_runs(rows):
    tasks = training_tasks(recipe_of(train=rows("a", 7)))
    for seed, number in ((seed, n) for seed in (0, 9) for n in (*range(20), 10**12)):
        epoch, position = divmod(number, 7)
        assert tasks.for_ticket(seed, number) == tasks[shuffle(seed, epoch, 7, None)[position]]


def test_tasks_are_a_sequence_of_all_sets(rows):
    tasks = training_tasks(
        recipe_of(mix={"b": {"path": rows("b", 1)}, "a": {"path": rows("a", 2)}})
    )
    assert [(task.dataset, task.source) for task in tasks] == [
        ("a", "a/a.jsonl:1"),
        ("a", "a/a.jsonl:2"),
        ("b", "b/b.jsonl:1"),
    ]
    assert prompts([tasks[-1], tasks[0], *tasks[1:]]) == ["b0", "a0", "a1", "b0"]
    with pytest.raises(IndexError):
        tasks[3]
    assert not evaluation_tasks(recipe_of(train=rows("a", 2)))


@given(st.lists(st.integers(1, 50), min_size=1, max_size=5), st.integers(1, 150))
def test_every_set_stays_close_to_its_share_and_counts_its_own_draws(weights, tickets):
    drawn = Counter()
    for number in range(tickets):
        index, earlier = whose_turn(weights, number)
        assert earlier == drawn[index]
        drawn[index] += 1
    for index, weight in enumerate(weights):
        assert abs(drawn[index] - tickets * weight / sum(weights)) <= len(weights) / 2


def test_a_mix_follows_its_weights_and_repeats_no_row_before_its_set_is_through(rows):
    mix = {"a": {"path": rows("a", 6), "weight": 0.3}, "b": {"path": rows("b", 40), "weight": 0.1}}
    tasks = training_tasks(recipe_of(mix=mix))
    drawn = prompts(tasks.for_ticket(0, number) for number in range(160))
    assert Counter(drawn) == {f"a{n}": 20 for n in range(6)} | {f"b{n}": 1 for n in range(40)}
    # Stored runs depend on this order.
    assert drawn[:8] == ["a4", "a2", "b36", "a0", "a5", "a3", "b17", "a1"]
    assert drawn != prompts(tasks.for_ticket(1, number) for number in range(160))


def test_each_set_is_read_with_its_own_settings(rows):
    mix = {
        "a": {"path": rows("a", 1, "q"), "prompt_field": "q", "system": "Own"},
        "b": {"path": rows("b", 1, "x"), "columns": {"prompt": "x"}, "eval": rows("e", 1, "x")},
    }
    recipe = recipe_of(mix=mix, system="All", suffix="!")
    tasks = [*training_tasks(recipe), *evaluation_tasks(recipe)]
    assert [(task.dataset, prompt_messages(task, recipe.data)) for task in tasks] == [
        ("a", chat("s:Own", "u:a0!")),
        ("b", chat("s:All", "u:b0!")),
        ("b", chat("s:All", "u:e0!")),
    ]


def test_held_out_rows_never_train_whatever_the_seed(rows):
    path = rows("a", 20)
    for seed in (0, 1):
        recipe = recipe_of(train=path, holdout=4, seed=seed)
        held, tasks = prompts(evaluation_tasks(recipe)), training_tasks(recipe)
        assert held == ["a1", "a14", "a15", "a19"]
        epoch = prompts(tasks.for_ticket(seed, number) for number in range(len(tasks)))
        assert sorted(epoch + held) == sorted(f"a{n}" for n in range(20))
    few = prompts(evaluation_tasks(recipe_of(train=path, holdout=4, max_rows=2)))
    assert len(few) == 2
    assert set(few) < set(held)


def test_a_holdout_leaves_every_set_a_row_to_train_on(rows):
    mix = {name: {"path": rows(name, count)} for name, count in (("a", 1), ("b", 9), ("c", 3))}
    tasks = training_tasks(recipe_of(mix=mix, holdout=10))
    assert [task.dataset for task in tasks] == ["a", "b", "c"]
    with pytest.raises(InputError, match=r"data.holdout \(11\) leaves too little .* has 13 rows"):
        training_tasks(recipe_of(mix=mix, holdout=11))


def test_max_rows_are_spread_over_all_sets(rows):
    sizes = {"a": 600, "b": 2, "c": 300}
    mix = {name: {"path": rows("t", 1), "eval": rows(name, size)} for name, size in sizes.items()}
    tasks = evaluation_tasks(recipe_of(mix=mix, max_rows=60))
    counts = Counter(task.dataset for task in tasks)
    assert len(set(prompts(tasks))) == 60
    assert counts["a"] > counts["c"] > counts["b"] > 0
    assert prompts(evaluation_tasks(recipe_of(mix=mix, max_rows=60, seed=5))) == prompts(tasks)
    assert len(evaluation_tasks(recipe_of(mix=mix, max_rows=1000))) == 902


def test_the_digest_of_plain_data_is_the_one_that_stored_runs_have(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "é", "Text": 1.0, "n": [None, 10**20]}])
    assert fingerprints.of_tasks(training_tasks(recipe_of(train=path))) == {
        "data": "26dd377277c072e8"
    }


def test_the_fingerprint_covers_the_reward_of_each_set(tmp_path):
    file = tmp_path / "own.py"
    recipe = recipe_of(mix={"a": {"path": "a/b"}, "b": {"path": "a/b", "reward": f"{file}:f"}})
    file.write_text("f = 1")
    before = fingerprints.of_rewards(recipe)
    file.write_text("f = 2")
    assert fingerprints.of_rewards(recipe) != before
    assert fingerprints.of_rewards(recipe_of(train="a/b")) == fingerprints.of_reward(
        "module:reward"
    )
