"""One online run, from its first conversation to the failure of its trainer."""

import json
import os
import re
import signal

import pytest

from rollstream.log.topics import Topic
from tests.support.cli import in_background, ledger, wait_until, write_task
from tests.support.gateway import assistant, user
from tests.support.online import online_run


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model):
    folder = write_task(tmp_path_factory.mktemp("online"), tiny_model)
    settings = [
        "train.groups_per_step=2",
        "train.batch_wait=2",
        "train.steps=1000",
        "run.restarts=1",
    ]
    with online_run(
        folder, *settings, "train.keep_versions=9", "gateway.admin_key=hush-hush"
    ) as run:
        yield run


def trained_in(run, group):
    return wait_until(lambda: [e for e in run.records(Topic.WEIGHTS) if group in e.groups])[0]


def test_a_conversation_that_a_gateways_death_interrupts_is_trained_whole(run):
    history, tokens = [], 0
    for turn in range(3):
        history.append(user(f"say {turn}"))
        reply = run.say(*history)
        history.append(assistant(reply.choices[0].message.content))
        tokens += reply.usage.completion_tokens
        if turn == 1:
            os.kill(run.status()["pids"]["gateway"][0], signal.SIGKILL)
            wait_until(lambda: run.served_version() is None)
            wait_until(lambda: run.served_version() is not None)
    group = run.cli("rate", "-1").split()[-1]
    event = trained_in(run, group)
    assert (event.groups, event.metrics["kept_tokens"]) == ([group], tokens)
    assert event.metrics["logprob_gap_max"] < 1e-4
    (sample,) = run.records(Topic.SAMPLES)
    assert (sample.rewards, sample.trajectories[0].parents()) == ([-1], [-1, 0, 1, 2, 3, 4])
    assert "too late" in run.cli("rate", "1", "--response", reply.id, code=2)
    assert "finite" in run.cli("rate", "nan", code=2)
    assert "user: say 2" in run.cli("tail", "turns", "--no-follow")
    (row,) = map(json.loads, run.cli("conversations", "--min-reward=-1").splitlines())
    assert row["messages"] == history


def test_a_lone_rollout_moves_the_weights_and_the_gateway_follows(run):
    event = trained_in(run, run.rate(run.say(user("say six")), 1))
    assert event.metrics["grad_norm"] > 0
    assert -1 < event.baseline.mean < 1
    wait_until(lambda: run.served_version() == event.version)
    assert "advantages   +1.00" in run.cli("explain", str(event.version))


def test_a_rollback_commits_the_old_bytes_and_training_goes_on(run):
    before = run.records(Topic.WEIGHTS)
    assert "gateway.serve=promoted" in run.cli("promote", code=2)
    run.cli("rollback")
    wait_until(lambda: run.served_version() == before[-1].version + 1)
    event = run.records(Topic.WEIGHTS)[-1]
    assert event.checksum == before[-2].checksum != before[-1].checksum
    assert "is a rollback" in run.cli("explain", str(event.version))
    assert trained_in(run, run.rate(run.say(user("say ten")), 0.5)).version == event.version + 1


def stored_bytes(run):
    return b"".join(file.read_bytes() for file in (run.folder / "run/kafka/data").glob("*/*.log*"))


@pytest.mark.slow
def test_forget_erases_a_user_from_every_topic_and_from_the_disk(run):
    async def raw_messages(log):
        found = []
        for topic in (Topic.TURNS, Topic.TRAJECTORIES, Topic.GROUPS, Topic.SAMPLES):
            async with log.reader(topic, await log.starts(topic)) as reader:
                while not reader.reached(await log.ends(topic)):
                    found += await reader.advance()
        own = [m.value for m in found if m.key.startswith(group.encode()) and m.value]
        return [value for value in own if not value.startswith(b"{")]

    group = run.rate(run.say(user("my secret"), user="ann"), 1)
    unrated, bystander = run.say(user("more secrets"), user="ann"), run.say(user("hi"), user="bob")
    version = trained_in(run, group).version
    run.say(user("secret too"), user="ann", metadata={"conversation_id": "hers"})
    assert "needs a rating" in run.cli("explain", "hers")
    values = run.on_log(raw_messages)
    assert len(values) == 4
    assert all(value in stored_bytes(run) for value in values)

    assert f"versions trained on them: {version}." in run.cli("forget", "--user", "ann")
    assert run.on_log(raw_messages) == []
    assert "secret" not in run.cli("tail", "turns", "--from-start", "--no-follow")
    wait_until(lambda: not any(value in stored_bytes(run) for value in values), 60)
    assert "no response has the id" in run.cli("rate", "1", "--response", unrated.id, code=2)
    assert "has no conversation" in run.cli("forget", "--user", "ann", code=2)

    # A trainer that starts now finds its logged batches gone, and goes on all the same.
    os.kill(run.status()["pids"]["trainer"][0], signal.SIGKILL)
    assert trained_in(run, run.rate(bystander, 0)).version == version + 1
    counts = ledger("run", cwd=run.folder)
    assert (counts["trained_twice"], counts["dropped"], counts["open"]) == (0, {"forgotten": 2}, 0)


def test_the_gateway_goes_on_serving_when_training_is_given_up(run):
    killed = set()
    while "training has stopped" not in run.output():
        for pid in set(run.status()["pids"]["trainer"]) - killed:
            os.kill(pid, signal.SIGKILL)
            killed.add(pid)
    group = run.rate(run.say(user("anybody there?")), 1)
    wait_until(lambda: group in [each.group for each in run.records(Topic.TRAJECTORIES)])


def test_no_file_but_its_own_holds_a_key(run):
    files = [run.folder / "up.out", *(run.folder / "run").rglob("*")]
    for key, allowed in ((run.key, []), ("hush-hush", ["admin.key"])):
        holders = [f.name for f in files if f.is_file() and key.encode() in f.read_bytes()]
        assert holders == allowed


@pytest.mark.slow
def test_a_second_gateway_joins_and_ends_with_the_up_whose_broker_it_uses(run):
    arguments = ["run", "gateway", "run", "gateway.port=0"]
    with in_background(*arguments, cwd=run.folder, output="second.out") as second:
        said = (run.folder / "second.out").read_text
        url = wait_until(lambda: re.search(r"ready at (\S+)", said()))[1]
        run.client.with_options(base_url=url).chat.completions.create(
            model="m", messages=[user("hi")]
        )
        run.process.terminate()
        assert second.wait(90) == 1
    assert "has ended" in said()
    assert len(said().splitlines()) < 50
