from rollstream.log.topics import Topic
from rollstream.runs.before_after import before_and_after
from rollstream.schemas.rollouts import Segment
from tests.support.records import trajectory
from tests.support.tiny import ALPHABET, SPECIALS


def ids(text):
    return [len(SPECIALS) + ALPHABET.index(each) for each in text]


async def test_a_rollout_with_branches_is_shown_by_its_last_one(log, tiny_model):
    for version, answer in ((0, "3"), (9, "2")):
        attempts = [
            Segment(tokens=ids(text), logprobs=[-1], version=version, parent=0)
            for text in ("7", answer)
        ]
        segments = [Segment(tokens=ids("1+1?")), *attempts]
        for number in range(2):
            record = trajectory(f"g{version}", number, segments=segments)
            await log.write(Topic.TRAJECTORIES, record)
    lines = await before_and_after(log, tiny_model)
    assert lines[1::3] == ["  prompt: 1+1?"] * 2
    assert lines[2::3] == ["  reply:  3", "  reply:  2"]
