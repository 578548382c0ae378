import json
import re
import shutil
import subprocess
import sys

import pytest

from rollstream.cli import arguments, main
from rollstream.log.control import begin_run
from rollstream.log.ports import free_ports
from rollstream.log.topics import Topic
from rollstream.schemas.records import Drop
from rollstream.schemas.rollouts import Sample, Segment
from tests.support.cli import rollstream, write_task
from tests.support.kafka import send_raw
from tests.support.records import trajectory
from tests.support.tiny import ALPHABET, CONTEXT, SPECIALS

pytestmark = pytest.mark.integration


@pytest.fixture
def task(tmp_path, tiny_model):
    return write_task(tmp_path, tiny_model)


def ids(text):
    return [len(SPECIALS) + ALPHABET.index(character) for character in text]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["up", "tiny.yaml", "train.step=3"], "train.steps"),
        (["up", "nowhere.yaml"], "nowhere.yaml"),
        (["up", "tiny.yaml", "data.train=./gone.jsonl"], "gone.jsonl"),
        (["up", "tiny.yaml", "data.fields=[answer]"], "tasks.jsonl:1"),
        (["up", "tiny.yaml", "reward.function=reward.py:rewards"], "rewards"),
        (["up", "tiny.yaml", "rollout.group_size=1"], "group_size"),
        (["up", "tiny.yaml", "staleness.max_lag=1"], "below run_ahead"),
        (["up", "tiny.yaml", "run.dir=tiny.yaml/run"], "cannot create"),
        (["check", "tiny.yaml", "model.device=cuda:99"], "model.device"),
        (["run", "grouper", "tiny.yaml"], "kafka.bootstrap"),
        (["tail", "nowhere", "weights"], "nowhere is not a run's folder"),
        (["ledger", "name", "--bootstrap", "no port"], "HOST:PORT"),
        (["export", "run", "."], "exists already"),
    ],
)
def test_bad_input_gets_one_message_and_starts_nothing(task, arguments, words):
    (message,) = rollstream(*arguments, cwd=task, code=2).stderr.splitlines()
    assert message.startswith("error: ")
    assert words in message
    assert not (task / "runs").exists()


@pytest.mark.slow
def test_a_model_without_a_chat_template_gets_a_plain_one(task, tiny_model):
    shutil.copytree(tiny_model, task / "base", ignore=shutil.ignore_patterns("*.jinja"))
    result = rollstream("check", "tiny.yaml", "model.path=base", cwd=task)
    assert "has no chat template" in result.stderr
    assert "say one" in result.stdout


def test_an_unreachable_broker_is_named(task):
    address = f"127.0.0.1:{free_ports(1)[0]}"
    overrides = [f"kafka.bootstrap={address}", "kafka.timeout=1"]
    for command in (["up"], ["run", "grouper"]):
        result = rollstream(*command, "tiny.yaml", *overrides, cwd=task, code=1)
        assert result.stderr == f"error: no Kafka broker answered at {address} within 1 s\n"


def test_an_unreachable_hub_is_named(task):
    env = {"HF_ENDPOINT": f"http://127.0.0.1:{free_ports(1)[0]}", "HF_HOME": str(task / "hub")}
    result = rollstream("up", "tiny.yaml", "model.path=some/model", cwd=task, code=2, env=env)
    (message,) = result.stderr.splitlines()
    assert env["HF_ENDPOINT"] in message


def test_native_windows_gets_one_message(monkeypatch, capsys):
    monkeypatch.setattr(sys, "platform", "win32")
    assert main.run_command(["up", "recipe.yaml"]) == 2
    assert "use WSL2" in capsys.readouterr().err


def test_the_parser_knows_every_topic():
    assert list(Topic) == arguments.TOPICS


def test_light_commands_and_roles_import_no_torch():
    modules = ["cli.main", "cli.commands.watch"]
    modules += ["cli.commands.starting", "cli.commands.role"]
    modules += [
        "consumers.grouper.grouper",
        "consumers.masker.masker",
        "producers.dispatcher.dispatcher",
    ]
    imports = "".join(f"import rollstream.{module}\n" for module in modules)
    script = f"import sys\n{imports}sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_check_prints_the_plan_and_starts_nothing(task):
    result = rollstream("check", "tiny.yaml", "staleness.max_lag=3", cwd=task)
    for words in ("4 tasks", "12 tickets", "binary_kl is above 2", "<user>say one<end>"):
        assert words in result.stdout
    assert "cpu, in float32" in result.stdout
    assert "below twice run_ahead" in result.stderr
    assert not (task / "runs").exists()


def test_check_finds_a_prompt_that_fills_the_context(task):
    with (task / "tasks.jsonl").open("a") as file:
        print(json.dumps({"prompt": "a" * CONTEXT}), file=file)
    assert "tasks.jsonl:5" in rollstream("check", "tiny.yaml", cwd=task, code=2).stderr


