"""A tiny random model under `up`, so that only the system around the model is measured."""

import json
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness import ROLLSTREAM
from tests.support.cli import write_task
from tests.support.tiny import write_tiny_model

_ENDLESS = ["run.dir=run", "train.steps=1000000", "train.lr=1e-5", "advantage.drop_no_signal=false"]


class TinyRun:
    def __init__(self, scratch: Path, process: subprocess.Popen[bytes]) -> None:
        self.folder = scratch / "run"
        self.output = scratch / "up.out"
        self._process = process

    def version(self) -> int:
        """The last that `up` has printed."""
        with self.output.open("rb") as file:
            file.seek(max(0, self.output.stat().st_size - 4096))
            _, found, rest = file.read().rpartition(b"] step ")
        return int(rest.partition(b"/")[0]) if found and b"/" in rest else 0

    def pids(self) -> dict[str, list[int]]:
        pids = json.loads((self.folder / "run.json").read_text())["pids"]
        return dict(pids) | {"up": [self._process.pid]}

    def wait_for(self, version: int) -> None:
        while self.version() < version:
            if self._process.poll() is not None:
                raise SystemExit(f"the run ended:\n{self.output.read_text()[-2000:]}")
            time.sleep(0.05)


@contextmanager
def tiny_run(scratch: Path, overrides: list[str]) -> Iterator[TinyRun]:
    """Resumes, if the folder has a run already."""
    if not (scratch / "tiny.yaml").exists():
        write_task(scratch, write_tiny_model(scratch / "model"))
    with (scratch / "up.out").open("w") as output:
        command = [*ROLLSTREAM, "up", "tiny.yaml", *_ENDLESS, *overrides]
        process = subprocess.Popen(command, cwd=scratch, stdout=output, stderr=output)
    try:
        yield TinyRun(scratch, process)
    finally:
        process.terminate()
        process.wait()
