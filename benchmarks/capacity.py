"""What runs on 8, 80 and 1,000 GPUs wait for, from CPU times that are measured on this machine.

A serial part is one that more ranks do not shorten. No network's time is counted.
"""

import argparse
import asyncio
import math
import pickle
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from benchmarks import shares
from benchmarks.harness import judge, machine, with_roles_allocator
from benchmarks.pipeline import FACTS, Load, carry
from benchmarks.shapes import Shape, random_batch
from rollstream.algorithms.admission import misfit
from rollstream.consumers.masker.masker import apply_masks
from rollstream.schemas import wire
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import DispatcherState, OpenTicket, Progress, Span, Task, Ticket
from rollstream.schemas.rollouts import Group, Sample, sampled_logprobs
from rollstream.trainer.advantages import with_advantages
from rollstream.trainer.batch import Batch, divide, share_out
from rollstream.trainer.batch_shares import pack_value, unpack_value
from rollstream.trainer.metrics import Metrics, add_up
from rollstream.trainer.outline import SampleOutline
from rollstream.trainer.queue import Queued, SampleQueue
from rollstream.trainer.step import schedule

# A long conversation with tools, in AReaL-SEA's groups.
SHAPE = Shape(system=4000, question=200, reply=400, turns=20, observation=200, group_size=16)
RECIPE = Recipe(run={"name": "capacity"}, model={"path": "none"})
BUSY = 0.5
"""The share of a core that a process should use, so that it can catch up after an outage."""
MOST_SERIAL = 5
PASS_TOKENS = 16_384


class Size(NamedTuple):
    name: str
    gpus: int
    ranks: int
    data_ranks: int
    rollouts: int
    """In a step."""
    parameters: float
    tensors: int

    @property
    def groups(self) -> int:
        return self.rollouts // SHAPE.group_size


# The first two have the layouts of examples/large.
SIZES = [
    Size("7B on 8", 8, 4, 4, 32, 7.6e9, 339),
    Size("235B on 80", 80, 64, 16, 256, 235e9, 36_945),
    Size("235B on 1,000", 1000, 800, 200, 3200, 235e9, 36_945),
]


def seconds(work: Callable[[], object]) -> float:
    """The least of three tries."""
    times = []
    for _ in range(3):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def ticket_with(open_count: int) -> Ticket:
    opened = [
        OpenTicket(number=n, partition=n % 64, deadline=1e3 + n / 7) for n in range(open_count)
    ]
    state = DispatcherState(clock=0.0, open=opened, weights_offset=0, drops_offsets=[0])
    numbers = dict.fromkeys(("number", "min_version", "trajectories_offset"), 0)
    task = Task(source="data:1", row={"prompt": "?" * 2000})
    return Ticket(group="g", task=task, group_size=16, deadline=1.0, dispatcher=state, **numbers)


def batch_in_parallel(sample: Sample, size: Size) -> float:
    """One rank's reading and its share, if every rollout has to go to another rank."""
    data = wire.encode(sample)

    def read_and_send() -> None:
        own = wire.decode(data)
        misfit(own.trajectories, FACTS.vocab_size, FACTS.context_length)
        SampleOutline.of(own, RECIPE, divided=True)
        pack_value(Batch.of([own]))

    packed = pack_value(Batch.of([sample]))

    def receive_and_cut() -> None:
        own = with_advantages(unpack_value(packed), [sample], RECIPE)
        divide(own, [[slice(0, SHAPE.group_size)]], 0, budget=PASS_TOKENS)

    held, trained = math.ceil(size.groups / size.ranks), size.groups / size.data_ranks
    return held * seconds(read_and_send) + trained * seconds(receive_and_cut)


