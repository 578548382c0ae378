"""Kills and pauses a run's processes by a seeded plan, and then checks that nothing was lost.

python -m tests.faults.harness --faults 200 --seed 1
"""

import argparse
import asyncio
import json
import logging
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tests.faults.checker import summary, violations
from tests.faults.hooks import POINTS
from tests.faults.rig import Rig
from tests.support.tiny import write_tiny_model

TARGETS = [*POINTS, "broker"]
CLUSTER_LIKE = ["train.ranks=2", "train.zero_stage=2", "rollout.workers=2"]
# Below and above the consumers' session time-out of 10 s.
PAUSES = [0.3, 2.0, 13.0]
TRANSACTION_TIMEOUT_PAUSE = 45.0


@dataclass(frozen=True)
class Fault:
    target: str
    pause: float | None
    """Unset for a kill."""
    delay: float = 0.0
    member: int = 0
    point: tuple[str, str] | None = None
    """The role that is held at a point while the fault strikes, and the point."""

    def __str__(self):
        action = "kill" if self.pause is None else f"pause {self.pause:g} s"
        where = " with the {} at {}".format(*self.point) if self.point else ""
        return f"{action} {self.target}[{self.member}]{where}"


def plan(seed, count):
    """Rounds of overlapping faults. The first of each strikes at a point, the rest at random."""
    rng = random.Random(seed)
    places = [(role, point) for role, points in POINTS.items() for point in points]
    aimed = [Fault(role, pause, point=(role, p)) for role, p in places for pause in (None, 13.0)]
    aimed += [Fault("broker", None, point=place) for place in places]
    aimed += [Fault("trainer", None, member=1, point=("trainer", p)) for p in POINTS["trainer"]]
    aimed += [Fault("trainer", TRANSACTION_TIMEOUT_PAUSE, point=("trainer", "before_committing"))]
    rounds, unused = [], []
    while count > 0:
        unused = unused or rng.sample(aimed, len(aimed))
        first = unused.pop()
        others = rng.sample([each for each in TARGETS if each != first.target], rng.randint(2, 4))
        faults = [first] + [
            Fault(target, rng.choice([None] * 3 + PAUSES), rng.uniform(0, 5), rng.randrange(2))
            for target in others
        ]
        rounds.append(faults[:count])
        count -= len(faults)
    return rounds


async def strike(rig, fault, held=None):
    await asyncio.sleep(fault.delay)
    if held and fault.point[0] == fault.target and not fault.member:
        pid = held
    else:
        pids = await rig.until(lambda: rig.pids(fault.target), f"a {fault.target} to hurt")
        pid = pids[fault.member % len(pids)]
    send(pid, signal.SIGKILL if fault.pause is None else signal.SIGSTOP)
    await asyncio.sleep(fault.pause or 0.2)
    for each in {pid if fault.pause else None, held} - {None}:
        send(each, signal.SIGCONT)


def send(pid, number):
    with suppress(ProcessLookupError):
        os.kill(pid, number)


async def recover(rig):
    def whole():
        for role, process in list(rig.extras):
            if process.poll() is not None:
                rig.extras.remove((role, process))
                rig.join(role)
        return not unready(rig)

    try:
        await rig.until(whole, "every role to be ready")
        await rig.steps(3)
    except AssertionError as error:
        late = unready(rig)
        for pid in filter(None, late.values()):
            send(pid, signal.SIGUSR1)
        await asyncio.sleep(2)
        error.add_note(f"not ready: {late}\n{json.dumps(rig.journal('waits'), indent=1)}")
        raise


def unready(rig):
    """By role, a process that is not ready, or None if it has no process."""
    # Only rank 0 of the trainer reports.
    pids = {role: rig.pids(role)[: 1 if role == "trainer" else None] or [None] for role in POINTS}
    return {role: pid for role in pids for pid in pids[role] if not rig.is_ready(pid)}


async def run(folder, model, rounds, overrides=CLUSTER_LIKE, extras=("grouper", "masker")):
    """Returns the evidence, and what `up` printed."""
    async with Rig.start(folder, model, *overrides) as rig:
        outside = asyncio.create_task(rig.produce_from_outside())
        try:
            for role in extras:
                rig.join(role)
            await recover(rig)
            for first, *others in rounds:
                began = time.monotonic()
                held = await rig.freeze_at(*first.point) if first.point else None
                await asyncio.gather(strike(rig, first, held), *(strike(rig, f) for f in others))
                await recover(rig)
                faults = "; ".join(map(str, [first, *others]))
                print(f"{time.monotonic() - began:4.0f} s, v{rig.version}: {faults}", flush=True)
            evidence = await rig.evidence()
            assert not outside.done(), outside.exception()
            return evidence, rig.output
        finally:
            outside.cancel()
            await asyncio.wait([outside])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a new folder in which to leave the run")
    options = parser.parse_args()
    logging.disable()
    rounds = plan(options.seed, options.faults)
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).absolute()
        model = write_tiny_model(folder / "model")
        evidence, output = asyncio.run(run(folder, model, rounds))
    struck = Counter(f"{'pause' if f.pause else 'kill'} {f.target}" for r in rounds for f in r)
    print(dict(sorted(struck.items())), summary(evidence), sep="\n")
    found = violations(evidence) + ["a recovery was not exact"] * ("bit for bit" in output)
    print("\n".join(found) or "no violation")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
