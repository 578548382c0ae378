import os
import subprocess
import sys

import pytest

from tests.support.cli import wait_until
from tests.support.sink_readers import tensorboard_curves


@pytest.mark.slow
async def test_watch_starts_the_sinks(run, tmp_path):
    run.set_sinks(tensorboard=True)
    await run.write("step", version=1, loss=4)
    command = [sys.executable, "-m", "rollstream.cli.compose", "watch"]
    env, out = os.environ | {"ROLLSTREAM_CURRENT_RUN": str(run.path)}, tmp_path / "out"
    with out.open("w") as file, subprocess.Popen(command, env=env, stdout=file) as watch:
        try:
            wait_until(lambda: "sending metrics to tensorboard" in out.read_text(), 60)
            await run.write("step", version=2, loss=3)
        finally:
            watch.terminate()
    assert "warning" not in out.read_text()
    expected = {"train/loss": [(1, 4), (2, 3)], "train/dropped": [(1, 0), (2, 0)]}
    assert tensorboard_curves(run.path) == expected
