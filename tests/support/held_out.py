"""Evaluations written straight to a log, as the evaluator writes them."""

from rollstream.algorithms.comparison import compare_scores
from rollstream.algorithms.estimates import reward_estimates
from rollstream.log.evaluations import Evaluations, is_better
from rollstream.log.held_out import read_scores, write_rows
from rollstream.log.topics import Topic
from rollstream.producers.evaluation.harness import Measures, scored_by_set
from rollstream.schemas.held_out import HeldOutReply, HeldOutRow, TextMessage
from rollstream.schemas.records import Task


def held_out_row(number, reward, dataset=None, prompt=None, reply=None):
    """A row with one rollout, which failed if `reward` is None."""
    prompt, failed = prompt or f"question {number}", reward is None
    own = HeldOutReply(
        messages=[TextMessage(role="assistant", content=reply or f"answer {number}")],
        reward=None if failed else float(reward),
        failure="reward_error" if failed else None,
        error="the reward raised KeyError: 'answer'" if failed else None,
    )
    return HeldOutRow(
        row=number,
        task=Task(row={"prompt": prompt}, source=f"test.jsonl:{number + 1}", dataset=dataset),
        prompt=[TextMessage(role="user", content=prompt)],
        replies=[own],
        figures={} if failed else {"reward": float(reward)},
        passed=None if failed else reward >= 1,
        left_out=own.failure,
    )


def measures_of(rows):
    """`rows` are rows, or their rewards, or each set's rewards by its name."""
    if not isinstance(rows, dict) and not isinstance(rows[0], HeldOutRow):
        rows = {None: rows}
    if isinstance(rows, dict):
        flat = [(reward, name) for name, rewards in rows.items() for reward in rewards]
        rows = [held_out_row(number, *each) for number, each in enumerate(flat)]
    metrics = {
        name + ending: estimate
        for ending, own in scored_by_set(rows).items()
        for name, estimate in reward_estimates([[r.figures["reward"]] for r in own], 1).items()
    }
    return Measures(metrics, rows)


async def log_evaluation(log, version, rows, setup="one", settings=None):
    """Logs it on `held_out` and `control`. The log's recipe needs `data.eval`."""
    measures, earlier = measures_of(rows), await Evaluations.read(log)
    scores = measures.scores(version, settings or {"rows": setup})
    update = {"logged": await write_rows(log, measures.rows, scores)}
    base, kept = (e if e and e.setup == setup else None for e in (earlier.base, earlier.kept))
    if version and base:
        update["against_base"] = compare_scores(await read_scores(log, base), scores)
    result = measures.evaluation(version, setup).model_copy(update=update)
    if version and (kept is None or is_better(result, kept, base)):
        result = result.model_copy(update={"uri": f"/kept/v{version}", "checksum": "0"})
    earlier.add(result)
    if version and base:
        result = result.model_copy(update={"best_version": earlier.best_version})
    await log.write(Topic.CONTROL, result)
    return result
