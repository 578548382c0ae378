import asyncio
import json
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import pyarrow.parquet as pq
import pytest

from rollstream.cli.commands.results import export as command
from rollstream.cli.named_run import named_run
from rollstream.log.control import begin_run
from rollstream.log.ledger import read_ledger
from rollstream.log.topics import Topic
from rollstream.runs.attach import RunRef
from rollstream.runs.export import tables
from rollstream.runs.export import trajectories as table
from rollstream.runs.export.trajectories import GroupOutcome, GroupOutcomes
from rollstream.runs.group_search import group_row
from rollstream.runs.index import GroupIndex
from rollstream.schemas.errors import InputError
from rollstream.schemas.records import DispatcherState, Drop, Erasure, Task, Ticket
from rollstream.schemas.rollouts import Reward, Segment
from rollstream.text.decoding import Decoder
from tests.support.kafka import open_log
from tests.support.records import entry, recipe, trajectory, weights
from tests.support.tiny import END

OPEN = GroupOutcome("open", "", 0, "{}", "", "")


def ticket(number, row):
    return Ticket(
        group=f"ticket-{number}",
        number=number,
        task=Task(row=row, source=f"rows.jsonl:{number + 1}"),
        group_size=2,
        min_version=0,
        deadline=1,
        trajectories_offset=0,
        dispatcher=DispatcherState(clock=0, open=[], weights_offset=0, drops_offsets=[0]),
    )


def load(path, **options):
    import datasets

    read = datasets.Dataset.from_json if path.suffix == ".jsonl" else datasets.Dataset.from_parquet
    return read(str(path), cache_dir=str(path.parent / "cache"), **options)