def batch_in_series(sample: Sample, size: Size) -> float:
    """Queueing and planning on the outlines of the whole batch, and adding up all passes."""
    outline = SampleOutline.of(sample, RECIPE, divided=True)
    spans = [Span(partition=0, first=n, last=n) for n in range(size.groups)]
    reports = [
        pickle.dumps(Queued(replace(outline, group=f"g{each.first}", span=each), each))
        for each in spans
    ]
    of_a_pass = pickle.dumps(Metrics(means={f"metric_{n}": (0.5, 1.0) for n in range(12)}))

    def plan() -> None:
        queue = SampleQueue(FACTS, RECIPE.lag_limit, None, size.groups)
        for report in reports:
            queue.offer(pickle.loads(report))
        outlines = [each.sample for each in queue.take(size.groups)]
        queue.state([size.groups])
        step = schedule(RECIPE, outlines, 0, None, Progress(done=0, total=1))
        share_out(pickle.loads(pickle.dumps(step)).samples, minibatches=1, shares=size.data_ranks)
        add_up(pickle.loads(of_a_pass) for _ in range(size.rollouts))

    return seconds(plan)


def column(
    size: Size, sample: Sample, costs: dict[str, float], options: argparse.Namespace
) -> tuple[dict[str, str], float]:
    """The table's cells by row, and all serial parts together, in percent of a step."""
    rate = size.gpus * options.tokens_per_gpu / SHAPE.length
    step, every = size.rollouts / rate, RECIPE.train.checkpoint_every
    version, state = (each * size.parameters / size.ranks / 1e9 for each in (2, 12))
    ticket, turns = ticket_with(3 * size.groups), rate * SHAPE.turns
    serial = {
        "batch": batch_in_series(sample, size),
        "commit": costs["commit_per_tensor"] * size.tensors,
        "tickets": size.groups * seconds(lambda: wire.encode(ticket)),
    }

    def of_step(used: float, steps: int = 1) -> str:
        return f"{used:.2f} s, {used / steps / step:.1%}"

    def processes(cores: float) -> str:
        return f"{cores:.2f}, {math.ceil(cores / BUSY)}"

    cells = {
        "rollouts in a step": f"{size.rollouts:,} in {step:.0f} s",
        "serial: planning the batch": of_step(serial["batch"]),
        "serial: committing a version": of_step(serial["commit"]),
        "serial: issuing tickets": of_step(serial["tickets"]),
        "each rank, before a step: its batch": of_step(batch_in_parallel(sample, size)),
        "each rank, beside its passes: a copy": of_step(costs["copy"] * version),
        "the same for a checkpoint": of_step(costs["copy"] * state),
        "each rank, beside a step: a version": of_step(costs["version_in_store"] * version),
        f"a checkpoint, beside {every} steps": of_step(costs["checkpoint"] * state, every),
        "each rank, at a restart: restoring": f"{costs['restore'] * state:.1f} s",
        "MB a second to Kafka, before replication": f"{rate * costs['written'] / 1e6:.1f}",
        "turns a second": f"{turns:,.0f}",
        "gateways: cores, processes": processes(turns * options.turn_ms / 1e3),
        "grouper: cores, processes": processes(rate * costs["grouper"]),
        "masker: cores, processes": processes(rate * costs["masker"]),
    }
    return cells, 100 * sum(serial.values()) / step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens-per-gpu", type=float, default=2000, help="assumed, a second")
    parser.add_argument(
        "--turn-ms", type=float, default=5.4, help="CPU, from `benchmarks.gateway --gateways 4`"
    )
    options = parser.parse_args()
    with_roles_allocator()
    load, count = Load(SHAPE, steps=20), SHAPE.group_size
    stages = asyncio.run(carry(load)).cpu_seconds
    rollouts = random_batch(SHAPE._replace(groups=1), FACTS.vocab_size)
    group = Group(group="g", trajectories=rollouts, advantages=[0.0] * count)
    sample = apply_masks(group, sampled_logprobs(rollouts) * 1.01, 0, None)
    costs = shares.costs() | {stage: used / load.groups / count for stage, used in stages.items()}
    costs["written"] = sum(len(wire.encode(each)) for each in (*rollouts, group, sample)) / count

    print(f"{machine()}; trajectories of {SHAPE.length:,} tokens; percentages are of a step")
    columns, serial = zip(*(column(size, sample, costs, options) for size in SIZES), strict=True)
    print(f"{'':42}", *(f"{size.name:>17}" for size in SIZES))
    for row in columns[0]:
        print(f"{row:42}", *(f"{cells[row]:>17}" for cells in columns))
    met = [
        judge(f"{size.name}: all serial parts, in % of a step", [own], MOST_SERIAL, at_most=True)
        for size, own in zip(SIZES, serial, strict=True)
    ]
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
