from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollstream.config.loading import load_recipe, override_recipe
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.keys import KEYS, SET_KEYS

MODEL = "model:\n  path: org/model\n"


@pytest.fixture
def load(tmp_path):
    def load(text="", *overrides, name="recipe.yaml"):
        path = tmp_path / name
        path.write_bytes(text if isinstance(text, bytes) else (MODEL + text).encode())
        recipe = load_recipe(path, overrides)
        assert Recipe.model_validate_json(recipe.model_dump_json()) == recipe
        return recipe

    return load


def refusal(load, *arguments):
    with pytest.raises(InputError) as error:
        load(*arguments)
    assert "\n" not in str(error.value)
    return str(error.value)


def test_the_key_decides_the_type(load):
    recipe = load("run: {name: 007, seed: 010}\ntrain: {lr: 1e-5}\ndata: {system: no}\n")
    assert (recipe.run.name, recipe.run.seed) == ("007", 10)
    assert (recipe.train.lr, recipe.data.system) == (1e-5, "no")


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("run.name=007", "007"),
        ("data.system=a: b # c", "a: b # c"),
        ('data.system="a: b"', "a: b"),
        ("data.system='null'", "null"),
        ("data.system=null", None),
        (r"data.suffix= Use \boxed{}, x=1", r" Use \boxed{}, x=1"),
        (r'data.suffix="\boxed{}"', r"\boxed{}"),
        ("data.suffix=$${x}", "${x}"),
        ("data.fields=a,b", ["a", "b"]),
        ("data.fields=[]", []),
        ("train.betas=[0.8, 0.9]", (0.8, 0.9)),
        ("train.lr=3e-4", 3e-4),
        ("masker.score=false", False),
        ("kafka.bootstrap=", None),
        ("kafka.bootstrap=a:1, [::1]:9092", "a:1,[::1]:9092"),
    ],
)
def test_an_override_sets_its_value(load, override, value):
    section, key = override.partition("=")[0].split(".")
    assert getattr(getattr(load("", override), section), key) == value


def test_blocks_switch_off_and_on_in_the_order_given(load):
    kpop = "rejection_sampling: {metric: binary_kl, upper: 2}\n"
    assert load(kpop, "rejection_sampling=null").rejection_sampling is None
    again = load(kpop, "rejection_sampling=null", "rejection_sampling.upper=3").rejection_sampling
    assert (again.metric, again.upper) == ("ratio", 3)
    assert load("", "advantage.adv_norm={}").advantage.adv_norm.mean_level == "batch"
    assert load("train:\n  # steps: 3\n").train.steps == 100


def test_references_see_overrides_and_defaults(load):
    text = (
        "run:\n  name: g${rollout.group_size}-s${train.steps}\n"
        "rollout:\n  max_batch: ${train.steps}\n  top_k: ${staleness.max_lag}\n"
    )
    recipe = load(text, "train.steps=7")
    assert (recipe.run.name, recipe.rollout.max_batch, recipe.rollout.top_k) == ("g8-s7", 7, None)


def test_anchors_merges_and_dotted_keys(load):
    recipe = load(
        "train.steps: 3\nadvantage:\n  reward_norm: &n {eps: 0.5, std_level: null}\n"
        "  adv_norm: {<<: *n, eps: 0.25}\n"
    )
    norm = recipe.advantage.adv_norm
    assert (recipe.train.steps, norm.eps, norm.std_level) == (3, 0.25, None)


