import json
import math
import subprocess
import sys

import pytest

from rollstream.consumers import closed
from rollstream.log.control import begin_run
from rollstream.log.topics import Topic
from rollstream.runs.attach import AttachedRun
from rollstream.runs.masks import read_report
from rollstream.schemas.errors import InputError
from rollstream.schemas.records import Drop
from rollstream.schemas.rollouts import Sample, Segment
from tests.support.cli import rollstream
from tests.support.records import sample, trajectory, weights

# A token's version, and its probability for the sampler and for the masker at version 5.
STEADY = (5, 0.95, 0.95)
HALVED = (5, 0.6, 0.2)  # ratio 1/3, binary KL 0.38
RARE_AND_RISEN = (4, 1e-6, 1e-3)  # ratio 1000, binary KL 0.006
BECAME_LIKELY = (1, 0.002, 0.5)  # ratio 250, binary KL 2.4
UNRECORDED = (1, math.nan, 0.5)


def scored(name, *rollouts, floor=0):
    def segments(tokens):
        sampled = [Segment(tokens=[8], logprobs=[math.log(b)], version=v) for v, b, _ in tokens]
        return [Segment(tokens=[2, 7]), *sampled]

    masker = [math.log(x) for tokens in rollouts for _, _, x in tokens]
    return Sample(
        group=name,
        floor=floor,
        trajectories=[trajectory(name, n, segments=segments(t)) for n, t in enumerate(rollouts)],
        advantages=[0.0] * len(rollouts),
        keep=[True] * len(masker),
        scored_logprobs=masker,
        scored_version=5,
    )


def named(report, name):
    (mask,) = [each for each in report["masks"] if name in each["names"]]
    return mask


def filled(counts):
    return {name: count for name, count in counts.items() if count}


@pytest.fixture
async def drifted(log):
    first = scored("a", [BECAME_LIKELY, RARE_AND_RISEN, STEADY], [UNRECORDED, STEADY])
    for each in (first, scored("b", [HALVED, STEADY], [STEADY, STEADY]), first, sample("unscored")):
        await log.write(Topic.SAMPLES, each)
    for group, reason in (("c", "all_masked"), ("c", "all_masked"), ("d", "stale")):
        await log.write(Topic.DROPS, Drop(group=group, stage="masker", reason=reason))
    for version, (sampled, kept) in enumerate([(10.0, 5.0), (30.0, 30.0)], 1):
        metrics = {"sampled_tokens": sampled, "kept_tokens": kept}
        await log.write(Topic.WEIGHTS, weights(version).model_copy(update={"metrics": metrics}))
    return log


async def test_each_mask_is_counted_by_lag_and_by_probability(drifted, make_recipe, tmp_path):
    await begin_run(drifted, make_recipe())
    where = [drifted.name, "--bootstrap", drifted.cluster.bootstrap]
    report = json.loads(rollstream("masks", *where, "--json", cwd=tmp_path).stdout)

    assert (report["samples"], report["unscored_samples"], report["non_finite_tokens"]) == (2, 1, 1)
    assert (report["wholly_masked_groups"], report["trainer_masked_share"]) == (1, 5 / 40)
    assert filled(report["tokens"]["by_lag"]) == {"0": 6, "1": 1, "3-4": 1}
    icepop, kpop = named(report, "IcePop"), named(report, "KPop")
    assert (icepop["masked_share"], icepop["capped"]) == (3 / 8, 0)
    assert filled(icepop["masked"]["by_lag"]) == {"0": 1, "1": 1, "3-4": 1}
    rare = {"<0.001": 1, "0.001-0.01": 1}
    assert filled(icepop["masked"]["by_probability"]) == rare | {"0.5-0.9": 1}
    assert (kpop["masked_share"], kpop["capped"]) == (1 / 8, 1)
    assert filled(kpop["masked"]["by_lag"]) == {"3-4": 1}
    assert filled(kpop["masked"]["by_probability"]) == {"0.001-0.01": 1}
    assert filled(named(report, "this run")["masked"]["by_probability"]) == rare


async def test_the_tables_give_shares_of_each_column(drifted, make_recipe, tmp_path):
    await begin_run(drifted, make_recipe())
    where = [drifted.name, "--bootstrap", drifted.cluster.bootstrap]
    text = rollstream("masks", *where, cwd=tmp_path).stdout
    by_lag, by_probability = [
        line.partition("(IcePop)")[2].split() for line in text.splitlines() if "IcePop" in line
    ]
    assert by_lag == ["0", "37.50", "16.67", "100.00", "100.00"]
    assert by_probability == ["100.00", "100.00", "100.00", "0"]
    assert "steps masked 12.50%" in text
    assert "no sample to count: 1 here" in text


async def test_a_mask_over_sequences_judges_each_rollout(drifted, make_recipe):
    own = {"level": "sequence", "lower": 0.7, "upper": 2}
    report = await read_report(AttachedRun(drifted, make_recipe(rejection_sampling=own)))
    assert named(report.as_dict(), "this run")["masked"]["total"] == 3 + 2


async def test_repeats_are_known_without_remembering_every_group(log, make_recipe, monkeypatch):
    held = []
    forget = closed.ClosedGroups.forget

    def watched(self, reread_from):
        forgotten = forget(self, reread_from)
        held.append(sum(self.mark(f"ticket-{n}") is not None for n in range(20)))
        return forgotten

    monkeypatch.setattr(closed.ClosedGroups, "forget", watched)
    for number in [*range(20), *range(20)]:
        await log.write(Topic.SAMPLES, scored(f"ticket-{number}", [STEADY], floor=number))
    assert (await read_report(AttachedRun(log, make_recipe()))).survey.samples == 20
    assert max(held) == 1


async def test_a_run_without_scored_tokens_is_told_why(log, make_recipe):
    async def refused(words, **sections):
        with pytest.raises(InputError, match=words):
            await read_report(AttachedRun(log, make_recipe(**sections)))

    await refused("no sample is on its log")
    await refused("masker did not score", masker={"score": False})
    await refused("masker did not score", rejection_sampling=None)
    await refused(r"offline \(sft\)", algorithm="sft", data={"train": "chats.jsonl"})
    await log.write(Topic.DROPS, Drop(group="g", stage="masker", reason="all_masked"))
    await refused("wholly masked")
    await log.write(Topic.SAMPLES, sample())
    await refused("masker did not score")


@pytest.mark.integration
def test_neither_masks_nor_best_imports_torch():
    modules = "rollstream.cli.commands.masks, rollstream.cli.commands.results"
    script = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