def test_try_stops_at_a_breakpoint_and_has_no_child_process(task):
    (task / "reward.py").write_text(
        "import itertools, psutil\n"
        "calls = itertools.count()\n"
        "def reward(task, transcript):\n"
        "    call, children = next(calls), psutil.Process().children()\n"
        "    if call == 0:\n"
        "        breakpoint()\n"
        "    return call == 0\n"
    )
    debugger = "print('children:', children)\ncontinue\n"
    output = rollstream("try", "tiny.yaml", "--groups", "2", cwd=task, stdin=debugger).stdout
    assert "children: []" in output
    assert len(re.findall(r"^ +[01]\.00  ", output, re.MULTILINE)) == 16
    assert "mean reward 0.06; 1 of 2 groups have signal (50%)" in output


@pytest.mark.slow
def test_quitting_the_debugger_ends_try(task):
    (task / "reward.py").write_text("def reward(task, transcript):\n    breakpoint()\n    pass\n")
    result = rollstream("try", "tiny.yaml", cwd=task, stdin="quit\ny\n", code=130)
    assert result.stdout.count("(Pdb)") == 1


@pytest.mark.slow
def test_try_reports_a_reward_that_returns_nan(task):
    (task / "reward.py").write_text("def reward(task, transcript):\n    return float('nan')\n")
    (message,) = rollstream("try", "tiny.yaml", cwd=task, code=2).stderr.splitlines()
    assert "nan" in message.lower()
    assert "reward.py" in message


async def test_tail_shows_text_versions_and_masks_of_one_group(log, make_recipe, tmp_path):
    await begin_run(log, make_recipe())
    segments = [
        Segment(tokens=ids("ask")),
        Segment(tokens=ids("abc"), logprobs=[-1] * 3, version=3),
        Segment(tokens=ids("de"), logprobs=[-1] * 2, version=4),
    ]
    keep = [True, False, False, True, False]
    for name in ("wanted", "other"):
        rollouts = [trajectory(name, segments=segments)]
        sample = Sample(group=name, trajectories=rollouts, advantages=[1.0], keep=keep)
        await log.write(Topic.SAMPLES, sample)
    where = ["--bootstrap", log.cluster.bootstrap, "--no-follow", "--group", "wanted"]
    lines = rollstream("tail", log.name, "samples", *where, cwd=tmp_path).stdout.splitlines()
    assert "sample wanted  mean reward 1.00  3 of 5 tokens" in lines[0]
    assert lines[1:] == [
        "  prompt: ask",
        "  wanted-0  reward 1  advantage +1.00",
        "    v3: a⟦bc⟧",
        "    v4: d⟦e⟧",
    ]


async def test_tail_gives_a_lone_rollout_no_advantage(log, make_recipe, tmp_path):
    await begin_run(log, make_recipe())
    lone = Sample(group="g", trajectories=[trajectory(size=1)], advantages=[0.0], keep=[True] * 2)
    await log.write(Topic.SAMPLES, lone)
    where = ["--bootstrap", log.cluster.bootstrap, "--no-follow"]
    text = rollstream("tail", log.name, "samples", *where, cwd=tmp_path).stdout
    assert "  g-0  reward 1  advantage left to the trainer" in text.splitlines()


async def test_tail_shows_the_last_records_with_escape_codes_as_text(log, make_recipe, tmp_path):
    await begin_run(log, make_recipe())
    for number in range(30):
        drop = Drop(group=f"g{number}", stage="grouper", reason="late", detail="\x1b[2J\x9b\n")
        await log.write(Topic.DROPS, drop)
    await send_raw(log, Topic.DROPS, b"\x1b[2J", key=b"\x1b[2J")
    command = ["tail", log.name, "drops", "--bootstrap", log.cluster.bootstrap, "--no-follow"]
    text = rollstream(*command, cwd=tmp_path).stdout
    as_json = rollstream(*command, "--json", cwd=tmp_path).stdout
    assert (text + as_json).replace("\n", "").isprintable()
    assert len(text.splitlines()) == 10
    records = [json.loads(line) for line in as_json.splitlines()]
    assert [each.get("group") for each in records] == [*(f"g{n}" for n in range(21, 30)), None]
    assert (records[0]["detail"], records[-1]["type"]) == ("\x1b[2J\x9b\n", "unreadable")


def test_a_near_miss_is_told_what_there_is(task):
    for name in ("runs/first/recipe.json", "mine/recipe.yaml"):
        (task / name).parent.mkdir(parents=True)
        (task / name).write_text("{}")

    def error(*arguments):
        return rollstream(*arguments, cwd=task, code=2).stderr

    assert "it does not exist. The runs here: runs/first" in error("status", "runs/frist")
    assert "did you mean mine/recipe.yaml?" in error("up", "mine")
    assert "as in train.steps=3" in error("up", "tiny.yaml", "--steps=3")