@pytest.mark.parametrize(
    ("stem", "name"), [("my run.v2", "my-run-v2"), ("_x", "x"), ("数学", "run")]
)
def test_the_run_is_named_after_the_file(load, stem, name):
    assert load("run:\n  dir: /out/${run.name}\n", name=f"{stem}.yaml").run.dir == Path(
        "/out", name
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_files_as_windows_saves_them(load, encoding):
    text = "---\n" + MODEL + "data:\n  system:\tSé bref\t# a tab\n---\n"
    assert load(text.replace("\n", "\r\n").encode(encoding)).data.system == "Sé bref"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("trian:\n  lr: 1\n", ":3: unknown key 'trian': did you mean train?"),
        ("train:\n  step: 1\n", ":4: unknown key 'train.step': did you mean train.steps?"),
        ("train:\n  group_size: 4\n", "did you mean rollout.group_size?"),
        ("train:\n  learning_rate: 1\n", "did you mean train.lr?"),
        ("lr: 1\n", "did you mean train.lr?"),
        ("advantage:\n  reward_norm:\n    meanlevel: group\n", "advantage.reward_norm.mean_level?"),
        ("masker:\n  xyzzy: 1\n", "masker takes score"),
        ("train:\n  lr: 1\n  lr: 2\n", ":5: train.lr is set twice"),
        ("model:\n  device: cpu\n", ":3: model is set twice"),
        ("train:\n\tlr: 1\n", ":4: indent with spaces"),
        ("train:\n  steps: true\n", ":4: train.steps must be a valid integer (got 'true')"),
        ("train:\n  lr: yes\n", ":4: train.lr must be a valid number"),
        ("train:\n  lr: nan\n", ":4: train.lr must be a finite number"),
        ("train:\n  steps: 0\n", ":4: train.steps must be greater than or equal to 1"),
        ("train:\n  steps:\n", ":4: train.steps needs a value"),
        ("train:\n  betas: [0.9]\n", ":4: train.betas must have more items"),
        ("train: 5\n", ":3: train is a block"),
        ("data:\n  system: a: b\n", ":4: not valid YAML"),
        ('data:\n  suffix: "\\boxed{}"\n', "use 'single quotes'"),
        ("data:\n  system: !!python/name:os.getcwd ''\n", ":4: data.system takes one plain value"),
        ("data:\n  system: \x01\n", ":4: YAML allows no control characters"),
        ("data:\n  system: ${train.step}\n", "did you mean train.steps?"),
        ("data:\n  system: x${data.subset}\n", "${data.subset}, which is not set"),
        ("data:\n  system: ${data.suffix}\n  suffix: x${data.system}\n", ":4: references go in a"),
        ("kafka:\n  bootstrap: localhost\n", ":4: kafka.bootstrap must be host:port"),
        ("kafka:\n  bootstrap: kafka://a:9092\n", "must be host:port"),
        ("kafka:\n  bootstrap: a:99999\n", "must be host:port"),
        ("run:\n  name: a.b\n", ":4: run.name must be 1 to 100 letters"),
        ("reward:\n  function: reward.py\n", ":4: reward.function must be file.py:function"),
        ("staleness:\n  max_lag: 1\n", ":4: in staleness, max_lag (1) is below run_ahead (2)"),
        ("rollout:\n  group_size: 1\n", "set rollout.group_size to 2 or more"),
        ("---\ntrain: {}\n", ":4: a recipe is one YAML document"),
        (b"```yaml\nmodel: {path: a}\n```\n", ":1: remove the Markdown fence"),
        (b"", "a recipe is a YAML mapping"),
        (b"train: {}\n", "model.path is required"),
        (b"model:\n  path: caf\xe9\n", ":2: this is not UTF-8"),
    ],
)
def test_a_bad_file_gets_one_message(load, text, message):
    assert message in refusal(load, text)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.step=3", "did you mean train.steps?"),
        ("trian.lr=3", "did you mean train.lr?"),
        ("train.steps", "write it as key=value"),
        ("train.steps=true", "train.steps must be a valid integer"),
        ("train.steps=[", "not valid YAML"),
        ("rejection_sampling.metric=kpop", "'binary_kl'"),
    ],
)
def test_a_bad_override_is_named(load, override, message):
    assert refusal(load, "", override).startswith(f"override {override}: ")
    assert message in refusal(load, "", override)


