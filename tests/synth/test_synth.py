"""`rollstream synth` on a real broker, with a writer that plants bad tasks and dialogues."""

import json
import shutil
from collections import Counter

import pytest
from aiohttp import web

from rollstream.data import demonstration, training_tasks
from rollstream.log.topics import Topic
from rollstream.producers.synth.pipeline import PassRate, shares
from rollstream.producers.synth.rounds import run_synth
from rollstream.producers.synth.writer import MAX_CHARS, excerpt
from rollstream.schemas.errors import RollstreamError
from tests.support import synth
from tests.support.cli import in_background, rollstream, tail, wait_until
from tests.support.episodes import provider
from tests.support.kafka import open_log, records
from tests.support.synth import CAST, HELD_OUT, PLANTED, PLANTED_CHECKERS, SHOP


@pytest.fixture(autouse=True)
def cast(bench):
    shutil.copy(synth.__file__, bench.folder / "cast.py")


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


async def synthesise(bench, *settings, rates=()):
    async def get_rates():
        return rates

    recipe, said = bench.recipe([HELD_OUT], *settings), []
    recipe.run.folder.mkdir(exist_ok=True)
    async with open_log(recipe) as log:
        await run_synth(recipe, log, get_rates, said.append)
        return said, await records(log, Topic.SYNTH)


@pytest.mark.slow
def test_two_rounds_reject_all_that_is_planted_and_outlive_a_kill(bench, on_cluster):
    folder, kinds = bench.folder, list(PLANTED)
    bench.recipe([HELD_OUT], *CAST)
    command = ["synth", "recipe.yaml", *CAST, f"synth.tasks_per_plan={len(kinds)}", *on_cluster]
    (folder / "hold").touch()
    with in_background(*command, cwd=folder):
        wait_until(
            lambda: "reflection" in "".join(f.read_text() for f in folder.glob("asked.jsonl"))
        )
    (folder / "hold").unlink()
    output = rollstream(*command, cwd=folder).stdout
    assert "round 1: 5 of 17 tasks kept" in output
    assert "1 of 7 dialogues kept" in output
    assert "round 2: 17 of 17 tasks kept; 17 of 17 dialogues kept" in output

    log = tail("synth", "run", cwd=folder)
    assert max(Counter((each["stage"], each["item"]) for each in log).values()) == 1
    causes = {each["item"]: each["rejected"] for each in log if "rejected" in each}
    of_dialogues = {
        kinds[int(item.split("-")[2][1:])]: why for item, why in causes.items() if "-d" in item
    }
    assert of_dialogues == {
        "wrong actions": "blame_task",
        "agent errs": "unsolved",
        "review is prose": "unreadable",
        "agent fumbles": "blame_agent",
        "agent is rude": "blame_agent",
        "user strays": "blame_user",
    }
    early = {
        kind: why for kind, why in PLANTED.items() if why not in ("blame_task", "never_solved")
    }
    assert {kind: causes.get(f"r1-p0-t{kinds.index(kind)}") for kind in early} == early

    kept = [f"r1-p0-t{n}" for n, kind in enumerate(kinds) if PLANTED[kind] is None]
    later = [f"r2-p0-t{n}" for n in range(17)]
    assert [row["id"] for row in rows(folder / "run/rl.jsonl")] == kept + later
    assert [row["id"] for row in rows(folder / "run/sft.jsonl")] == [
        f"{n}-d0" for n in kept[:1] + later
    ]
    asked = rows(folder / "asked.jsonl")
    assert sum(each["stage"] == "task" for each in asked) == 34, "nothing is written twice"
    reflection = next(each for each in asked if each["stage"] == "reflection")
    assert reflection["plan"]["synthesis"].startswith("A:")
    assert len({each["cause"] for each in reflection["failures"]}) == 8

    assert len(training_tasks(bench.recipe([], *SHOP, "data.train=run/rl.jsonl"))) == 22
    sft = bench.recipe([], "algorithm=sft", "data.train=run/sft.jsonl")
    example = demonstration(training_tasks(sft)[0], sft.data)
    assert [each["role"] for each in example.messages] == ["user", "assistant", "tool", "assistant"]
    assert len(example.tools) == 2
    shown = rollstream("tail", "run", "synth", "--from-start", "--no-follow", cwd=folder).stdout
    assert "r1-p0-t5 task_check  rejected (idle_passes): doing nothing" in shown


