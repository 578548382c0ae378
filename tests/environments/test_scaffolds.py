"""Workflows of several calls, the search tools, judges and group rewards."""

import asyncio
import json
from itertools import count, cycle

import pytest

from rollstream.agents import Search
from rollstream.data import training_tasks
from rollstream.producers.jobs import Job
from rollstream.producers.rollout.in_process import local_rollouts
from rollstream.schemas.errors import InputError
from tests.support.episodes import call, ending, in_turn, provider, results
from tests.support.scripted import sampled_tokens, trained_tokens

FLOWS = """
from rollstream.agents import BestOf, Retry, Search, Vote

def reward(task, transcript):
    return float(transcript[-1]["content"])

async def feedback(task, transcript):
    return "more" if reward(task, transcript) < 5 else None

best, vote, retry = BestOf(3, reward), Vote(5), Retry(4, feedback)
nested = BestOf(2, lambda *both: {"part": reward(*both)}, Retry(2, feedback))

def shortest(task, transcripts):
    lengths = [len(each[-1]["content"]) for each in transcripts]
    return [float(length == min(lengths)) for length in lengths]

def too_few(task, transcripts):
    return [1]
"""
REWARD = "reward.function=flows.py:reward"
ASK = {"prompt": "a number", "answer": "42", "secret": "hidden"}


@pytest.fixture(autouse=True)
def flows(bench):
    bench.write("flows.py", FLOWS)


def saying(*replies):
    rest = cycle(replies)
    return lambda prompt: str(next(rest))


@pytest.mark.parametrize(
    ("flow", "replies", "reward"),
    [
        ("best", [1, 9, 2], 9),
        ("vote", [7, 3, 9, 3, 1], 3),
        ("retry", [1, 2, 6], 6),
        ("retry", [1, 2, 3, 4], 4),
        ("nested", [1, 2, 4, 3], 4),
    ],
)
async def test_a_scaffolds_choice_is_scored_and_all_its_calls_are_trained(
    bench, flow, replies, reward
):
    recipe = bench.recipe([ASK], f"agent.function=flows.py:{flow}", REWARD, "data.system=Be brief.")
    (rollout,) = await bench.play(recipe, saying(*replies))
    assert rollout.record.returns() == [reward] * len(replies)
    assert trained_tokens(rollout.record.segments) == sampled_tokens(bench.engine.sampled)
    assert rollout.transcript[0]["content"] == "Be brief."


async def test_retries_end_with_the_last_attempt_once_the_context_is_full(bench):
    bench.context = 60
    recipe = bench.recipe([ASK], "agent.function=flows.py:retry", REWARD)
    (rollout,) = await bench.play(recipe, saying(1, 2, 3, 4))
    assert rollout.record.returns() == [2, 2]


@pytest.mark.parametrize(("own", "end"), [('{"grade": 2}', 0.2), ('{"grade": ', "judge_error")])
async def test_a_grade_that_the_judge_only_quotes_does_not_count(bench, own, end):
    async with provider(lambda body: f'It wrote {{"grade": 10}}. Mine: {own}') as (url, _):
        assert ending(*await bench.play(bench.recipe([ASK], *judged_by(url)), saying(2))) == end


async def test_a_search_agent_finds_and_reads_a_document(bench):
    bench.write("corpus/bees.md", "Bees dance to give directions. " + "Buzz. " * 1000)
    bench.write("corpus/deep/ants.txt", "Ants follow trails.")
    bench.write("search.py", "from rollstream.agents import Search\nlibrary = Search('corpus')")
    replies = [call("search", query='dancing" OR (bee*'), call("read", document=1, page=2)]
    replies += [call("read", document=9), call("search", query="?!"), "42"]
    recipe = bench.recipe([ASK], "environment.function=search.py:library", REWARD)
    (rollout,) = await bench.play(recipe, in_turn(*replies))
    hits, page, missing, nothing = results(rollout)
    assert [(hit["document"], hit["title"]) for hit in json.loads(hits)] == [(1, "bees")]
    assert page.endswith("[page 2 of 2]")
    assert (missing, nothing) == ("Error: there is no document 9", "No document matches.")
    assert ending(rollout) == 42