def test_bombs_are_refused(load):
    lists = [f"&a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 30)]
    assert "one plain value" in refusal(load, f"data:\n  fields: [&a0 x, {', '.join(lists)}]\n")
    assert "cannot merge another" in refusal(load, "train: &t {<<: *t}\n")
    assert "levels deep" in refusal(load, "train: " + "[" * 20 + "]" * 20)
    assert ":3: " in refusal(load, "train: " + "[" * 500_000)
    assert "at most 1,000,000 bytes" in refusal(load, "#" * 1_000_000)
    growing = (
        f"data:\n  subset: {'x' * 1000}\n  system: {'${data.subset}' * 1000}\n"
        f"  suffix: {'${data.system}' * 1000}\n"
    )
    assert "expands to megabytes" in refusal(load, growing)


def test_text_copied_from_a_web_page(load):
    assert load("data:\xa0\n\xa0\xa0system:\xa0a\xa0b\n").data.system == "a\xa0b"


def test_a_missing_recipe(tmp_path):
    with pytest.raises(InputError, match=r"cannot read the recipe .*absent\.yaml"):
        load_recipe(tmp_path / "absent.yaml")


def test_where_paths_are_looked_for(load, tmp_path, monkeypatch):
    work = tmp_path / "work"
    work.mkdir()
    monkeypatch.chdir(work)
    for file in (tmp_path / "both.jsonl", work / "both.jsonl", work / "r.py", tmp_path / "s.py"):
        file.touch()
    text = "data:\n  train: both.jsonl\nreward:\n  function: r.py:f\nrun:\n  dir: out\n"

    recipe = load(text)
    assert recipe.data.train == str(tmp_path / "both.jsonl")
    assert recipe.reward.function == f"{work}/r.py:f"
    assert (recipe.model.path, recipe.run.dir) == ("org/model", work / "out")

    recipe = load(text, "data.train=both.jsonl", "reward.function=s.py:f")
    assert recipe.data.train == str(work / "both.jsonl")
    assert recipe.reward.function == f"{tmp_path}/s.py:f"


@pytest.mark.parametrize("path", ["train.jsonl", "data/train.json", "./data", "a/b/c", "/absent"])
def test_a_missing_path_is_not_taken_for_a_hub_name(load, path):
    message = refusal(load, f"data:\n  train: {path}\nreward:\n  function: a.b:f\n")
    assert f"recipe.yaml:4: data.train names {path}, which does not exist" in message


FRAGMENTS = [
    *"[]{}:,&*!|>'\"#-~/. \n\t0a",
    "null",
    "1e9",
    "<<",
    "${",
    "${run.name}",
    "${data.fields}",
]


ALL_KEYS = [*sorted(KEYS), "data.mix.a", *(f"data.mix.a.{key}" for key in SET_KEYS)]


@given(st.sampled_from(ALL_KEYS), st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join))
def test_any_value_loads_or_is_refused_cleanly(tmp_path_factory, key, value):
    path = tmp_path_factory.getbasetemp() / "fuzz.yaml"
    for text, overrides in ((f"{key}: {value}\n", []), ("", [f"{key}={value}"])):
        path.write_text(MODEL + text)
        try:
            recipe = load_recipe(path, overrides)
        except InputError:
            continue
        assert Recipe.model_validate_json(recipe.model_dump_json()) == recipe


def test_template_variables_have_the_types_that_they_are_written_in(load):
    text = "  chat_template_kwargs: {enable_thinking: false, effort: low, budget: 12, id: '12'}\n"
    variables = {"enable_thinking": False, "effort": "low", "budget": 12, "id": "12"}
    assert load(text).model.chat_template_kwargs == variables
    assert load(text, "model.chat_template_kwargs={a: true}").model.chat_template_kwargs == {
        "a": True
    }
    one = load(text, "model.chat_template_kwargs.budget=3")
    assert one.model.chat_template_kwargs == variables | {"budget": 3}
    assert "one plain value" in refusal(load, "", "model.chat_template_kwargs.a=[1]")


def test_an_online_run_has_no_lag_limit_and_does_not_wait_for_a_full_batch(load):
    online, offline = load("gateway: {}\n"), load()
    assert (online.lag_limit > 10**6, online.batch_wait) == (True, 60)
    assert (offline.lag_limit, offline.batch_wait) == (8, None)
    assert load("gateway: {}\n", "staleness.max_lag=5").lag_limit == 5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["agent.remote=true"], "agent needs data.train"),
        (["agent.remote=true", "agent.command=x", "data.train=a/b"], "exactly one"),
        (["agent.remote=true", "data.train=a/b", "reward.function=m:f"], "sets its own rewards"),
        (["data.eval=a/b"], "data.eval needs reward.function"),
        (["gateway.serve=promoted", "data.train=a/b", "reward.function=m:f"], "for online runs"),
        (["gateway.max_age=60"], "3 times rating_window"),
        (["gateway.forward={url: nowhere, key_env: K}"], "gateway.forward.url must be http"),
        (["gateway.admin_key=k", "data.system=${gateway.admin_key}"], "off the log"),
        (["model.chat_template=lost.jinja"], "does not exist"),
    ],
)
def test_settings_for_agents_that_cannot_work(load, overrides, message):
    assert message in refusal(load, "", *overrides)


MIX = """\
data:
  system: Be brief.
  mix:
    maths: {path: maths.jsonl, weight: 3, reward: 'r.py:f', columns: {prompt: 2024, answer: no}}
    chat-2: {path: org/chat, reward: 'm:f', eval: maths.jsonl, suffix: '$${x} ${data.system}'}
"""


@pytest.fixture
def mix_files(tmp_path):
    for name in ("maths.jsonl", "r.py"):
        (tmp_path / name).touch()


def test_the_sets_of_a_mix_have_their_own_paths_and_settings(load, tmp_path, mix_files):
    data = load(MIX).data
    assert data.own_rewards == {"maths": f"{tmp_path}/r.py:f", "chat-2": "m:f"}
    assert (data.has_tasks, data.has_eval, data.name) == (True, True, "the mix of chat-2, maths")
    maths, chat = data.of_set("maths"), data.of_set("chat-2")
    assert (maths.train, maths.eval) == (f"{tmp_path}/maths.jsonl", None)
    assert (maths.columns, maths.system) == ({"prompt": "2024", "answer": "no"}, "Be brief.")
    assert (chat.train, chat.eval, chat.suffix) == ("org/chat", maths.train, "${x} Be brief.")


