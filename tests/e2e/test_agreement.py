import pytest

from tests.support.cli import rollstream, tail


@pytest.mark.slow
def test_a_synchronous_run_on_two_ranks_is_exactly_on_policy(task, on_cluster):
    settings = [
        "staleness.run_ahead=0",
        "masker.spot_check=false",
        "rollout.temperature=0.7",
        "rollout.top_p=0.8",
        # Far tighter than IcePop, so that any disagreement would be masked.
        "rejection_sampling={metric: ratio, lower: 0.9999, upper: 1.0001}",
        "train.ranks=2",
        "train.zero_stage=3",
        "train.steps=4",
        "train.lr=3e-4",
    ]
    rollstream("up", "tiny.yaml", *on_cluster, *settings, cwd=task)

    events = tail("weights", "run", cwd=task)
    assert len({event["checksum"] for event in events}) == 4
    for metrics in (event["metrics"] for event in events):
        assert metrics["logprob_gap_max"] < 1e-4
        assert (metrics["lag_max"], metrics["masked_share"]) == (0, 0)

    samples = tail("samples", "run", cwd=task)
    assert len(samples) >= 16
    for sample in samples:
        segments = [segment for each in sample["trajectories"] for segment in each["segments"]]
        sampled = [logprob for segment in segments for logprob in segment.get("logprobs", [])]
        gaps = [abs(a - b) for a, b in zip(sampled, sample["scored_logprobs"], strict=True)]
        assert max(gaps) < 1e-4
        assert all(sample["keep"])
