"""Reading held-out rows from a real broker: pages, comparisons, `tail` and the export."""

import asyncio
import json

import pyarrow.parquet as pq
import pytest

from rollstream.cli.records import TextRenderer
from rollstream.log.control import begin_run
from rollstream.log.held_out import write_rows
from rollstream.log.repair import repair_log
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic, create_topics
from rollstream.runs import held_out
from rollstream.runs.attach import AttachedRun, RunRef
from rollstream.runs.export.held_out import export_held_out
from rollstream.runs.tail import read_topic
from rollstream.schemas import wire
from rollstream.schemas.errors import InputError
from rollstream.schemas.records import Span
from tests.support.held_out import held_out_row, log_evaluation, measures_of
from tests.support.kafka import open_log

BASE = {"easy": [1, 1, 0], "hard": [0, 0, 0.5]}
LATER = {"easy": [1, 0, 1], "hard": [1, None, 0.75]}


@pytest.fixture
def recipe(make_recipe):
    return make_recipe(algorithm="sft", data={"eval": "held.jsonl"}, kafka={"partitions": 1})


@pytest.fixture
async def log(recipe):
    async with open_log(recipe) as opened:
        await begin_run(opened, recipe)
        yield opened


def numbers(page):
    return [each["row"] for each in page["rows"]]


async def tail(log, recipe, row=None, **options):
    entries = read_topic(AttachedRun(log, recipe), Topic.HELD_OUT, row, **options)
    return [each async for each in entries]


async def test_pages_of_a_version_of_a_row_and_of_a_comparison(log):
    await log_evaluation(log, 0, BASE)
    await log_evaluation(log, 4, LATER)
    base, later = await held_out.measured(log)
    assert (base["best"], later["best"], later["sets"]) == (False, True, {"easy": 3, "hard": 2})
    assert later["metrics"]["pass@1/hard"]["mean"] == 0.5

    worst = await held_out.rows(log, limit=3)
    assert (worst["version"], worst["total"], numbers(worst)) == (4, 6, [4, 1, 5])
    assert "KeyError" in worst["rows"][0]["replies"][0]["error"]
    assert numbers(await held_out.rows(log, "best", order="best", offset=2, limit=2)) == [3, 5]
    assert numbers(await held_out.rows(log, 0, set_name="easy", only="passed")) == [0, 1]
    assert numbers(await held_out.rows(log, 4, search="keyerror")) == [4]
    history = await held_out.row_history(log, 1)
    assert [(each["version"], each["passed"]) for each in history["rows"]] == [(0, 1), (4, 0)]

    found = await held_out.compare(log, 0, 4)
    changes = [(each["row"], each["change"]) for each in found["rows"]]
    assert changes == [(1, "broken"), (2, "fixed"), (3, "fixed"), (5, "better"), (0, "unchanged")]
    assert [found["rows"][0][side]["figures"]["reward"] for side in ("before", "after")] == [1, 0]
    assert found["all"]["difference"]["mean"] == pytest.approx(1.25 / 5)
    assert found["all"] | {"sets": None} == later["against_base"] | {"sets": None}
    assert (found["sets"]["hard"]["fixed"], found["sets"]["hard"]["broken"]) == (1, 0)
    assert numbers(await held_out.compare(log, 4, 0, set_name="hard", change="broken")) == [3]
    assert numbers(await held_out.compare(log, 0, 4, search="ANSWER 2")) == [2]
    json.dumps([base, worst, history, found], allow_nan=False)

    for question, message in [
        (held_out.rows(log, 3), "version 3 was not evaluated; these were: 0, 4"),
        (held_out.rows(log, set_name="x"), "no held-out set 'x': there are easy, hard"),
        (held_out.rows(log, limit=101), "at most 100 rows"),
        (held_out.rows(log, order="x"), "order is one of worst, best, row"),
        (held_out.row_history(log, 6), "numbered 0 to 5"),
    ]:
        with pytest.raises(InputError, match=message):
            await question


async def test_a_page_decodes_only_its_own_rows_even_ones_in_parts(log, monkeypatch):
    rows = [held_out_row(number, number / 100) for number in range(40)]
    rows[7] = held_out_row(7, -1, prompt='say "É" \\', reply="é" * 500_000)
    for version in (0, 1, 2):
        await log_evaluation(log, version, rows)
    assert numbers(await held_out.rows(log, 1, search='"é" \\')) == [7]
    decoded, decode = [], wire.decode
    monkeypatch.setattr(wire, "decode", lambda *a, **k: decoded.append(r := decode(*a, **k)) or r)
    page = await held_out.rows(log, 1, limit=2)
    assert page["rows"][0]["replies"][0]["messages"][0]["content"] == "é" * 500_000
    own = [(each.version, getattr(each, "row", None)) for each in decoded if "held" in each.type]
    assert own == [(1, None), (1, 0), (1, 7)]


