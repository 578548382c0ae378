"""A run whose project folder has another name or place than when it began."""

import shutil
from contextlib import nullcontext

import pytest

from rollstream.config.loading import load_recipe
from rollstream.log.control import BASE_MODEL, begin_run, logged_recipes
from rollstream.log.topics import Topic
from rollstream.producers import fingerprints
from rollstream.runs.attach import RunRef
from rollstream.runs.moved_project import found_again
from rollstream.runs.versions import find_version
from rollstream.schemas.errors import CannotResume, InputError
from rollstream.schemas.recipe.paths import local_paths
from tests.support.cli import write_task
from tests.support.records import weights

KEYS = ["critic.path=model", "model.chat_template=own.jinja", "loss.function=lib/loss.py:loss"]


def project(folder, model):
    (folder / "lib").mkdir(parents=True)
    (folder / "lib/loss.py").write_text("def loss(tokens): ...")
    (folder / "own.jinja").write_text("{{ messages }}")
    shutil.copytree(model, folder / "model")
    return write_task(folder, "model")


def load(folder, run, keys=KEYS):
    run.mkdir(parents=True, exist_ok=True)
    return load_recipe(folder / "tiny.yaml", [f"run.dir={run}", *keys])


async def begin(log, recipe):
    found = fingerprints.of_run(recipe, local_paths(recipe)["model.path"], [])
    await begin_run(log, recipe, found[BASE_MODEL])
    await fingerprints.log_changes(log, found)
    return recipe


def with_other_weights(folder):
    file = folder / "model/model.safetensors"
    file.write_bytes(file.read_bytes()[:-4096] + bytes(4096))
    return folder


async def test_it_resumes_and_earlier_steps_find_their_files(log, tiny_model, tmp_path):
    old, run = project(tmp_path / "old", tiny_model), tmp_path / "run"
    await begin(log, load(old, run))
    (tmp_path / "far").mkdir()
    new = old.rename(tmp_path / "far/new")
    await begin(log, load(new, run, KEYS[:2]))
    first, _ = (await logged_recipes(log)).values()
    assert first.loss.function == f"{new}/lib/loss.py:loss"
    assert local_paths(first) == local_paths(load(new, run))

    copy = shutil.copytree(new, tmp_path / "copy")
    await begin(log, load(copy, run))
    other = with_other_weights(shutil.copytree(new, tmp_path / "other"))
    with pytest.raises(CannotResume, match=r"began with model\.path"):
        await begin(log, load(other, run))


async def test_commands_find_its_files_and_take_no_other_projects(log, tiny_model, tmp_path):
    old = project(tmp_path / "old", tiny_model)
    stored = await begin(log, load(old, old / "runs/tiny"))

    async def found(run):
        run.mkdir(exist_ok=True)
        here = stored.model_copy(update={"run": stored.run.model_copy(update={"dir": run})})
        return local_paths(await found_again(log, here, print))

    with_other_weights(project(tmp_path / "another model", tiny_model))
    (project(tmp_path / "another reward", tiny_model) / "reward.py").write_text("")
    renamed = old.rename(tmp_path / "renamed")
    assert await found(tmp_path / "outside") == local_paths(load(renamed, tmp_path / "outside"))

    (tmp_path / "far").mkdir()
    moved = renamed.rename(tmp_path / "far/moved")
    assert await found(tmp_path / "outside") == local_paths(stored)
    (moved / "reward.py").write_text("edited = True")
    assert await found(moved / "runs/tiny") == local_paths(load(moved, moved / "runs/tiny"))
    with_other_weights(moved)
    assert await found(moved / "runs/tiny") == local_paths(stored)


@pytest.mark.parametrize("lora", [[], ["lora.rank=2"]])
async def test_a_version_is_not_put_on_another_base_or_tokenizer(log, tiny_model, tmp_path, lora):
    folder = project(tmp_path / "project", tiny_model)
    await begin(log, load(folder, tmp_path / "run", lora))
    await log.write(Topic.WEIGHTS, weights(1))
    ref = RunRef(log.name, log.cluster.bootstrap)
    await find_version(ref, 1, with_base=True)
    with_other_weights(folder)
    await find_version(ref, 1, with_base=False)
    with pytest.raises(InputError, match=r"base model in .* is not") if lora else nullcontext():
        await find_version(ref, 1, with_base=True)
    with pytest.raises(InputError, match=r"base model in .* is not"):
        await find_version(ref, 0)
    file = folder / "model/tokenizer.json"
    file.write_text(file.read_text().replace('"a"', '"å"'))
    with pytest.raises(InputError, match=r"tokenizer in .* is not the one"):
        await find_version(ref, 1, with_base=False)
