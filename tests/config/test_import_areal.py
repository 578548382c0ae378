"""`rollstream import-areal`, on configs in AReaL's format."""

import re
from pathlib import Path

import pytest
import yaml

from rollstream.cli.commands.writing import import_areal as command
from rollstream.config.loading import flatten, load_recipe
from rollstream.schemas.errors import InputError
from tests.support.areal import CONFIG
from tests.support.cli import rollstream

GROUP = "{mean_level: group, std_level: group, group_size: 6}"
DECOUPLED = "actor.use_decoupled_loss=true "


def changed(changes):
    """The config with `key=value` changes."""
    tree = yaml.load(CONFIG, yaml.BaseLoader)
    for change in re.split(r" (?=[\w.]+=)", changes):
        name, _, value = change.partition("=")
        *blocks, last = name.split(".")
        block = tree
        for each in blocks:
            block = block.setdefault(each, {})
        block[last] = yaml.safe_load(value)
    return yaml.safe_dump(tree)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Imports a config, and returns the report on one line."""
    monkeypatch.chdir(tmp_path)

    def run(config):
        Path("a.yaml").write_bytes(config.encode() if isinstance(config, str) else config)
        command(Path("a.yaml"), None)
        return " ".join(capsys.readouterr().out.split())

    return run


def settings(*overrides):
    return flatten(load_recipe(Path("a.rollstream.yaml"), overrides))


def test_areals_defaults_replace_ours(run):
    run(CONFIG)
    expected = {
        "run.name": "sums-v1-5-007",
        "run.seed": 1,
        "data.prompt_field": "question",
        "data.eval": "openai/gsm8k",
        "reward.function": "rollstream.producers.rewards.maths:reward",
        "rollout.group_size": 6,
        "rollout.top_k": None,
        "advantage.kl_ctl": 0.1,
        "advantage.reward_clip": 20,
        "advantage.reward_norm": None,
        "advantage.adv_norm": None,
        "advantage.drop_no_signal": False,
        "rejection_sampling": None,
        "loss.use_decoupled_loss": False,
        "staleness.run_ahead": 0,
        "train.minibatches": 4,
        "train.epochs": 3,
        "train.lr": 3e-6,
        "train.eps": 1e-7,
        "train.betas": [0.9, 0.95],
        "train.weight_decay": 0.01,
        "train.warmup": 0.001,
        "eval.every": 148,
        "eval.samples": 6,
    }
    assert expected.items() <= settings().items()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (
            "actor.reward_norm={mean_leave1out: true, mean_level: group, std_level: null}",
            {"algorithm": "rloo", "advantage.reward_norm.std_level": None},
        ),
        ("actor.reward_norm={}", {"advantage.reward_norm.mean_level": "batch"}),
        (
            "actor.overlong_reward_penalty=true actor.overlong_tokens=50 actor.ppo_n_minibatches=1",
            {"algorithm": "dapo", "loss.eps_clip_higher": None, "train.minibatches": 1},
        ),
        ("actor.use_sapo_loss=true", {"algorithm": "sapo", "loss.type": "sapo"}),
        (
            "actor.use_cispo_loss=true actor.eps_clip_higher=3",
            {"loss.type": "cispo", "loss.eps_clip": 0.2, "loss.eps_clip_higher": 3},
        ),
        (
            DECOUPLED + "actor.m2_threshold=0.1",
            {"loss.m2_threshold": 0.1, "loss.eps_clip": 0.2, "rejection_sampling": None},
        ),
        (
            DECOUPLED + "actor.prox_logp_method=reuse_train_logp",
            {"loss.prox_logp_method": "recompute", "train.minibatches": 1},
        ),
        (
            DECOUPLED + "actor.rejection_sampling={metric: binary_kl, upper: 2}",
            {"rejection_sampling.metric": "binary_kl", "rejection_sampling.upper": 2},
        ),
        (
            DECOUPLED + "actor.rejection_sampling={}",
            {"rejection_sampling.upper": 5},
        ),
        (
            f"critic.optimizer=${{actor.optimizer}} critic.path=a/b actor.reward_norm={GROUP}",
            {
                "algorithm": "ppo",
                "critic.lr": 3e-6,
                "critic.path": "a/b",
                "advantage.reward_norm.std_level": "group",
                "advantage.adv_norm": None,
            },
        ),
        (
            "actor.gae_lambda=areal.x.vapo_length_adaptive_gae actor.gae_lambda_kwargs.alpha=0.05",
            {"advantage.gae_lambda_by_length": "vapo", "advantage.gae_lambda_parameter": 0.05},
        ),
        (
            "actor.gae_lambda=0.95 ref.path=a/b",
            {"advantage.gae_lambda": 0.95, "reference.path": "a/b"},
        ),
        (
            "teacher.train.path=a/b teacher.rl_loss_weight=0 train_dataset.path=own/set",
            {"algorithm": "distill", "teacher.distill_loss_weight": 0.005, "data.eval": None},
        ),
        (
            "actor.use_lora=true actor.target_modules=[all-linear]",
            {"lora.rank": 32, "lora.alpha": 16, "lora.target_modules": []},
        ),
        (
            "actor.use_lora=true actor.target_modules=[linear_fc1]",
            {"lora.target_modules": ["gate_proj", "up_proj"]},
        ),
        (
            "total_train_steps=100 actor.optimizer.warmup_steps=5",
            {"train.steps": 100, "train.warmup": 0.05},
        ),
        ("total_train_steps=1000 actor.optimizer.warmup_steps=45", {"train.warmup": 45 / 225}),
        (
            "train_dataset.split=socratic valid_dataset.split=test",
            {"data.split": "socratic", "data.eval_split": "test"},
        ),
        ("valid_dataset.split=train", {"data.eval": None}),
        (
            "stats_logger.wandb={mode: offline, entity: us}",
            {"sinks.wandb.project": "sums v1.5", "sinks.wandb.entity": "us"}
            | {"sinks.wandb.mode": "offline", "sinks.tensorboard": False},
        ),
        ("stats_logger.wandb={mode: online, project: p}", {"sinks.wandb.project": "p"}),
        ("stats_logger.wandb={mode: disabled, project: p}", {"sinks.wandb.project": None}),
        ("stats_logger.wandb={mode: online, wandb_base_url: own}", {"sinks.wandb.project": None}),
        (
            "stats_logger.tensorboard.path=${cluster.fileroot}/curves",
            {"sinks.tensorboard": True, "sinks.wandb.project": None},
        ),
        ("train_dataset.type=SFT", {"algorithm": "sft"}),
        ("actor.c_clip=${oc.env:NOT_SET_ANYWHERE,null}", {"loss.c_clip": None}),
        ("seed=${oc.env:NOT_SET_ANYWHERE,${cluster.n_nodes}}", {"run.seed": 2}),
        ("which=n_nodes seed=${cluster.${which}}", {"run.seed": 2}),
        ("sizes=[4, 5] seed=${sizes[1]}", {"run.seed": 5}),
        (
            "rollout.agent.mode=online rollout.agent.turn_discount=0.9 gconfig.n_samples=1",
            {"gateway.discount": 0.9, "data.train": None},
        ),
        ("train_dataset.type=sft", {"algorithm": "sft", "advantage.kl_ctl": 0}),
        (
            "train_dataset={type: rw, path: Anthropic/hh-rlhf, max_length: 99, batch_size: 100}",
            {"algorithm": "reward_model", "train.groups_per_step": 100, "data.max_tokens": 99},
        ),
        (
            "train_dataset.type=dpo actor.loss_type=ipo actor.beta=0.3",
            {"algorithm": "ipo", "loss.beta": 0.3},
        ),
        ("actor.dtype=float16", {"model.dtype": "float16"}),
        ("actor.dtype=fp16", {"model.dtype": "float16"}),
        (
            "actor.eps_clip=${gconfig.top_p} seed=${..cluster.n_nodes}",
            {"loss.eps_clip": 1, "run.seed": 2},
        ),
    ],
)
def test_each_family(run, changes, expected):
    run(changed(changes))
    found = settings()
    assert {key: found[key] for key in expected} == expected


def test_no_key_is_dropped_in_silence(run):
    lost = {
        "gconfig.greedy=true": "gconfig.greedy: training samples",
        "actor.eps_clp=1": "actor.eps_clp: Rollstream has no such setting (is it eps_clip?)",
        "actor.recompute_logprob=true": "actor.recompute_logprob: without the decoupled",
        "actor.gae_lambda=my.rule": "actor.gae_lambda: a function of your own",
        "rollout.agent.admin_api_key=hunter2": "admin_api_key: secrets are not copied",
        "max_turns=3": "max_turns, other.beta1: not a setting of AReaL's trainer",
        "critic.optimizer=${other} other.beta1=0.5": "critic.optimizer.beta1: this model takes",
    }
    report = run(changed(" ".join(lost)))
    assert [line for line in lost.values() if line not in report] == []
    assert "cluster (2)" in report
    total, *shares = map(int, re.findall(r"\d+", re.search(r"Of \d+ keys.*?deployment", report)[0]))
    assert total == sum(shares) == 27
    assert "hunter2" not in report + Path("a.rollstream.yaml").read_text()


def test_what_the_user_must_add_is_all_that_the_recipe_lacks(run):
    report = run(changed("train_dataset.path=data/rows.jsonl valid_dataset=null"))
    assert "reward.function or agent.function" in report
    assert "data.train: data/rows.jsonl is neither a path" in report
    assert settings("data.train=own/set", "reward.function=own:reward")["train.epochs"] == 3


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ("actor.optimizer=null", "train.lr: the config has no actor.optimizer"),
        ("train_dataset.split=train[:9]", "train_dataset.split: data.split takes a whole split"),
        ("train_dataset.type=grpo", "train_dataset.type: not rl, sft, rw or dpo"),
        ("train_dataset.type=sft", "its columns are question and answer"),
        ("rollout.agent.mode=online", "train.steps: an online run has no epochs"),
        ("stats_logger.wandb={mode: online, wandb_base_url: own}", "WANDB_BASE_URL"),
        ("critic={}", "the critic has the policy's optimiser settings"),
        (
            "train_dataset.path=own/set total_train_steps=9 actor.optimizer.warmup_steps=3",
            "too short if the epochs end before step 9",
        ),
    ],
)
def test_a_guess_is_reported(run, changes, words):
    assert words in run(changed(changes))


@pytest.mark.parametrize(("files", "evaluates"), [("train test", True), ("train", False)])
def test_one_folder_may_hold_both_splits(run, tmp_path, files, evaluates):
    (tmp_path / "rows").mkdir()
    for name in files.split():
        (tmp_path / f"rows/{name}.jsonl").write_text('{"text": "a"}')
    run(changed("train_dataset={type: sft, path: rows}"))
    assert bool(settings()["data.eval"]) == evaluates


def test_a_config_builds_on_its_defaults(run):
    Path("base.yaml").write_text(CONFIG)
    run("defaults: [base@_global_, _self_]\nactor: {optimizer: {lr: 1e-4}}")
    assert (settings()["train.lr"], settings()["train.eps"]) == (1e-4, 1e-7)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_a_config_saved_on_windows(run, encoding):
    run(CONFIG.replace("\n", "\r\n").encode(encoding))
    assert settings()["train.lr"] == 3e-6


@pytest.mark.parametrize("name", ["Zo\u00eb", "Zoe\u0308", "Zoe \U0001f469\u200d\U0001f527"])
def test_a_name_that_no_topic_could_have(run, name):
    assert "run.name is Zoe," in run(changed(f"experiment_name={name} trial_name=null"))
    assert settings()["run.name"] == "Zoe"


def bomb(line):
    return "k0: &k0 {a: b}\n" + "".join(line.format(n=n + 1, m=n) + "\n" for n in range(25))


BAD = {
    "is empty": "# nothing\n",
    "is not one YAML mapping": "just words",
    "a.yaml:2: not valid YAML": "a: [1\nb: {",
    "indent with spaces": "actor:\n\tpath: x",
    "remove the Markdown fence": f"```yaml{CONFIG}```",
    "not UTF-8": b"a: \xe9\xff",
    "control characters": "a: b\x01cd",
    "at most 1,000,000 bytes": "#" * 1_000_001,
    "nested over 32": "a: " + "[" * 40 + "]" * 40,
    "a.yaml:2: found duplicate key a": "a: 1\na: 2",
    "a.yaml:1: could not determine a constructor": "a: !!python/name:os.getcwd ''",
    "no actor.path": "resources: {}",
    "circle: a -> b -> a": "a: ${b}\nb: x${a}",
    "a holds itself": "a:\n  b: ${a}",
    "a chain of over": "".join(f"k{n}: ${{k{n + 1}}}\n" for n in range(2000)),
    "defaults go in a circle": "defaults: [a]",
    "expansion exceeds the configured limit of 50000": bomb("k{n}: &k{n} [*k{m}, *k{m}]"),
    "a.yaml:1: YAML node expansion exceeds": bomb("k{n}: &k{n} {{<<: [*k{m}, *k{m}]}}"),
    "recursive aliases": "a: &a [*a]",
    "with its references": bomb("k{n}: {{a: '${{k{m}}}', b: '${{k{m}}}'}}"),
    "megabytes of text": bomb("k{n}: ${{k{m}}}${{k{m}}}").replace("{a: b}", "text", 1),
    "actor.path uses ${model}, which is not set": changed("actor.path=${model}"),
    "actor.optimizer.lr must be a number, not 'fast'": changed("actor.optimizer.lr=fast"),
    "seed must be a whole number, not null": changed("seed=null"),
    "actor.kl_ctl must be a number, not ['1']": changed("actor.kl_ctl=[1]"),
    "actor.adv_norm must be a block": changed("actor.adv_norm=true"),
    "actor.optimizer.lr is ???": changed("actor.optimizer.lr='???'"),
    "needs a resolver other than oc.env": changed("seed=${now:%Y}"),
    "seed uses ${oc.decode:'7'}, which needs a resolver": changed("seed=${oc.decode:'7'}"),
    "full_key: seed": changed("seed=${actor"),
    "actor.path uses ${gconfig}, which is not a single value": changed("actor.path=a/${gconfig}"),
    "a.yaml: its defaults name base.yaml": "defaults: [base]",
    "mode must be inline, subproc or online": changed("rollout.agent.mode=onlin"),
    "beta1 and beta2 (our train.betas)": changed("actor.optimizer.beta2=1.5"),
    "(see actor.gae_lambda_kwargs.alpha)": changed("actor.gae_lambda=vapo_length_adaptive_gae"),
    "gconfig must be a block": changed("gconfig=4"),
    "gconfig.n_samples (our rollout.group_size)": changed("gconfig.n_samples=0"),
    "sapo needs use_decoupled_loss=false": changed(DECOUPLED + "actor.use_sapo_loss=true"),
}


@pytest.mark.integration
@pytest.mark.parametrize("message", BAD)
def test_a_bad_config_writes_nothing(run, message):
    with pytest.raises(InputError, match=re.escape(message)):
        run(BAD[message])
    assert not Path("a.rollstream.yaml").exists()


@pytest.mark.integration
def test_the_command_never_overwrites(tmp_path):
    (tmp_path / "a.yaml").write_text(CONFIG)
    rollstream("import-areal", "a.yaml", "--output", "b.yaml", cwd=tmp_path)
    assert load_recipe(tmp_path / "b.yaml").train.lr == 3e-6
    refused = rollstream("import-areal", "a.yaml", "--output", "a.yaml", cwd=tmp_path, code=2)
    assert "a.yaml exists already" in refused.stderr
    assert (tmp_path / "a.yaml").read_text() == CONFIG
