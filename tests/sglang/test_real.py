"""Whole runs through real SGLang."""

import asyncio
import json
import os
import signal

import psutil
import pytest
import torch

from rollstream.engines import Sampling
from rollstream.engines.remote import open_servers
from rollstream.log.topics import Topic
from rollstream.model.loading import assign_weights, load_model
from rollstream.schemas.conversations import Turn
from rollstream.store.run_folder import RunFolder
from rollstream.store.tensors import read_tensors
from rollstream.text.model_files import read_facts
from tests.support.cli import alive, in_background, ledger, rollstream, wait_until, write_task
from tests.support.kafka import open_log, records
from tests.support.online import online_run
from tests.support.real_sglang import KEY, real_server, require_sglang
from tests.support.sglang import ids
from tests.support.shares import ways_taken
from tests.support.tiny import write_tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

PROMPT = ids(265, 84, 82, 68, 81, 198)
TRAINING = [
    "rollout.engine=sglang",
    "staleness.run_ahead=0",
    "masker.spot_check=false",
    "rollout.temperature=0.7",
    "rollout.top_p=0.9",
    "advantage.drop_no_signal=false",
    "train.lr=1e-3",
    "train.steps=1000",
    "train.keep_versions=1000",
]


def scores(model, event, tokens, temperature=1.0):
    """By transformers, under that version: at each place, the next token's distribution."""
    loaded = load_model(model, torch.device("cpu"), torch.float32)
    if event:
        assign_weights(loaded, read_tensors(event.uri, event.checksum))
    with torch.no_grad():
        return (loaded(torch.tensor([tokens])).logits[0] / temperature).log_softmax(-1)


def with_tokens(reply):
    """Each segment, with all tokens up to its end."""
    tokens = PROMPT.tolist()
    return [(each, tokens := tokens + each.tokens.tolist()) for each in reply.segments]


async def sample_beside(recipe, model):
    """A reply that spans an update, a greedy one after it, and the log by then."""
    async with (
        open_log(recipe) as log,
        open_servers(recipe, read_facts(model), log) as engine,
        asyncio.timeout(300),
    ):
        spanning = None
        while spanning is None or len(spanning.segments) < 2:
            spanning = await engine.generate(PROMPT, Sampling(400, 0.8, top_k=5), lambda _: False)
        greedy = await engine.generate(PROMPT, Sampling(12, temperature=0))
        return (
            spanning,
            greedy,
            await records(log, Topic.WEIGHTS),
            await records(log, Topic.SAMPLES),
            await records(log, Topic.METRICS),
        )


def test_a_run_trains_through_a_server_that_it_starts_and_restarts(
    tmp_path, chat_model, on_cluster
):
    require_sglang()
    task = write_task(tmp_path, chat_model)
    said = (task / "up.out").read_text

    def steps():
        assert up.poll() is None, said()
        return said().count("/1000 ")

    settings = [*TRAINING, "sglang.args=--context-length 1024", *on_cluster]
    with in_background("up", "tiny.yaml", *settings, cwd=task) as up:
        wait_until(lambda: steps() >= 3, seconds=400)
        recipe = RunFolder(task / "run").recipe()
        spanning, greedy, events, samples, metrics = asyncio.run(sample_beside(recipe, chat_model))
        assert ways_taken(metrics)[:4] == [False, True, True, True]

        family = alive(psutil.Process(up.pid).children(recursive=True))
        sockets = [c for p in family for c in p.net_connections() if c.status == "LISTEN"]
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
        (server,) = [each for each in family if "sglang.launch_server" in each.cmdline()]
        assert server.cmdline()[-2:] == ["--context-length", "1024"]
        os.kill(server.pid, signal.SIGKILL)
        wait_until(lambda: "restarting it" in said())
        before = steps()
        wait_until(lambda: steps() >= before + 3, seconds=400)
        family += psutil.Process(up.pid).children(recursive=True)
        up.send_signal(signal.SIGINT)
        assert up.wait(60) == 130
    wait_until(lambda: not alive(family), seconds=10)

    versions = {event.version: event for event in events}
    assert len({event.checksum for event in events}) >= 3
    gaps = []
    for sample in samples:
        segments = [s for each in sample.trajectories for s in each.segments if s.sampled]
        assert {each.version for each in segments} == {sample.scored_version}
        sampled = torch.cat([torch.tensor(each.logprobs) for each in segments])
        gaps.append(float((sampled - torch.tensor(sample.scored_logprobs)).abs().max()))
    print(f"{len(events)} versions; the largest gap to the masker is {max(gaps):.2g}")
    assert max(gaps) < 1e-4

    def gap(segment, tokens, version):
        rows = scores(chat_model, versions.get(version), tokens, 0.8)[-len(segment.tokens) - 1 : -1]
        expected = rows[range(len(rows)), segment.tokens.tolist()]
        return float((expected - torch.tensor(segment.logprobs)).abs().max())

    for segment, tokens in with_tokens(spanning):
        own, older = (gap(segment, tokens, segment.version - back) for back in (0, 1))
        print(f"version {segment.version}: gap {own:.2g}, and {older:.2g} to the one before")
        assert own < 1e-4
        assert older > 10 * own
    for segment, tokens in with_tokens(greedy):
        assert segment.version >= 3
        best = scores(chat_model, versions[segment.version], tokens).argmax(-1)
        assert best[-len(segment.tokens) - 1 : -1].tolist() == segment.tokens.tolist()

    counts = ledger("run", cwd=task)
    assert (counts["trained"], counts["trained_twice"]) == (4 * counts["version"], 0)
    assert counts["dropped"] == {}


def test_an_online_gateway_serves_from_a_running_server_and_a_wrong_one_is_refused(
    tmp_path, chat_model
):
    task = write_task(tmp_path, chat_model)
    hello = {"role": "user", "content": "hello"}
    with real_server(chat_model, tmp_path) as url:
        attached = ["rollout.engine=sglang", f"sglang.urls={url}", "rollout.max_new_tokens=64"]
        env = {"SGLANG_ADMIN_API_KEY": KEY}
        deeper = write_tiny_model(tmp_path / "deeper", num_hidden_layers=3)
        for number, (settings, key, words) in enumerate(
            [([f"model.path={deeper}"], KEY, "has another model"), ([], "wrong", "refused the key")]
        ):
            arguments = ["up", "tiny.yaml", *attached, *settings, f"run.dir=refused-{number}"]
            result = rollstream(*arguments, cwd=task, code=2, env={"SGLANG_ADMIN_API_KEY": key})
            assert f"{url} {words}" in result.stderr

        with online_run(task, *attached, "train.groups_per_step=2", env=env) as run:
            schema = {"name": "a", "schema": {"enum": [{"sum": 4}, {"sum": 5}]}}
            shaped = run.say(hello, response_format={"type": "json_schema", "json_schema": schema})
            assert json.loads(shaped.choices[0].message.content) in schema["schema"]["enum"]
            chunks = list(run.say(hello, stream=True, max_tokens=8))
            assert chunks[-1].choices[0].finish_reason in ("stop", "length")
            for reward in (0, 1, 0, 1):
                run.rate(run.say(hello), reward)
            wait_until(lambda: run.served_version() == 2)
            run.say(hello)
            last = [each for each in run.records(Topic.TURNS) if isinstance(each, Turn)][-1]
            assert {each.version for each in last.segments if each.sampled} == {2}
