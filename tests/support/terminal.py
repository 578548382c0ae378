"""A user's terminal: commands go through bash as they are written, and exports last."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil

from tests.support.cli import alive, wait_until

# These go on until they are interrupted. Each is ready when it has said this.
SERVERS = {
    "rollstream dashboard": "is at http://",
    "rollstream up examples/online.yaml": "base_url: ",
    "rollstream run gateway": "the gateway is ready at",
    "tensorboard": "at http://",
}
# A random model earns no reward, and a few steps show that a run goes. Later pages use the
# quickstart's versions and best rollouts, so it keeps its length, and gets a reward that varies.
_SHORTENED = """
rollstream() {
    case "$1 $2" in
        "up "*online.yaml) ;;
        "up "*quickstart.yaml) set -- "$@" reward.function=lenient.py:reward ;;
        "up "*) set -- "$@" advantage.drop_no_signal=false train.steps=2 ;;
    esac
    command rollstream "$@" || { touch .failed; return 1; }
}
"""


class Terminal(ExitStack):
    def __init__(self, folder, env):
        super().__init__()
        self.folder, self.outputs = folder, []
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        self.env = os.environ | env | {"PATH": path, "PYTHONUNBUFFERED": "1"}

    def run(self, command):
        """What it said by the time that it ended, or was ready."""
        output = self.folder / f"command-{len(self.outputs)}.out"
        self.outputs.append(output)
        script = f"set -o pipefail\n{_SHORTENED}\n{command} && env -0 > .environment"
        (typed := self.folder / ".typed").write_text("What is 3 + 4?\n")
        with output.open("w") as file, typed.open() as keyboard:
            shell = subprocess.Popen(
                ["bash", "-c", script],
                cwd=self.folder,
                env=self.env,
                stdin=keyboard,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self.callback(_interrupt, shell)
        ready = next((text for start, text in SERVERS.items() if command.startswith(start)), "")
        if ready:
            wait_until(lambda: ready in output.read_text() or shell.poll() is not None)
            self.callback(_require_running, shell, output)
            _require_running(shell, output)
            return output.read_text()
        # The shell passes over a failure inside $(...).
        failed = shell.wait() or (self.folder / ".failed").exists()
        assert not failed, f"{command}\n{output.read_text()}"
        variables = (self.folder / ".environment").read_text().split("\0")[:-1]
        self.env = dict(variable.split("=", 1) for variable in variables)
        return output.read_text()

    def tracebacks(self):
        return [text for text in map(Path.read_text, self.outputs) if "Traceback" in text]


def _require_running(shell, output):
    assert shell.poll() is None, output.read_text()


def _interrupt(shell):
    if shell.poll() is None:
        started = psutil.Process(shell.pid).children(recursive=True)
        os.killpg(shell.pid, signal.SIGTERM)
        shell.wait()
        wait_until(lambda: not alive(started), 60)
