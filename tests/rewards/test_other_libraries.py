"""Reward functions that were written for TRL, verl and AReaL."""

import functools

import pytest

from rollstream.producers.rewards import styles
from rollstream.producers.rewards.interface import RewardFailed, Sampled, Score
from rollstream.producers.rewards.styles import style_of
from rollstream.producers.user_code.functions import Parameters
from rollstream.schemas.errors import InputError
from rollstream.schemas.records import Task
from tests.support.cli import rollstream, write_task

both_runners = pytest.mark.parametrize("inline", [False, True], ids=["pool", "inline"])
both_kinds = pytest.mark.parametrize("kind", ["def", "async def"])

QUESTION = {"role": "user", "content": "9*2?"}
SIGNATURES = {
    styles.ours: [
        "task, transcript",
        "*anything",
        "*args, **kwargs",
        "prompt, completions",
        "prompts, completions",
        "prompt, completions, **kwargs",
        "task, completions, **kwargs",
        "row, messages, completion_ids=None, strict=True, **kwargs",
        "solution_str, ground_truth",
        "task, transcript, prompt_ids=None, completion_ids=None, **kwargs",
    ],
    styles.trl: [
        "completions, **kwargs",
        "prompts, completions, **kwargs",
        "completions, solution, log_extra=None, **kwargs",
        "completion_ids, **kwargs",
        "prompts, completions, completion_ids, answer, **kwargs",
        "answer, task, completions, **kwargs",
    ],
    styles.verl: [
        "data_source, solution_str, ground_truth, extra_info=None",
        "solution_str, ground_truth, **kwargs",
        "data_source=None, solution_str=None, ground_truth=None, extra_info=None",
    ],
    styles.verl_batch: [
        "data_sources, solution_strs, ground_truths, extra_infos, **kwargs",
        "solution_strs, ground_truths, **kwargs",
    ],
    styles.areal: [
        "prompt, completions, prompt_ids, completion_ids, answer, **kwargs",
        "prompt, completions, prompt_ids=None, completion_ids=None, **data",
        "prompt, completions, *ids, answer, **kwargs",
        "text, reply, input_ids, output_ids, **data",
    ],
}


@pytest.mark.parametrize(
    ("style", "parameters"), [(style, each) for style, some in SIGNATURES.items() for each in some]
)
def test_a_signature_tells_the_library(style, parameters):
    function = eval(f"lambda {parameters}: 0")
    assert style_of(Parameters(function)) is style
    assert style_of(Parameters(functools.wraps(function)(lambda *a, **k: 0))) is style
    converted = functools.wraps(function)(lambda task, transcript: 0)
    assert style_of(Parameters(converted)) is styles.ours


def ask(started, reply="18", ids=(7, 8), **row):
    transcript = [QUESTION, {"role": "assistant", "content": reply}]
    task = Task(row={"prompt": "9*2?"} | row, source="train.jsonl:7", dataset="sums")
    return started.function.score(task, transcript, Sampled("<user>9*2?", [1, 2, 3], ids))


@pytest.mark.integration
@both_runners
@both_kinds
async def test_trl(start, inline, kind):
    code = f"""
        {kind} reward(prompts, completions, completion_ids, expected, log_metric, **kwargs):
            assert [prompts, completions, completion_ids] == expected[0][:3]
            log_metric("length", 2)
            return expected[0][3]
    """
    started, parts = await start(code, inline), Score(0.5, {"length": 2, "reward": 0.5})
    texts = [["9*2?"], ["18"], [[7, 8]]]
    assert await ask(started, expected=[*texts, [0.5]]) == parts
    chats = [[[QUESTION]], [[{"role": "assistant", "content": "18"}]], [[7, 8]]]
    assert await ask(started, prompt=[QUESTION], expected=[*chats, [0.5]]) == parts
    for result, message in [([None], "has no score"), (1, "must return a list"), ([], "a list")]:
        with pytest.raises(RewardFailed, match=message):
            await ask(started, expected=[*texts, result])
    with pytest.raises(RewardFailed, match="takes 'expected', which is no field of the row"):
        await ask(started)
    with pytest.raises(RewardFailed, match=r"AssertionError at .*judge\.py:2"):
        await ask(started, expected=[[]])


