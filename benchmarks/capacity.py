"""What the data plane needs for runs on 80 and 1,000 GPUs, from costs measured on this machine."""

import argparse
import asyncio
import math
import time
from collections.abc import Callable

from benchmarks.harness import machine, with_roles_allocator
from benchmarks.pipeline import FACTS, Load, carry
from benchmarks.shapes import Shape, random_batch
from rollstream.consumers.masker.masker import apply_masks
from rollstream.schemas import wire
from rollstream.schemas.records import DispatcherState, OpenTicket, Task, Ticket
from rollstream.schemas.rollouts import Group, sampled_logprobs

# A long conversation with tools, in AReaL-SEA's groups.
SHAPE = Shape(system=4000, question=200, reply=400, turns=20, observation=200, group_size=16)
ROLLOUTS_A_STEP = {80: 256, 1000: 3200}
BUSY = 0.5
"""The share of a core that a process should use, so that it can catch up after an outage."""


def seconds(work: Callable[[], object]) -> float:
    start = time.process_time()
    work()
    return time.process_time() - start


def ticket_with(open_count: int) -> Ticket:
    opened = [
        OpenTicket(number=n, partition=n % 64, deadline=1e3 + n / 7) for n in range(open_count)
    ]
    state = DispatcherState(clock=0.0, open=opened, weights_offset=0, drops_offsets=[0])
    numbers = dict.fromkeys(("number", "min_version", "trajectories_offset"), 0)
    task = Task(source="data:1", row={"prompt": "?" * 2000})
    return Ticket(group="g", task=task, group_size=16, deadline=1.0, dispatcher=state, **numbers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens-per-gpu", type=float, default=2000, help="assumed, a second")
    options = parser.parse_args()
    with_roles_allocator()
    load = Load(SHAPE, steps=40)
    costs = asyncio.run(carry(load))
    size = SHAPE.group_size
    cpu = {stage: used / load.groups / size for stage, used in costs.cpu_seconds.items()}
    rollouts = random_batch(SHAPE._replace(groups=1), FACTS.vocab_size)
    group = Group(group="g", trajectories=rollouts, advantages=[0.0] * size)
    sample = apply_masks(group, sampled_logprobs(rollouts) * 1.01, 0, None)
    written = sum(len(wire.encode(each)) for each in (*rollouts, group, sample)) / size
    print(f"{machine()}; a trajectory of {SHAPE.length:,} tokens writes {written / 1e3:.0f} kB")
    print(
        "and takes", ", ".join(f"{1e3 * used:.1f} ms in the {stage}" for stage, used in cpu.items())
    )

    for gpus, per_step in ROLLOUTS_A_STEP.items():
        rate = gpus * options.tokens_per_gpu / SHAPE.length
        step = per_step / rate
        print(f"\n{gpus} GPUs: {rate:.0f} trajectories a second, a step every {step:.0f} s")
        print(f"written to Kafka, before replication: {rate * written / 1e6:.1f} MB/s")
        for stage, used in cpu.items():
            print(f"{stage}: {rate * used:.2f} cores, {math.ceil(rate * used / BUSY)} process(es)")
        ticket = ticket_with(3 * per_step // size)
        issuing = seconds(lambda t=ticket: [wire.encode(t) for _ in range(100)]) / 100
        ticket_bytes = len(wire.encode(ticket))
        print(f"a ticket: {ticket_bytes / 1e3:.0f} kB, encoded in {1e3 * issuing:.1f} ms")


if __name__ == "__main__":
    main()
