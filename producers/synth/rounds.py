"""Runs the recipe's rounds, and writes the two sets after each."""

import json
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack

from rollstream.data import evaluation_tasks
from rollstream.data.scenarios import reference_actions
from rollstream.events import Notify
from rollstream.log.run_log import RunLog
from rollstream.log.topics import Topic
from rollstream.producers.chat_clients.opening import ChatClients
from rollstream.producers.environments.episode import Environment
from rollstream.producers.jobs import RolloutFailed
from rollstream.producers.synth.checks import Dialogues, DuplicateIndex, digest_of
from rollstream.producers.synth.pipeline import PassRate, SynthPipeline
from rollstream.producers.synth.steps import Steps, describe_yield
from rollstream.producers.synth.writer import TaskWriter
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.synthesis import Synthesis
from rollstream.store.disk import write_atomically

SFT_FILE, RL_FILE = "sft.jsonl", "rl.jsonl"
_NO_TASK = {"id": "synth", "user_scenario": {"instructions": "None."}, "evaluation_criteria": {}}


async def run_synth(
    recipe: Recipe,
    log: RunLog,
    pass_rates: Callable[[], Awaitable[Sequence[PassRate]]],
    say: Notify,
) -> tuple[int, int]:
    """Returns how many tasks and how many dialogues the sets hold."""
    settings = recipe.synth
    assert settings is not None
    logged = [e.record async for e in log.scan(Topic.SYNTH) if isinstance(e.record, Synthesis)]
    steps = Steps(log, logged, settings.concurrency)
    async with AsyncExitStack() as stack:
        pipeline = await _open_pipeline(recipe, steps, stack)
        finished = sum(record.stage == "yield" for record in logged)
        for number in range(1, max(settings.rounds, finished) + 1):
            say(describe_yield(number, await pipeline.next_round(pass_rates)))
            tasks, dialogues = pipeline.datasets()
            if number >= finished:
                for name, rows in ((RL_FILE, tasks), (SFT_FILE, dialogues)):
                    lines = (json.dumps(row, ensure_ascii=False) for row in rows)
                    write_atomically(recipe.run.folder / name, lines)
    return len(tasks), len(dialogues)


async def _open_pipeline(recipe: Recipe, steps: Steps, stack: AsyncExitStack) -> SynthPipeline:
    settings = recipe.synth
    assert settings is not None
    clients = ChatClients(recipe, stack)
    environment = await stack.enter_async_context(Environment.open(recipe, clients))
    try:
        async with environment.instance(_NO_TASK) as instance:
            state = await instance.state()
        held_out = await _held_out(recipe, environment, digest_of(state), settings.similarity)
    except RolloutFailed as error:
        raise InputError(f"synth needs an environment that starts with any task: {error}") from None
    if state is None or not instance.tools:
        raise InputError("synth needs an environment that has tools, and a `state` to check")
    writer = TaskWriter(
        await clients.get("synth.writer"), instance.instructions, instance.tools, settings.brief
    )
    agent = await clients.get("synth.agent" if settings.agent else "synth.writer")
    dialogues = Dialogues(environment, agent, writer, recipe.reward.solved_at)
    return SynthPipeline(recipe, steps, dialogues, state, held_out)


async def _held_out(
    recipe: Recipe, environment: Environment, untouched: str, similarity: float
) -> DuplicateIndex:
    held_out = DuplicateIndex(similarity)
    for task in evaluation_tasks(recipe):
        change = None
        if actions := reference_actions(task.row):
            async with environment.instance(task.row) as instance:
                await instance.replay(actions)
                change = digest_of(await instance.state())
        held_out.add(task.source, task.row, None if change == untouched else change)
    return held_out
