"""Every objective's gradient: the same however the batch is cut, and right by a plain reference."""

import numpy as np
import pytest
import torch

from rollstream.model.loading import load_model
from rollstream.model.scorer import ValueScorer
from rollstream.schemas.errors import InputError, RunFailed
from tests.support import reference_trainer as reference
from tests.support.rank_pool import SHARDED
from tests.support.reference_trainer import flat, make_batch, make_sample, relative_error
from tests.support.tiny import write_tiny_model
from tests.support.trainer_cases import CASES, off_policy, with_slow

RATE = 0.25
PLAIN_DESCENT = {"betas": (0, 0), "eps": 1e9, "lr": RATE * 1e9, "max_grad_norm": None}
PLUGINS = """
def ranks(rewards, rollouts):
    return [r * len(each.tokens) for r, each in zip(rewards, rollouts)]

def first_only(prox, behaviour):
    return prox == prox[0]

def by_sequence(tokens):
    return -tokens.advantages * tokens.logprobs / len(tokens.logprobs)

def one_number(tokens):
    return tokens.logprobs.sum()

def broken(rewards, rollouts):
    return 1 / 0
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("sharded"), **SHARDED)


@pytest.fixture(scope="module")
def plugins(tmp_path_factory):
    path = tmp_path_factory.mktemp("plugins") / "own.py"
    path.write_text(PLUGINS)
    return path


@pytest.fixture(scope="module")
def groups(folder):
    return list(map(off_policy, make_batch(reference.load(folder))))


@pytest.fixture(scope="module")
def pairs(folder):
    lengths = [[3, 9], [1, 2], [7, 4]]
    return [off_policy(make_sample(reference.load(folder), *each)) for each in enumerate(lengths)]


def movement(ranks, samples, steps=1):
    (before, *_) = ranks.weights()
    metrics = [ranks.step(samples, None, 3)[0] for _ in range(steps)]
    (after, *_) = ranks.weights()
    return (flat(before) - flat(after)) / RATE, metrics[-1]


@pytest.mark.parametrize(
    "name", with_slow(CASES, "lora_ppo", "ipo", "cispo", "sapo", "dapo", "dppo", "loglinear")
)
def test_the_update_does_not_depend_on_the_cut(pool, folder, groups, pairs, name):
    """Two steps, since a new head or adapter lets no gradient through in its first."""
    samples = pairs if name in ("reward_model", "dpo", "ipo") else groups
    settings = PLAIN_DESCENT | {"lr": 1e7, "sections": CASES[name]}
    pool(1).start(folder, **settings)
    whole, metrics = movement(pool(1), samples, steps=2)
    pool(2).start(
        folder, zero_stage=3, micro_batch_tokens=1, gradient_checkpointing=True, **settings
    )
    cut, cut_metrics = movement(pool(2), samples, steps=2)
    assert whole.norm() > 0
    assert relative_error(cut, whole) < 2e-3
    del metrics["packed_tokens"], cut_metrics["packed_tokens"]
    assert cut_metrics == pytest.approx(metrics, rel=2e-3, abs=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_a_gpu_makes_the_same_update(pool_on, folder, groups, pairs, name):
    samples = pairs if name in ("reward_model", "dpo", "ipo") else groups
    moves = []
    for ranks in (pool_on(1, "cpu"), pool_on(1, "gpu")):
        ranks.start(folder, sections=CASES[name], **PLAIN_DESCENT | {"lr": 1e7})
        moves.append(movement(ranks, samples, steps=2)[0])
    assert relative_error(*moves) < 1e-2


def tokens_of(model, samples):
    """Every sampled token's columns, with the model's own from plain forward passes."""
    rows = []
    for sample in samples:
        frozen = zip(sample.reference_logprobs, sample.teacher_logprobs, strict=True)
        for t, advantage in zip(sample.trajectories, sample.advantages, strict=True):
            for context, segment in reference.sampled_segments(t):
                ids = segment.tokens.tolist()
                logits = model(torch.tensor([context + ids])).logits[0, len(context) - 1 : -1]
                policy = torch.distributions.Categorical(logits=logits / segment.temperature)
                own = zip(policy.log_prob(torch.tensor(ids)), policy.entropy(), strict=True)
                for (theta, entropy), b in zip(own, segment.logprobs, strict=True):
                    rest = torch.tensor([b, advantage, *next(frozen)], dtype=torch.float32)
                    rows.append(torch.stack([theta, entropy, *rest]))
    return torch.stack(rows).T


def assert_gradient(ranks, model, samples, loss):
    moved, metrics = movement(ranks, samples)
    loss.backward()
    assert relative_error(moved, flat(reference.gradients(model))) < 1e-3
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    return metrics


def test_kl_entropy_and_a_teacher_beside_the_policy_loss(pool, folder, groups):
    model = reference.load(folder)
    theta, entropy, b, advantage, frozen, teacher = tokens_of(model, groups)
    ratio, gap = (theta - b).exp(), theta - frozen
    k3 = ratio.detach() * ((-gap).exp() - 1 + gap)
    pull = ratio * (teacher - theta.detach())
    pool(1).start(folder, sections=CASES["regularised"], **PLAIN_DESCENT)
    loss = (-advantage * ratio + 0.3 * k3 - 0.2 * entropy - 0.7 * pull).mean()
    metrics = assert_gradient(pool(1), model, groups, loss)
    assert metrics["entropy"] == pytest.approx(entropy.mean().item())


def test_dppo_bounds_the_change_from_the_samplers_probabilities(pool, folder, groups):
    model = reference.load(folder)
    theta, _, b, advantage, *_ = tokens_of(model, groups)
    trusted = (theta.exp() - b.exp()) * advantage.sign() <= CASES["dppo"]["loss"]["eps_clip"]
    assert 0.5 < trusted.float().mean() < 0.9
    pool(1).start(folder, sections=CASES["dppo"], **PLAIN_DESCENT)
    losses = -advantage * trusted * (theta - b).exp().detach() * theta
    assert_gradient(pool(1), model, groups, losses.mean())


def test_the_second_minibatch_is_clipped_around_the_steps_first_weights(pool, folder, groups):
    model, samples = reference.load(folder), groups[:2]
    start, prox = (
        flat(reference.weights(model)),
        [tokens_of(model, [s])[0].detach() for s in samples],
    )
    for sample, x in zip(samples, prox, strict=True):
        theta, _, b, advantage, *_ = tokens_of(model, [sample])
        ratio = (theta - x).exp()
        losses = -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
        model.zero_grad()
        ((x - b).exp() * losses).mean().backward()
        torch.optim.SGD(model.parameters(), RATE).step()
    assert ((ratio - 1).abs() > 0.2).sum() > 3
    pool(1).start(folder, minibatches=2, **PLAIN_DESCENT)
    expected = (start - flat(reference.weights(model))) / RATE
    assert relative_error(movement(pool(1), samples)[0], expected) < 1e-3


def test_the_users_own_advantage_mask_and_loss(pool, folder, groups, plugins):
    model, rollouts = reference.load(folder), [t for s in groups for t in s.trajectories]
    theta, _, b, *_ = tokens_of(model, groups)
    lengths = np.array([t.sampled_count for t in rollouts])
    firsts = (lengths.cumsum() - lengths).tolist()
    advantage = torch.tensor(lengths * [t.reward for t in rollouts])
    loss = -(advantage * (theta * (theta.detach() - b).exp())[firsts]).sum() / len(b)
    own = {"mask_function": f"{plugins}:first_only", "function": f"{plugins}:by_sequence"}
    sections = {"advantage": {"function": f"{plugins}:ranks"}, "loss": own}
    pool(2).start(folder, sections=sections, micro_batch_tokens=20, **PLAIN_DESCENT)
    assert assert_gradient(pool(2), model, groups, loss)["kept_tokens"] == len(rollouts)


@pytest.mark.parametrize(
    ("block", "function", "cause"),
    [("loss", "one_number", "one loss for each token"), ("advantage", "broken", r"own\.py:15")],
)
def test_a_faulty_function_is_named(pool, folder, groups, plugins, block, function, cause):
    pool(1).start(folder, sections={block: {"function": f"{plugins}:{function}"}})
    with pytest.raises(RunFailed, match=cause):
        pool(1).step(groups)


@pytest.mark.parametrize("name", ["ppo", "lora_ppo"])
def test_a_checkpoint_holds_the_critic_for_any_layout(pool, folder, groups, tmp_path, name):
    pool(2).start(folder, sections=CASES[name], zero_stage=2, lr=1e-3)
    first, _ = pool(2).step(groups)
    pool(2).save_checkpoint(tmp_path / "checkpoint")
    expected, _ = pool(2).step(groups)
    pool(1).start(folder, sections=CASES[name], lr=1e-3)
    pool(1).load_checkpoint(tmp_path / "checkpoint")
    (found,) = pool(1).step(groups)
    assert found["critic_loss"] < first["critic_loss"]
    for metric in ("loss", "critic_loss", "critic_value_mean"):
        assert found[metric] == pytest.approx(expected[metric], rel=1e-3, abs=1e-5)


def test_lora_names_the_layers_that_it_can_adapt(pool, folder):
    with pytest.raises(InputError, match=r"'lm_head', but .* are q_proj, k_proj"):
        pool(1).start(folder, sections={"lora": {"target_modules": ["lm_head"]}})


@pytest.mark.integration
def test_values_lie_before_each_token_and_at_the_end(folder, groups):
    model = load_model(folder, torch.device("cpu"), torch.float32, "scalar or new")
    torch.nn.init.normal_(model.score.weight)
    trajectories, before, final = groups[1].trajectories, [], []
    for trajectory in trajectories:
        for context, segment in reference.sampled_segments(trajectory):
            ids = torch.tensor([context + segment.tokens.tolist()])
            values = model.score(model.model(ids).last_hidden_state)[0, len(context) - 1 :, 0]
            before.append(values[:-1])
        final.append(values[-1])
    scorer = ValueScorer(model)
    assert scorer.self_check() is None
    expected = (torch.cat(before), torch.stack(final))
    torch.testing.assert_close(tuple(scorer(trajectories)), expected, atol=1e-4, rtol=0)