async def test_versions_of_other_setups_are_refused_with_the_cause(log):
    await log_evaluation(log, 0, [0, 0], "one", {"rows": "a", "eval.samples": "1"})
    await log_evaluation(log, 2, [0, 1], "one", {"rows": "a", "eval.samples": "1"})
    await log_evaluation(log, 0, [1, 1], "two", {"rows": "a", "eval.samples": "4"})
    await log_evaluation(log, 4, [1, 1], "two", {"rows": "a", "eval.samples": "4"})
    assert [each["current"] for each in await held_out.measured(log)] == [True, False, True]
    assert [(await held_out.compare(log, 0, n))["all"]["fixed"] for n in (2, 4)] == [1, 0]
    with pytest.raises(InputError, match=r"2 and 4 cannot be compared.* another eval.samples"):
        await held_out.compare(log, 2, 4)
    await log_evaluation(log, 6, [1], "three", {"rows": "b", "eval.samples": "4"})
    with pytest.raises(InputError, match="measured on other rows"):
        await held_out.compare(log, 4, 6)


async def test_no_reader_sees_what_a_crash_left_half_done(log, recipe, tmp_path):
    await log_evaluation(log, 0, [0, 1])
    await log.write(Topic.HELD_OUT, held_out_row(0, 9).model_copy(update={"version": 2}), 1)
    orphan = measures_of([9, 9])
    await write_rows(log, orphan.rows, orphan.scores(2, {}))
    assert [each["version"] for each in await held_out.measured(log)] == [0]
    assert len(await tail(log, recipe, from_start=True)) == 2

    await log_evaluation(log, 2, [held_out_row(0, 1, reply="a\x1b[2J"), held_out_row(1, None)])
    entries = await tail(log, recipe, from_start=True)
    rewards = [(0, 0), (0, 1), (2, 1), (2, None)]
    assert [(e.record.version, e.record.figures.get("reward")) for e in entries] == rewards
    assert len(await tail(log, recipe, "test.jsonl:2", from_start=False)) == 2
    shown = [TextRenderer(None, False)(each) for each in await tail(log, recipe, from_start=False)]
    assert [each[9:].splitlines() for each in shown] == [
        [
            "held_out_row v2 row 0  test.jsonl:1  reward 1  passed",
            "  user: question 0",
            "  assistant: a\\x1b[2J",
        ],
        [
            "held_out_row v2 row 1  test.jsonl:2  left out (reward_error)",
            "  user: question 1",
            "  [reward_error: the reward raised KeyError: 'answer']",
            "  assistant: answer 1",
        ],
    ]

    ref = RunRef(log.name, recipe.kafka.bootstrap)
    for name in ("all.jsonl", "all.parquet"):
        assert await asyncio.to_thread(export_held_out, ref, tmp_path / name) == 4
    lines = list(map(json.loads, (tmp_path / "all.jsonl").read_text().splitlines()))
    assert lines == pq.read_table(tmp_path / "all.parquet").to_pylist()
    assert [(each["version"], each["reward"]) for each in lines] == rewards
    assert lines[0]["completion"] == [{"role": "assistant", "content": "answer 0"}]
    with pytest.raises(InputError, match="version 1 was not evaluated"):
        await asyncio.to_thread(export_held_out, ref, tmp_path / "one.jsonl", 1)
    assert not (tmp_path / "one.jsonl").exists()


async def test_tail_follows_evaluations_as_they_are_completed(log, recipe):
    await log_evaluation(log, 0, [0])
    run = AttachedRun(log, recipe)
    entries = read_topic(run, Topic.HELD_OUT, None, from_start=False, follow=True)
    assert (await anext(entries)).record.version == 0
    await log_evaluation(log, 2, [1])
    assert (await anext(entries)).record.version == 2
    await entries.aclose()


async def test_a_run_without_the_topic_opens_and_gains_it_on_a_resume(make_recipe, recipe):
    async with open_log(make_recipe(kafka={"partitions": 1})) as stored:
        assert not stored.partitions[Topic.HELD_OUT]
        await stored.write(Topic.CONTROL, measures_of([1, 0]).evaluation(0, "one"))
        (found,) = await held_out.measured(stored)
        assert (found["best"], found["has_replies"]) == (True, False)
        with pytest.raises(InputError, match="did not log the held-out rows of version 0"):
            await held_out.rows(stored)
        await create_topics(stored.cluster, recipe)
        async with RunLog.open(stored.name, stored.cluster) as resumed:
            await log_evaluation(resumed, 0, [1, 0])
        assert numbers(await held_out.rows(stored)) == [1, 0]


async def test_after_a_lost_tail_no_other_rows_take_the_place_of_the_lost(log, recipe):
    base = await log_evaluation(log, 0, [0, 1])
    places = {"rows": Span(partition=1, first=0, last=1)}
    places["scores"] = Span(partition=0, first=3, last=3)
    logged = base.logged.model_copy(update={"id": "lost", **places})
    await log.write(Topic.CONTROL, base.model_copy(update={"version": 2, "logged": logged}))
    assert "3 of held_out" in (await repair_log(log, recipe, {}, leads=False))[0]
    await log_evaluation(log, 4, [1, 1])
    with pytest.raises(InputError, match="the log has lost the held-out rows of version 2"):
        await held_out.rows(log, 2)
    assert [each["version"] for each in (await held_out.row_history(log, 0))["rows"]] == [0, 4]
