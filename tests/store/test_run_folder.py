import shutil

from rollstream.config.loading import override_recipe
from rollstream.producers import fingerprints
from rollstream.store.run_folder import RunFolder
from tests.support.records import recipe


def claimed(path):
    folder = RunFolder(path)
    with folder.hold():
        folder.claim(recipe())
    (path / "weights").mkdir()
    return folder


def test_setting_aside_moves_the_run_and_nothing_else(tmp_path):
    (tmp_path / "notes.txt").touch()
    for number in ("1", "2"):
        assert claimed(tmp_path).set_aside() == tmp_path / "earlier" / number
        assert RunFolder(tmp_path / "earlier" / number).recipe().run.name == "test"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["earlier", "lock", "notes.txt"]
    assert RunFolder(tmp_path).set_aside() is None


def test_a_folder_of_roles_started_by_hand_is_set_aside_too(tmp_path):
    (tmp_path / "weights").mkdir()
    assert (RunFolder(tmp_path).set_aside() / "weights").exists()


def test_a_move_that_was_cut_short_is_completed(tmp_path):
    folder = claimed(tmp_path)
    (tmp_path / "earlier/moving").mkdir(parents=True)
    (tmp_path / "weights").rename(tmp_path / "earlier/moving/weights")
    with folder.hold():
        assert not folder.exists
    assert {p.name for p in (tmp_path / "earlier/1").iterdir()} == {
        "logs",
        "recipe.json",
        "weights",
    }


def test_a_rewards_fingerprint_covers_what_it_imports_and_no_more(tmp_path):
    (tmp_path / "checks").mkdir()
    files = {
        "reward.py": "import json\nfrom checks import exact\nraise SystemExit",
        "checks/__init__.py": "",
        "checks/exact.py": "from . import limits",
        "checks/limits.py": "",
        "unrelated.py": "",
    }
    for name, code in files.items():
        (tmp_path / name).write_text(code)

    def changes(name):
        before = fingerprints.of_reward(f"{tmp_path}/reward.py:reward")
        (tmp_path / name).write_text(files[name] + "\nx = 1")
        return fingerprints.of_reward(f"{tmp_path}/reward.py:reward") != before

    assert [changes(name) for name in files] == [True, True, True, True, False]


def test_a_reward_in_a_package_is_covered_with_its_helpers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "judge").mkdir()
    (tmp_path / "judge/reward.py").write_text("from judge.helpers import x")
    found = set()
    for code in ("x = 1", "x = 22"):
        (tmp_path / "judge/helpers.py").write_text(code)
        found |= set(fingerprints.of_reward("judge.reward:reward").values())
    assert len(found) == 2


def test_other_base_weights_are_noticed(tmp_path, tiny_model):
    shutil.copytree(tiny_model, tmp_path, dirs_exist_ok=True)
    before = fingerprints.of_model(tiny_model)
    assert fingerprints.of_model(tmp_path) == before
    content = (tmp_path / "model.safetensors").read_bytes()
    (tmp_path / "model.safetensors").write_bytes(content[:-20_000] + bytes(20_000))
    changed = fingerprints.of_model(tmp_path).items() - before.items()
    assert [name for name, _ in changed] == ["base model"]


def test_overriding_a_resolved_recipe_changes_only_what_is_named():
    data = {"train": "/gone/tasks.jsonl", "suffix": " in ${braces}", "fields": ["007"]}
    logged = recipe(data=data, reward={"function": "/gone/r.py:f"}, rejection_sampling=None)
    assert override_recipe(logged, []) == logged
    changed = override_recipe(logged, ["rejection_sampling.upper=3"])
    assert changed.rejection_sampling.upper == 3
    assert changed.model_copy(update={"rejection_sampling": None}) == logged
