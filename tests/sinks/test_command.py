import signal
import socket

import psutil
import pytest

from rollstream.cli.commands.monitor import sinks
from rollstream.log.ports import free_ports
from rollstream.runs.attach import RunRef
from rollstream.schemas.errors import InputError
from tests.support.cli import in_background, rollstream, wait_until
from tests.support.sink_readers import scrape, tensorboard_curves, wandb_curves, wandb_records


async def test_every_point_is_sent_once_across_a_kill_and_a_restart(run, tmp_path):
    (port,) = free_ports(1)
    run.set_sinks(tensorboard=True, wandb={"project": "test", "mode": "offline"})
    await run.write("group", rollouts=6, reward=1)
    await run.write("group", rollouts=2, reward=0)
    await run.write("step", version=1, loss=4)

    with in_background("sinks", run.path, f"sinks.prometheus.port={port}", cwd=tmp_path) as live:
        wait_until(lambda: (tmp_path / "up.out").read_text().count("sending metrics") == 3, 60)
        await run.write("evaluation", version=0, **{"pass@4": 0.5})
        await run.write("group", rollouts=2, reward=1)
        key = (run.path / "sinks/prometheus.key").read_text().strip()
        assert wait_until(lambda: scrape(port, key).get(("rollstream_eval", "pass@4")), 30) == 0.5
        assert scrape(port, key)["rollstream_rollout", "reward"] == 0.75
        assert scrape(port, key)["rollstream_rollout", "version"] == 1
        assert scrape(port, key)["rollstream_train", "version"] == 1
        assert scrape(port, "") == scrape(port, key[:-1]) == {}
        process = psutil.Process(live.pid)
        listening = [c.laddr for c in process.net_connections() if c.status == "LISTEN"]
        assert listening == [("127.0.0.1", port)]
        (core,) = process.children()
        assert "--no-observability" in core.cmdline()
        wait_until(lambda: "eval/pass@4" in tensorboard_curves(run.path), 30)
        core.kill()
    (events,) = run.path.glob("sinks/tensorboard/*/events*")
    events.write_bytes(events.read_bytes() + b"half a record")

    await run.write("group", rollouts=2, reward=0)
    await run.write("step", version=2, loss=3)
    await run.stop()
    assert "wandb: sent 3 new" in rollstream("sinks", run.path, cwd=tmp_path).stdout
    await run.write("step", version=3, loss=2)
    assert "wandb: sent 1 new" in rollstream("sinks", run.path, cwd=tmp_path).stdout

    expected = {
        "train/loss": [(1, 4), (2, 3), (3, 2)],
        "rollout/reward": [(1, 0.75), (2, 0.5)],
        "rollout/count": [(1, 8), (2, 4)],
        "train/dropped": [(1, 0), (2, 0), (3, 0)],
        "eval/pass@4": [(0, 0.5)],
    }
    assert tensorboard_curves(run.path) == expected
    assert wandb_curves(run.path) == expected
    records = list(wandb_records(run.path))
    assert len({each.run.run_id for each in records if each.HasField("run")}) == 1
    assert any(each.metric.step_metric == "version" for each in records)


async def test_a_missing_library_and_a_taken_port_leave_the_other_sink_working(run, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['wandb'] = None")
    await run.write("step", version=1, loss=4)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        run.set_sinks(tensorboard=True, wandb={"project": "test"}, prometheus={"port": port})
        env, out = {"PYTHONPATH": str(tmp_path)}, tmp_path / "up.out"
        with in_background("sinks", run.path, cwd=tmp_path, env=env) as live:
            wait_until(lambda: out.read_text().count("warning: ") == 2, 60)
            await run.write("step", version=2, loss=3)
            live.send_signal(signal.SIGTERM)
            assert live.wait(30) == 1
    assert out.read_text().count("warning: ") == 2
    assert "pip install 'rollstream[wandb]'" in out.read_text()
    assert f"cannot listen on 127.0.0.1:{port}" in out.read_text()
    assert tensorboard_curves(run.path)["train/loss"] == [(1, 4), (2, 3)]


@pytest.mark.slow
async def test_a_run_is_found_by_name_and_a_deleted_event_file_is_written_again(run, tmp_path):
    await run.write("step", version=1, loss=4)
    await run.stop()
    words = ["sinks", run.log.name, "--bootstrap", run.log.cluster.bootstrap]
    folder = tmp_path / "runs" / run.log.name
    said = rollstream(*words, "sinks.tensorboard=true", "sinks.prometheus.port=1", cwd=tmp_path)
    assert "nothing to serve" in said.stdout
    next(folder.glob("sinks/tensorboard/*/events*")).unlink()
    rollstream(*words, "sinks.tensorboard=true", cwd=tmp_path)
    assert tensorboard_curves(folder) == {"train/loss": [(1, 4)], "train/dropped": [(1, 0)]}


@pytest.mark.slow
async def test_a_wandb_that_is_disabled_is_not_said_to_have_been_sent_to(run, tmp_path):
    await run.write("step", version=1, loss=4)
    await run.stop()
    words, env = ["sinks", run.path, "sinks.wandb.project=test"], {"WANDB_MODE": "disabled"}
    assert "WANDB_MODE is disabled" in rollstream(*words, cwd=tmp_path, env=env, code=1).stdout


async def test_bad_input_is_refused(run, tmp_path):
    with pytest.raises(InputError, match=r"only keys of sinks can be set here, not 'train\.lr'"):
        sinks(RunRef(str(run.path)), ["train.lr=1"])
    assert "no sink is set" in rollstream("sinks", run.path, cwd=tmp_path, code=2).stderr
