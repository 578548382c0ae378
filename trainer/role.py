"""The trainer: recovers, and then takes a batch and commits a step until the run is done."""

from rollstream.log.commits import fence
from rollstream.log.control import portable
from rollstream.log.history import History
from rollstream.log.reader import Reader
from rollstream.log.retention import Janitor
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.schemas.events import Stop
from rollstream.schemas.recipe import Recipe
from rollstream.text.model_files import fetch_model, read_facts
from rollstream.trainer.crew import Crew
from rollstream.trainer.publisher import Publisher
from rollstream.trainer.queue import Queued, SampleQueue
from rollstream.trainer.recovery import delete_uncommitted, recover, stored_folders

_POLL_SECONDS = 1.0


async def run_trainer(recipe: Recipe, log: RunLog) -> Stop:
    crew = await Crew.assemble(recipe)
    if not crew.leads:
        await crew.obey()
    if crew.notice:
        await log.report("trainer", "notice", crew.notice)
    facts = read_facts(fetch_model(recipe.model.path))
    stored = stored_folders(recipe.run.folder)
    async with fence(log) as commit:
        history = await History.since_checkpoint(log, recipe.run.folder)
        delete_uncommitted(stored, history)
        exact = await recover(history, crew)

        last = history.last
        own = max(at for at, each in history.recipes.items() if portable(each) == portable(recipe))
        janitor = await Janitor.open(log, recipe.kafka.keep_gb)
        publisher = Publisher(recipe, own, log, crew, commit, janitor, last)
        queue = SampleQueue(facts, recipe.staleness.lag_limit, last.trainer if last else None)
        starts = dict(enumerate(last.trainer.offsets)) if last else await log.starts(Topic.SAMPLES)
        async with log.reader(Topic.SAMPLES, starts) as samples:
            await log.report("trainer", "ready")
            while publisher.version < recipe.train.steps:
                batch = await _next_batch(recipe, log, samples, queue, publisher)
                # After an inexact recovery the log alone no longer leads to this state.
                checkpoint = not exact or publisher.version + 1 == recipe.train.steps
                state = queue.state(samples.restart_offsets())
                await publisher.step(batch, state, checkpoint=checkpoint)
                exact = True
    return Stop(outcome="done", message=f"trained to version {publisher.version}")


async def _next_batch(
    recipe: Recipe, log: RunLog, samples: Reader, queue: SampleQueue, publisher: Publisher
) -> list[Queued]:
    size = recipe.train.groups_per_step
    # All the tickets that can be open fit, and a flood of outside groups stays on the log.
    enough = (recipe.staleness.run_ahead + 1) * size
    wait = 0.0
    while True:
        await publisher.tidy()
        entries = await samples.poll(wait) if len(queue) < enough else []
        drops = [drop for entry in entries if (drop := queue.offer(entry))]
        for drop in drops + queue.drop_stale(publisher.version):
            await log.write(Topic.DROPS, drop)
        if len(queue) >= size and not entries:
            return queue.take(size)
        wait = _POLL_SECONDS if len(queue) < size else 0.0