@pytest.fixture
def exporter(make_recipe, tmp_path, monkeypatch):
    """Logs a run with these records, and returns the command for it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("logging.disable", lambda: None)
    recipe = make_recipe()

    async def write(records):
        async with open_log(recipe) as log:
            await begin_run(log, recipe)
            for topic, each in records.items():
                for record in each:
                    await log.write(topic, record)

    def export(name, version=None):
        ref = named_run(recipe.run.name, recipe.kafka.bootstrap)
        command(ref, Path(name), version, False, True)

    def logged(records):
        asyncio.run(write(records))
        return export

    return logged


def test_both_formats_hold_every_rollout_with_what_became_of_it(exporter, tmp_path, capsys):
    branched = [
        Segment(tokens=[2, 7, 3]),
        Segment(tokens=[15], logprobs=[-2.0], version=0),
        Segment(tokens=[8], logprobs=[-0.5], version=0, parent=0),
        Segment(tokens=[9, END], logprobs=[-1.0, -0.25], version=1),
    ]
    records = {
        Topic.TASKS: [ticket(0, {"prompt": "é", "answer": 2}), ticket(1, {"answer": "two"})],
        Topic.TRAJECTORIES: [
            trajectory("ticket-0", 0, 0.5, segments=branched, reward_parts={"right": 0.5}),
            *(trajectory("ticket-0", 1, 0.0) for _ in range(2)),
            *(trajectory("ticket-1", number) for number in range(2)),
            trajectory("outside", reward=None),
            Reward(group="outside", rollout="outside-0", reward=3.0),
            trajectory("erased"),
            trajectory("looped", reward=0.0, unscored=True),
        ],
        Topic.WEIGHTS: [weights(2, ["ticket-0"])],
        Topic.DROPS: [
            Drop(group="ticket-0", stage="dispatcher", reason="expired"),
            Drop(group="ticket-1", stage="grouper", reason="no_signal"),
            Drop(group="outside", scope="rollout", stage="grouper", reason="reward_error"),
        ],
        Topic.CONTROL: [Erasure(groups=["erased"])],
    }
    export = exporter(records)
    export("out/rows.jsonl")
    assert "wrote 5 rollouts" in capsys.readouterr().out
    export("out/rows.parquet")
    lines, table = (load(tmp_path / "out" / name) for name in ("rows.jsonl", "rows.parquet"))
    assert lines.features == table.features
    rows = {row["rollout"]: row for row in table}
    assert rows == {row["rollout"]: row for row in lines}
    ends = ("reward", "outcome", "drop_reason", "trained_version")
    assert {name: tuple(map(row.get, ends)) for name, row in rows.items()} == {
        "ticket-0-0": (0.5, "trained", "", 2),
        "ticket-0-1": (0.0, "trained", "", 2),
        "ticket-1-0": (1.0, "dropped", "no_signal", 0),
        "ticket-1-1": (1.0, "dropped", "no_signal", 0),
        "outside-0": (3.0, "open", "", 0),
    }
    first = rows["ticket-0-0"]
    assert json.loads(first["task"]) == {"prompt": "é", "answer": 2}
    assert json.loads(first["reward_parts"]) == {"right": 0.5}
    assert (first["task_source"], first["versions"]) == ("rows.jsonl:1", [0, 1])
    assert (first["prompt"], first["completion"]) == ("<user>1<assistant>", "23<end>")
    assert [each["parent"] for each in first["segments"]] == [-1, 0, 0, 2]
    last = first["segments"][-1]
    assert (last["tokens"], last["logprobs"], last["text"]) == ([9, END], [-1.0, -0.25], "3<end>")


def test_jsonl_loads_when_later_rows_fill_what_the_first_left_empty(tmp_path, tiny_model):
    decoder, path = Decoder(tiny_model), tmp_path / "rows.jsonl"
    full = trajectory(reward=0.5, finish="stop", masked=True, reward_parts={"a": 1})
    with tables.new_table(path, table.SCHEMA, table.size_of) as write:
        for _ in range(50):
            write(table.row_of(trajectory(reward=1), OPEN, decoder))
        write(table.row_of(full, GroupOutcome("dropped", "stale", 0, "{}", "a:1", "a"), decoder))
    assert load(path, chunksize=2000)[50]["drop_reason"] == "stale"


def test_parquet_is_written_as_the_rows_come(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(tables, "_ROW_GROUP_TOKENS", 10)
    with tables.new_table(tmp_path / "rows.parquet", table.SCHEMA, table.size_of) as write:
        for number in range(5):
            write(table.row_of(trajectory(number=number), OPEN, Decoder(tiny_model)))
    written = pq.read_metadata(tmp_path / "rows.parquet")
    assert (written.num_rows, written.num_row_groups) == (5, 3)


def test_a_refusal_says_why_and_leaves_no_file(exporter, tmp_path):
    export = exporter({})
    Path("mine.jsonl").write_text("mine")
    for message, arguments in {
        "exists already": ["mine.jsonl"],
        ".jsonl or .parquet": ["rows.csv"],
        "takes neither": ["rows.jsonl", 1],
        "no finished rollout": ["rows.parquet"],
    }.items():
        with pytest.raises(InputError, match=message):
            export(*arguments)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["mine"]


def test_a_files_name_without_the_flag_does_not_become_a_models_folder(tmp_path):
    with pytest.raises(InputError, match="add --trajectories"):
        command(RunRef("run"), tmp_path / "rows.jsonl", None, False)


async def test_the_ledger_the_dashboard_and_the_export_agree_on_each_ending(log):
    endings = [
        Drop(group="late", stage="masker", reason="stale"),
        weights(1, ["late", "early", "twice"]),
        weights(2, ["twice"]),
        Drop(group="early", stage="masker", reason="stale"),
        Drop(group="lost", scope="rollout", stage="grouper", reason="reward_error"),
        Drop(group="lost", stage="grouper", reason="no_signal"),
        Drop(group="lost", stage="masker", reason="stale"),
    ]
    with closing(GroupIndex.for_log(log, recipe())) as index, GroupOutcomes.open() as outcomes:
        for record in endings:
            topic = Topic.DROPS if isinstance(record, Drop) else Topic.WEIGHTS
            await log.write(topic, record)
            index.add(topic, entry(record))
        await outcomes.read(log)
        for name in ("late", "early", "twice"):
            shown = await index.ask(group_row, name)
            assert (shown["outcome"], "", shown["trained_in"]) == outcomes.of(name)[:3]
            assert outcomes.of(name)[:3] == ("trained", "", 1)
        shown = await index.ask(group_row, "lost")
        assert shown["outcome"] == outcomes.of("lost").drop_reason == "no_signal"
    ledger = await read_ledger(log)
    assert (ledger.trained, ledger.dropped) == (3, {"no_signal": 1})


def test_a_failure_half_way_leaves_no_file(exporter, tmp_path, monkeypatch):
    export = exporter({Topic.TRAJECTORIES: [trajectory(number=n) for n in range(2)]})
    monkeypatch.setattr(GroupOutcomes, "of", Mock(side_effect=[OPEN, OSError("no space")]))
    with pytest.raises(OSError, match="no space"):
        export("rows.jsonl")
    assert not any(tmp_path.iterdir())