async def test_written_checkers_must_pass_the_reference_and_fail_idleness(
    bubblewrap, bench, on_cluster
):
    settings = [
        "synth.checker=code",
        "synth.rounds=1",
        "synth.tasks_per_plan=5",
        "sandbox.timeout=2",
    ]
    _, log = await synthesise(bench, *CAST, *settings, *on_cluster)
    assert [each.rejected for each in log if each.stage == "task_check"] == list(
        PLANTED_CHECKERS.values()
    )
    (kept,) = rows(bench.folder / "run/rl.jsonl")
    assert "A0" in kept["checker"]


async def test_rubbish_yields_nothing_and_is_reported(bench, on_cluster):
    said, _ = await synthesise(bench, *CAST, "synth.writer.script=cast.py:babbler", *on_cluster)
    assert said == [
        f"round {n}: 0 of 8 tasks kept (8 unreadable); 0 of 0 dialogues kept" for n in (1, 2)
    ]
    assert rows(bench.folder / "run/rl.jsonl") == rows(bench.folder / "run/sft.jsonl") == []


async def test_a_plan_gets_more_tries_and_a_reply_that_was_cut_names_its_limit(bench, on_cluster):
    plan = json.dumps({"synthesis": "people who cancel", "evaluation": "nothing else changes"})
    cut = {"choices": [{"message": {"content": '{"act'}, "finish_reason": "length"}]}
    plans = iter(["no", "not yet", plan])
    async with provider(lambda _: next(plans, None) or web.json_response(cut)) as (url, _):
        writer = f"synth.writer={{url: '{url}', model: m}}"
        said, log = await synthesise(bench, *CAST, writer, "synth.rounds=1", *on_cluster)
    assert said == ["round 1: 0 of 8 tasks kept (8 unreadable); 0 of 0 dialogues kept"]
    assert {each.detail for each in log if each.stage == "task"} == {
        "the writer's task was cut off: raise synth.writer.max_tokens"
    }


@pytest.mark.parametrize("status", [503, 400])
async def test_a_writer_that_is_away_stops_the_command_and_wastes_no_item(
    bench, on_cluster, status
):
    async with provider(lambda body: web.Response(status=status)) as (url, _):
        with pytest.raises(RollstreamError, match=f"synth.writer answered {status}"):
            await synthesise(bench, *CAST, f"synth.writer={{url: '{url}', model: m}}", *on_cluster)
    said, _ = await synthesise(bench, *CAST, "synth.rounds=1", *on_cluster)
    assert said[0].startswith("round 1: 1 of 8 tasks kept")


def rate(plan, passed, words="x"):
    return PassRate({"plan": plan, "user_scenario": {"instructions": words}}, passed, 8)


def test_plans_whose_tasks_are_sometimes_solved_get_more_of_the_next_round():
    assert shares([], 3, 24) == [8, 8, 8]
    solved, hopeless, teaching = shares([rate(0, 8), rate(1, 0), rate(2, 3)], 3, 24)
    assert (solved, hopeless, teaching) == (2, 2, 20)


async def test_pass_rates_steer_the_next_round_and_leave_the_last_alone(bench, on_cluster):
    settings = [*CAST, "synth.plans=2", "synth.tasks_per_plan=2", *on_cluster]
    first, _ = await synthesise(bench, *settings, "synth.rounds=1")
    rates = [rate(0, 8, "too easy"), rate(1, 4, "just right")]
    both, log = await synthesise(bench, *settings, rates=rates)
    assert both[0] == first[0]
    assert [each.data["tasks"] for each in log if each.stage == "round"] == [[2, 2], [1, 3]]
    advice = [each["steering"] for each in rows(bench.folder / "asked.jsonl") if "steering" in each]
    assert advice[0]["always_solved"]["examples"][0]["user"] == "too easy"
    assert advice[1]["sometimes_solved"]["examples"][0]["user"] == "just right"


def test_an_excerpt_of_a_large_database_holds_what_its_records_name(shared):
    database = json.loads(shared("data/tau2/retail/db.json").read_text())
    for seed in "abc":
        shown = excerpt(database, seed)
        assert len(json.dumps(shown)) <= 1.5 * MAX_CHARS
        assert next(iter(shown["orders"].values()))["user_id"] in shown["users"]
