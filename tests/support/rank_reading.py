"""Ranks of the pool that take a batch from a real log, as a trainer's do, and count their bytes."""

import asyncio
import pickle
from collections import Counter
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch.distributed as dist
from aiokafka.conn import AIOKafkaConnection

from rollstream.concurrency import GracefulStop
from rollstream.log.cluster import Cluster
from rollstream.log.run_log import RunLog
from rollstream.log.stripes import Stripes
from rollstream.model.thread import ModelThread
from rollstream.model.turns import Turns
from rollstream.trainer.intake import Intake, logged_samples
from rollstream.trainer.publisher import Publisher
from rollstream.trainer.ranks import Ranks
from rollstream.trainer.reading import RankReader
from rollstream.trainer.step import Step, run_step, train
from rollstream.trainer.worker_group import WorkerGroup


class Finished(Exception):
    pass


def finish(_):
    raise Finished


def on_the_log(rank, recipe, lead, *arguments):
    """Rank 0 runs `lead`, and the others serve it. Returns its result, and this rank's bytes."""

    async def run():
        async with _workers(rank, recipe) as (log, workers):
            result = None
            with _counting() as counts, suppress(Finished):
                if workers.ranks.rank:
                    await workers.serve()
                try:
                    result = await lead(log, workers, recipe, *arguments)
                finally:
                    with suppress(Finished):
                        await workers.execute(finish)
            return result, counts

    return asyncio.run(run())


async def new_step(log, workers, recipe):
    """Returns the batch's places as its event would list them, the state and the baseline."""
    publisher = mock.create_autospec(Publisher, instance=True)
    publisher.configure_mock(version=0, baseline=None, lost=None, rollbacks=0, _workers=workers)
    publisher.seconds_since_last = 0.0
    async with Intake.open(recipe, SimpleNamespace(log=log, last=None), publisher, None) as intake:
        batch = await intake.next_batch(GracefulStop())
        await run_step(recipe, workers, publisher, batch, state := intake.state())
    return (
        [each.span for each in publisher.publish.call_args.kwargs["batch"]],
        state,
        publisher.baseline,
    )


async def logged_step(log, workers, recipe, spans, baseline=None):
    samples = await logged_samples(log, workers, recipe, spans)
    await workers.execute(train, Step(recipe, samples, baseline=baseline))


async def replayed_step(log, workers, *arguments):
    """As in `replay`, whose other ranks do not read the log."""
    await logged_step(log, replace(workers, reader=None), *arguments)


@asynccontextmanager
async def _workers(rank, recipe):
    cluster = Cluster.of(recipe.kafka, recipe.kafka.bootstrap)
    async with RunLog.open(recipe.run.name, cluster) as log, Stripes.open(log) as stripes:
        reader = RankReader(stripes, asyncio.get_running_loop(), rank.learner.policy.shares, None)
        yield log, WorkerGroup(rank.ranks, rank.learner, None, Turns(), ModelThread("", 99), reader)


@contextmanager
def _counting():
    """All that comes from the broker, and all between the ranks but for weights and gradients."""
    counts = Counter()

    def size(value):
        return len(pickle.dumps(value))

    def broadcast(ranks, _, *, result):
        return {"read": size(result)} if ranks.rank else {"sent": size(result) * (ranks.size - 1)}

    def gather(ranks, own, *, result):
        return {"read": sum(map(size, result)) - size(own), "sent": size(own) * (ranks.size - 1)}

    costs = {
        (AIOKafkaConnection, "_handle_frame"): lambda _, frame, **__: {"read": len(frame)},
        (dist, "irecv"): lambda tensor, *_, **__: {"read": tensor.nbytes},
        (dist, "isend"): lambda tensor, *_, **__: {"sent": tensor.nbytes},
        (Ranks, "broadcast"): broadcast,
        (Ranks, "gather"): gather,
    }

    def counted(original, cost):
        def call(*arguments):
            counts.update(cost(*arguments, result=(result := original(*arguments))))
            return result

        return call

    with ExitStack() as stack:
        for (owner, name), cost in costs.items():
            stack.enter_context(mock.patch.object(owner, name, counted(getattr(owner, name), cost)))
        yield counts