@pytest.mark.parametrize("of_a_run", [False, True])
def test_overrides_change_add_and_remove_sets(load, mix_files, of_a_run):
    def data(*overrides):
        return (override_recipe(load(MIX), overrides) if of_a_run else load(MIX, *overrides)).data

    assert data("train.lr=1") == load(MIX).data
    changed = data("data.mix.maths.weight=0.5", "data.mix.maths.columns.prompt=q").mix["maths"]
    assert (changed.weight, changed.columns) == (0.5, {"prompt": "q", "answer": "no"})
    assert data("data.mix.new={path: a/b, reward: 'm:g'}").own_rewards["new"] == "m:g"
    without = data("data.mix.chat-2=null")
    assert (list(without.mix), without.has_eval) == (["maths"], False)
    assert data("data.mix=null", "data.train=a/b", "reward.function=m:f").name == "a/b"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.train=a/b", "train and mix both say what to train on"),
        ("data.eval=a/b", "move eval to data.mix.NAME.eval"),
        ("data.holdout=3", "holdout and a set's eval"),
        ("data.mix.maths.wieght=2", "did you mean data.mix.maths.weight?"),
        ("data.mix.maths.weight=0", "data.mix.maths.weight must be greater than 0"),
        ("data.mix.maths.path=lost.csv", "data.mix.maths.path names lost.csv, which does not"),
        ("data.mix.maths.reward=null", "the set maths of data.mix needs a reward"),
        ("data.mix.maths.columns={prompt: ''}", "data.mix.maths.columns must have at least 1"),
        ("data.mix.new.weight=2", "data.mix.new.path is required"),
        ("data.mix.a b.path=a/b", "a set's name is 1 to 64 letters"),
        ("data.mix.new=a.jsonl", "a block of settings, such as data.mix.new.path"),
        ("data.mix=[a, b]", "data.mix takes named sets"),
    ],
)
def test_a_bad_mix_gets_one_message(load, mix_files, override, message):
    assert message in refusal(load, MIX, override)


def test_a_dict_loads_as_the_file_that_says_the_same(load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text("")
    values = {
        "model.path": "org/model",
        "reward.function": "rewards:reward",
        "model": {
            "chat_template_kwargs": {"think": np.False_, "effort": np.int64(3), "mode": "1e-5"}
        },
        "data": {"train": Path("rows.jsonl"), "system": "Take ${train.steps} steps."},
        "train": {"lr": np.float32(1e-5), "steps": np.int64(7), "betas": (0.5, 0.75)},
    }
    text = """\
  chat_template_kwargs: {think: false, effort: 3, mode: '1e-5'}
reward: {function: 'rewards:reward'}
data: {train: rows.jsonl, system: 'Take ${train.steps} steps.'}
train: {lr: 1e-5, steps: 7, betas: [0.5, 0.75]}
"""
    assert load_recipe(values, name="my recipe") == load(text, name="my recipe.yaml")
    assert load_recipe(values | {"run.name": "own"}, name="other").run.name == "own"


@pytest.mark.integration
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"train": {"step": 3}}, "unknown key 'train.step': did you mean train.steps?"),
        ({"train": {"steps": 2.5}}, "train.steps must be a valid integer (got '2.5')"),
        ({"train": {"lr": True}}, "train.lr must be a valid number"),
        ({"train": 3}, "train is a block of settings"),
        ({"train": {"lr": 1}, "train.lr": 2}, "train.lr is set twice"),
        ({"reward": {"function": len}}, "reward.function takes text, a path, a number"),
        ({"data": {"system": "x" * 10**6}}, "a recipe holds at most 1,000,000 characters"),
        ({"data": [[[[0] * 100] * 100] * 100] * 100}, "a recipe holds at most"),
    ],
)
def test_a_wrong_dict_is_refused(values, message):
    assert refusal(load_recipe, {"model.path": "org/model"} | values).startswith(
        f"recipe: {message}"
    )


def test_a_dict_that_holds_itself_is_refused():
    values = {}
    values["data"] = values
    assert refusal(load_recipe, values) == "recipe: nested over 16 levels deep"


def test_overrides_as_a_dict_change_only_the_keys_that_they_name():
    values = {"model.path": "org/model", "train": {"steps": 3}, "lora": {"rank": 4}}
    recipe = load_recipe(values, {"train": {"lr": 0.5}, "lora": None})
    assert (recipe.train.steps, recipe.train.lr, recipe.lora) == (3, 0.5, None)
    assert recipe == override_recipe(load_recipe(values), ["train.lr=0.5", "lora=null"])