@pytest.mark.integration
@both_runners
async def test_the_rewards_that_ship_with_trl_as_a_list(start, inline):
    code = """
        from trl import rewards
        async def abstains(completions, **kwargs):
            return [None]
        reward = [
            rewards.think_format_reward,
            rewards.get_soft_overlong_punishment(max_completion_len=10, soft_punish_cache=4),
            rewards.get_repetition_penalty_reward(ngram_size=1),
            abstains,
            lambda completions, **kwargs: [float("nan")],
            lambda task, transcript: {"a": 1, "b": 2},
        ]
    """
    score = await ask(await start(code, inline), "<think>\nhm\n</think>\n18", [1, 2] * 4)
    assert score.parts == {
        "think_format_reward": 1,
        "soft_overlong_punishment_reward": -0.5,
        "repetition_penalty_reward": -0.75,
        "<lambda>": 3,
    }
    assert score.total == 2.75


@pytest.mark.integration
@both_runners
@both_kinds
async def test_verl(start, inline, kind):
    code = f"""
        {kind} reward(data_source, solution_str, ground_truth, extra_info=None):
            right = solution_str == ground_truth
            if data_source == "sums":
                return float(right)
            shown = dict(acc=right, pred=solution_str, none=None, nan=float("nan"), reward=9)
            return {{extra_info["key"]: 2 * right, **shown}}
    """
    started = await start(code, inline)
    row = {"data_source": "gsm8k", "reward_model": {"ground_truth": "18"}}
    score = await ask(started, **row, extra_info={"key": "score"})
    assert score == Score(2, {"acc": 1, "reward": 2})
    assert [(await ask(started, answer=each)).total for each in ("18", "19")] == [1, 0]
    with pytest.raises(RewardFailed, match="lacks verl's key 'score'"):
        await ask(started, **row, extra_info={"key": "total"})
    with pytest.raises(RewardFailed, match=r"needs reward_model\.ground_truth"):
        await ask(started)


async def test_verl_needs_no_truth_that_it_does_not_take(start):
    code = "def reward(solution_str, **kwargs): return len(solution_str)"
    assert (await ask(await start(code, inline=True))).total == 2


async def test_verl_in_batches(start):
    code = """
        def reward(data_sources, solution_strs, ground_truths, extra_infos):
            return [{"score": 3 * (a == b)} for a, b in zip(solution_strs, ground_truths)]
    """
    assert (await ask(await start(code, inline=True), ground_truth="18")).total == 3


@pytest.mark.integration
@both_runners
async def test_areal(start, inline):
    code = """
        def reward(prompt, completions, prompt_ids, completion_ids, answer, **data):
            assert (prompt, prompt_ids, completion_ids) == ("<user>9*2?", [1, 2, 3], [7, 8])
            assert data == {"messages": [{"role": "user", "content": "9*2?"}]}
            return completions == answer
    """
    started = await start(code, inline)
    assert [(await ask(started, answer=each)).total for each in ("18", "19")] == [1, 0]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def reward(completions, trainer_state, **kwargs): ...", "needs TRL's trainer_state"),
        ("def reward(a, b, c): ...", "nor is that TRL's, verl's or AReaL's"),
        ("reward = []", "has no function reward"),
    ],
)
async def test_what_cannot_be_called_is_refused_on_loading(start, code, message):
    with pytest.raises(InputError, match=message):
        await start(code, inline=True)


@pytest.mark.slow
def test_try_hands_over_the_tokens_that_were_sampled(tmp_path, tiny_model):
    write_task(tmp_path, tiny_model)
    (tmp_path / "reward.py").write_text(
        "def reward(prompt, completions, prompt_ids, completion_ids, **data):\n"
        "    assert data['messages'][0]['content'] in prompt and len(prompt_ids) > 3\n"
        "    assert 1 <= len(completion_ids) <= 6\n"
        "    return 41 + completion_ids[0] % 2\n"
    )
    assert "42" in rollstream("try", "tiny.yaml", cwd=tmp_path).stdout