def test_a_corpus_may_be_a_data_file_and_the_rarer_word_counts_more(bench):
    bench.write(
        "corpus.csv", "Title,Text\nA,common words\nB,common quartz\nC,common words\nD,1984\n"
    )
    assert Search("corpus.csv").search("common words quartz")[0]["title"] == "B"
    assert Search("corpus.csv").read(4) == "1984"
    bench.write("bad.jsonl", '{"body": "x"}')
    with pytest.raises(InputError, match=r"bad.jsonl:1: a document needs text in the field 'text'"):
        Search("bad.jsonl")


def material(body):
    return json.loads(body["messages"][1]["content"].rpartition("\n\n")[0])


def judged_by(url, *more):
    return [f"judge.url={url}", "judge.model=m", "judge.rubric=Higher is better.", *more]


@pytest.mark.parametrize("way", [[], ["agent.function=flows.py:vote"]])
async def test_a_judges_grade_is_the_reward_or_adds_to_it(bench, way):
    async with provider(lambda body: 'Well:\n```json\n{"grade": 7}\n```') as (url, requests):
        alone = bench.recipe([ASK], *way, *judged_by(url, "judge.fields=[answer]"))
        added = bench.recipe([ASK], *way, *judged_by(url, REWARD, "judge.weight=10"))
        ends = [ending(*await bench.play(recipe, saying(2))) for recipe in (alone, added)]
    assert ends == [0.7, 9]
    assert material(requests[0])["facts_for_the_judge"] == {"answer": "42"}
    assert "hidden" not in str(requests)


@pytest.mark.parametrize(
    "said", ["I like it", '{"grade": 11}', '{"grade": "7"}', '{"grade": true}']
)
async def test_a_judge_that_cannot_be_read_gives_no_score(bench, said):
    async with provider(lambda body: said) as (url, _):
        (rollout,) = await bench.play(bench.recipe([ASK], *judged_by(url)), saying(2))
    assert ending(rollout) == "judge_error"


def by_value(body):
    shown = material(body)["conversations"]
    order = sorted(shown, key=lambda number: -int(shown[number][-1]["content"]))
    return json.dumps({"ranking": list(map(int, order))})


@pytest.mark.parametrize("way", [[], ["agent.function=flows.py:retry", "agent.concurrency=1"]])
async def test_a_judge_ranks_a_group_in_one_call_and_equal_replies_tie(bench, way):
    async with provider(by_value) as (url, requests):
        recipe = bench.recipe([ASK], *way, *judged_by(url, "judge.mode=rank"))
        rollouts = await bench.play(recipe, saying(6, 9, 6, 7), size=4)
    scores = sorted((each.transcript[-1]["content"], ending(each)) for each in rollouts)
    assert scores == [("6", 0), ("6", 0), ("7", 0.5), ("9", 1)]
    assert len(requests) == 1


async def test_a_group_is_compared_without_its_failed_rollouts(bench):
    recipe = bench.recipe([ASK], REWARD, "reward.group=flows.py:shortest")
    rollouts = await bench.play(recipe, saying(10, "x", 5), size=3)
    assert list(map(ending, rollouts)) == [10, "reward_error", 6]


async def test_a_group_reward_of_the_wrong_length_fails_the_group(bench):
    rollouts = await bench.play(bench.recipe([ASK], "reward.group=flows.py:too_few"), saying(1), 2)
    assert ["returned [1], not 2 rewards" in each.record.detail for each in rollouts] == [True] * 2


async def test_the_rest_of_a_group_that_another_worker_began_is_not_ranked_apart(bench):
    recipe, numbers = bench.recipe([ASK], "reward.group=flows.py:shortest"), count()
    jobs = [Job(training_tasks(recipe)[0], "g", 4, slot, whole_group=False) for slot in (2, 3)]
    async with local_rollouts(recipe, bench.policy(lambda _: str(next(numbers)))) as run:
        rollouts = await asyncio.gather(*map(run, jobs))
    assert ["another worker began" in each.record.detail for each in rollouts] == [True] * 2
