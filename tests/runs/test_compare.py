"""Runs side by side: their names, their settings and their figures."""

from hypothesis import given
from hypothesis import strategies as st

from rollstream.runs.compare import (
    RunSummary,
    as_table,
    comparison,
    differing_settings,
    distinct_names,
)
from tests.support.held_out import measures_of
from tests.support.monitor import Story
from tests.support.records import recipe


def in_folder(folder, name="my", **sections):
    return recipe(run={"name": name, "dir": folder}, **sections)


def test_runs_of_one_name_go_by_as_much_of_their_folder_as_differs():
    runs = [in_folder("/a/fast/run"), in_folder("/a/slow/run"), in_folder("/a/b", "other")]
    assert distinct_names([*runs, in_folder("/a/third")]) == [
        "fast/run",
        "slow/run",
        "other",
        "third",
    ]


@given(st.lists(st.tuples(st.sampled_from("ab"), st.text("ab/", max_size=4)), max_size=5))
def test_no_two_runs_get_one_name(runs):
    names = distinct_names([in_folder(f"/x/{folder}", name) for name, folder in runs])
    assert len(set(names)) == len(runs)


def test_only_settings_that_change_what_is_learned_differ():
    def run(folder, **sections):
        reward = {"function": f"{folder}/inputs/reward-1f.py:reward"}
        return in_folder(folder, folder[1:], reward=reward, data={"train": "/rows.csv"}, **sections)

    first = run("/one", train={"lr": 1e-5}, kafka={"bootstrap": "localhost:1"})
    found = differing_settings([first, run("/two", train={"lr": 2e-5}, lora={"rank": 4})])
    assert {key for key in found if not key.startswith("lora.")} == {"train.lr"}
    assert (found["train.lr"], found["lora.rank"]) == ([1e-5, 2e-5], [None, 4])


def test_the_table_has_the_last_steps_reward_and_a_best_that_may_be_the_base():
    def figures(rewards, held_out):
        story, summary = Story(), RunSummary()
        for reward in rewards:
            summary.add(story.step(story.group([reward] * 2), seconds=10))
        for version, rows in enumerate(held_out):
            story.add(measures_of(rows).evaluation(version, "one"))
        return summary.figures(story.reading)

    recipes = [in_folder(f"/{name}", name, train={"lr": lr}) for name, lr in (("a", 1), ("b", 2))]
    runs = comparison(recipes, [figures([9, 0, 0, 1, 1, 1], [[1, 1], [1, 0]]), figures([], [])])
    headings, *rows = as_table(runs)
    first, second = (dict(zip(headings, row, strict=True)) for row in rows)
    assert (first["train.lr"], first["reward, last 5 steps"]) == ("1.0", "0.600")
    assert (first["best version"], first["best held-out reward"][:7]) == ("0", "1.000 (")
    assert (second["reward, last 5 steps"], second["best version"]) == ("-", "-")
    assert runs[0]["seconds"] == 60 and not any("loss" in each for each in headings)
