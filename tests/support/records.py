"""Small records and recipes for tests."""

from rollstream.log.parts import Entry
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.records import Span, TrainerState, Weights
from rollstream.schemas.rollouts import Group, Sample, Segment, Trajectory
from rollstream.text.model_files import ModelFacts
from tests.support.tiny import CONTEXT, END, VOCAB_SIZE

FACTS = ModelFacts(vocab_size=VOCAB_SIZE, context_length=CONTEXT, end_tokens=frozenset([END]))


def recipe(**sections):
    return Recipe.model_validate({"run": {"name": "test"}, "model": {"path": "tiny"}} | sections)


def trajectory(group="g", number=0, reward=1.0, size=2, version=0, prompt=(2, 7, 3), **fields):
    reply = Segment(tokens=[8 + number % 8, END], logprobs=[-3.5, -4.0], version=version)
    defaults = {"rollout": f"{group}-{number}", "segments": [Segment(tokens=list(prompt)), reply]}
    return Trajectory(group=group, group_size=size, reward=reward, **defaults | fields)


def group(name="g", version=0, floor=0):
    pair = [trajectory(name, number, float(number), version=version) for number in range(2)]
    return Group(group=name, floor=floor, trajectories=pair, advantages=[-0.7, 0.7])


def sample(name="g", version=0, floor=0):
    return Sample(**dict(group(name, version, floor)) | {"type": "sample"}, keep=[True] * 4)


def weights(version, groups=(), uri="nowhere", checksum="none"):
    state = TrainerState(offsets=[0, 0], read_to=[0, 0], floor=0, trained=[])
    fields = {"uri": str(uri), "checksum": checksum, "spans": [], "trainer": state, "metrics": {}}
    return Weights(
        version=version, groups=list(groups), recipe_offset=0, rollbacks=0, lr_share=1.0, **fields
    )


def entry(record, offset=0, partition=0, time=0.0):
    return Entry(Span(partition=partition, first=offset, last=offset), "key", time, record)
