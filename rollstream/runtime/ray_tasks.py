"""What srun is to Slurm, for Ray: runs a role's tasks, and passes on their output and exit code.

Ray ends a driver's actors when the driver ends, and a role ends when its input closes.
"""

import os
import select
import subprocess
import sys

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from rollstream.planning.placement import DEFAULT_ENV, role_command
from rollstream.processes.exits import exit_code_of
from rollstream.runtime.handover import end_with_input
from rollstream.schemas.errors import InputError, RollstreamError, one_line


class RayTask:
    def __init__(self, command: list[str], env: dict[str, str], folder: str, feed: bytes) -> None:
        self._process = subprocess.Popen(
            [sys.executable, *command[1:]],  # this node's Python
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=dict(os.environ) | env,
            cwd=folder if os.path.isdir(folder) else None,
        )
        assert self._process.stdin is not None
        self._process.stdin.write(feed)
        self._process.stdin.flush()

    def next(self) -> bytes | int:
        """Some output, or at last the exit code."""
        assert self._process.stdout is not None
        output = self._process.stdout.fileno()
        # A child of the role may hold the pipe open after the role has died.
        while not select.select([output], [], [], 0.5)[0]:
            if self._process.poll() is not None:
                return self._process.returncode
        return os.read(output, 65_536) or self._process.wait()


def run(address: str, tasks: int, cpus: int, gpus: float, role: str) -> int:
    feed = sys.stdin.buffer.readline()
    end_with_input()
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        ray.init(address, log_to_driver=False, logging_level="error")
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise InputError(
            f"no Ray cluster at scheduler.address={address}: {one_line(error)}"
        ) from None
    bundle = {"CPU": cpus} | ({"GPU": gpus} if gpus else {})
    group = ray.util.placement_group([bundle] * tasks, strategy="SPREAD")
    ray.get(group.ready())
    running = {}
    for number in range(tasks):
        place = PlacementGroupSchedulingStrategy(group, number)
        kind = ray.remote(num_cpus=cpus, num_gpus=gpus, scheduling_strategy=place)(RayTask)
        env = DEFAULT_ENV | {"NODE_RANK": str(number)}
        task = kind.remote(role_command(role, "-"), env, os.getcwd(), feed)
        running[task.next.remote()] = task
    while True:
        (done,), _ = ray.wait(list(running))
        try:
            news = ray.get(done)
        except ray.exceptions.RayError as error:
            raise RollstreamError(f"Ray has lost the process: {one_line(error)}") from None
        if isinstance(news, int):
            return news if news >= 0 else 128 - news
        os.write(sys.stdout.fileno(), news)
        task = running.pop(done)
        running[task.next.remote()] = task


if __name__ == "__main__":
    _, address, tasks, cpus, gpus, role = sys.argv
    sys.exit(exit_code_of(lambda: run(address, int(tasks), int(cpus), float(gpus), role)))
