"""`rollstream.train` and `rollstream.start`, with a real broker and real roles."""

import asyncio
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

import rollstream
from rollstream.store.run_folder import RunFolder
from tests.support.cli import alive, wait_until

ROWS = [{"prompt": f"say {word}"} for word in ("one", "two", "six", "ten")]


@pytest.fixture
def recipe(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scale = 6

    def reward(task, transcript):
        return sum(map(str.isdigit, transcript[-1]["content"])) / scale

    return {
        "model": {"path": tiny_model, "device": "cpu"},
        "data": {"train": ROWS},
        "reward": {"function": reward},
        "rollout": {"max_new_tokens": 6},
        "train": {"steps": 2, "lr": 3e-3, "groups_per_step": 2},
    }


async def test_it_trains_inside_an_event_loop_and_the_same_call_changes_nothing(recipe, on_cluster):
    assert asyncio.get_running_loop()
    handler, events = signal.getsignal(signal.SIGINT), []
    run = rollstream.train(recipe, on_cluster, on_event=events.append)
    steps = [event for event in events if event.kind == "step"]
    assert [step.values["version"] for step in steps] == [1, 2]
    assert 0 < steps[0].values["reward"] < 1 and "step 1/2" in str(steps[0])
    assert {event.role for event in events if event.kind == "ready"} >= {"trainer", "rollout"}
    assert run.version == 2 and signal.getsignal(signal.SIGINT) is handler

    events.clear()
    rollstream.train(recipe, [*on_cluster, "train.lr=1"], on_event=events.append)
    assert "step" not in {event.kind for event in events}
    (warning,) = (event.message for event in events if event.kind == "warning")
    assert warning.endswith("trained with other settings: train.lr")


@pytest.mark.integration
def test_what_the_checks_refuse_is_raised_by_start(recipe):
    recipe["reward"]["function"] = lambda reply: 1
    with pytest.raises(rollstream.InputError, match=r"test_training.py:\d+: a reward takes \(task"):
        rollstream.start(recipe)


@pytest.mark.integration
def test_a_run_that_another_program_stops_does_not_pass_for_finished(recipe):
    def terminate(event):
        for child in psutil.Process().children():
            with suppress(psutil.Error):
                if "rollstream.runtime.up_process" in child.cmdline():
                    child.terminate()

    with pytest.raises(rollstream.RollstreamError, match="a signal has stopped the run"):
        rollstream.train(recipe, on_event=terminate)


@pytest.mark.slow
def test_leaving_the_block_stops_it_and_the_next_call_goes_on(recipe):
    before = set(psutil.Process().children(recursive=True))
    with rollstream.start(recipe, {"train.steps": 10_000}, on_event=None) as run:
        run.wait_for(version=2)
        own = set(psutil.Process().children(recursive=True)) - before
        with pytest.raises(rollstream.InputError, match="already up"):
            rollstream.train(recipe)
        with pytest.raises(TimeoutError):
            run.wait(timeout=0.01)
    assert len(own) > 5 and not alive(own)
    reached, events = run.version, []
    again = rollstream.train(recipe, {"train.steps": reached + 1}, on_event=events.append)
    assert [e.values["version"] for e in events if e.kind == "step"] == [reached + 1]
    assert again.folder == run.folder and run.version == reached + 1

    with pytest.raises(rollstream.InputError, match="pass fresh=True to start over"):
        rollstream.train(recipe, {"run": {"dir": run.folder, "seed": 1}})
    untrained, trained = (run.chat("say one", version=v, temperature=0) for v in (0, None))
    other = {"run": {"dir": run.folder, "seed": 1}, "train": {"steps": reached + 1, "lr": 1e-12}}
    anew = rollstream.train(recipe, other, fresh=True)
    assert anew.version == reached + 1
    assert run.chat("say one", temperature=0) == untrained != trained


@pytest.mark.slow
def test_a_failure_of_the_run_or_of_the_listener_is_raised(recipe, on_cluster):
    def enough(event):
        if event.kind == "step":
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        rollstream.train(recipe, [*on_cluster, "train.steps=10000"], on_event=enough)
    recipe["reward"]["function"] = lambda task, transcript: task["absent"]
    with pytest.raises(rollstream.RollstreamError, match=r"KeyError: 'absent' at .*test_training"):
        rollstream.train(recipe, [*on_cluster, "train.steps=10000", "run.patience=2"])


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_script(task, number):
    script = "import rollstream; rollstream.train('tiny.yaml', ['train.steps=10000'])"
    with (task / "out").open("w") as out:
        python = subprocess.Popen([sys.executable, "-c", script], cwd=task, stdout=out)
    wait_until(lambda: "step " in (task / "out").read_text())
    assert (task / "out").stat().st_mode & 0o077 == 0  # it has the dashboard's token
    own = psutil.Process(python.pid).children(recursive=True)
    python.send_signal(number)
    python.wait()
    if number == signal.SIGINT:
        assert not RunFolder(task / "runs/tiny").is_up()
    wait_until(lambda: not alive(own), 60)


@pytest.mark.integration
def test_a_single_role_and_the_installer_raise_what_their_commands_print(task):
    with pytest.raises(rollstream.InputError, match="the gateway role has no work in a recipe"):
        rollstream.run_role("gateway", task / "tiny.yaml", {"train.steps": 1})
    with pytest.raises(rollstream.InputError, match="is no virtual environment"):
        rollstream.install_sglang(task)
