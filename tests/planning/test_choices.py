"""The memory plan's choices reach every role, and stay off the log."""

import json

import pytest

from rollstream.config.loading import load_recipe, override_recipe
from rollstream.log.control import logged_recipes, portable
from rollstream.log.history import History
from rollstream.runtime import role_process as role
from rollstream.runtime.handover import Handover
from rollstream.runtime.resume import begin_or_resume
from rollstream.schemas.errors import InputError
from rollstream.store.run_folder import RunFolder
from tests.support.placement import started
from tests.support.records import recipe

LARGE_CARD = {"train.micro_batch_tokens": 16384, "rollout.max_batch": 256, "gpus.masker": 0.1}
SMALL_CARD = {"train.gradient_checkpointing": True, "rollout.max_batch": 8, "gpus.take_turns": True}


def test_choices_are_in_force_and_can_be_taken_back():
    stated = recipe(train={"lr": 0.5})
    chosen = stated.with_choices(LARGE_CARD)
    assert (chosen.train.micro_batch_tokens, chosen.train.lr) == (16384, 0.5)
    assert (chosen.choices, chosen.as_stated) == (LARGE_CARD, stated)
    assert portable(chosen) == portable(stated)
    assert chosen.with_choices(SMALL_CARD) == stated.with_choices(SMALL_CARD)


def test_an_override_outranks_a_choice_and_keeps_the_others():
    changed = override_recipe(recipe().with_choices(LARGE_CARD), ["rollout.max_batch=3"])
    assert changed.as_stated == recipe(rollout={"max_batch": 3})
    assert changed.choices == {"train.micro_batch_tokens": 16384, "gpus.masker": 0.1}


def test_a_role_gets_them_by_the_folder_or_by_the_recipes_file(tmp_path):
    file, folder = tmp_path / "my.yaml", RunFolder(tmp_path / "run")
    file.write_text(json.dumps({"model": {"path": "a/b"}, "run": {"dir": str(folder.path)}}))
    with folder.hold():
        folder.claim(load_recipe(file).with_choices(LARGE_CARD))
        assert role._recipe(folder.path, []).choices == LARGE_CARD
        assert role._recipe(file, []).choices == LARGE_CARD
        assert role._recipe(file, ["gpus.masker=0.5"]).gpus.masker == 0.5
    assert role._recipe(file, []).choices == {}


def test_a_remote_role_gets_them():
    stated = recipe(scheduler={"type": "ray"}, kafka={"host": "a"})
    ((_, given),) = started(stated.with_choices(LARGE_CARD), "trainer")
    handover = Handover.model_validate_json(given["feed"])
    assert (handover.recipe, handover.choices) == (stated, LARGE_CARD)


def test_a_folder_opens_without_choices_and_not_with_damaged_ones(tmp_path):
    folder, stated = RunFolder(tmp_path), recipe(run={"name": "old", "dir": tmp_path})
    fields = {"format": 1, "recipe": stated.model_dump(mode="json")}
    (tmp_path / "recipe.json").write_text(json.dumps(fields))
    assert folder.recipe() == stated
    for choices in ({"train.micro_batch_tokens": 0}, {"nothing.here": 1}, {"train": 1}, 7):
        (tmp_path / "recipe.json").write_text(json.dumps(fields | {"choices": choices}))
        with pytest.raises(InputError, match="is damaged"):
            folder.recipe()


async def test_a_resume_on_another_card_is_no_change(log, make_recipe):
    stated, said = make_recipe(), []
    folder = RunFolder(stated.run.folder)
    for choices in ({}, LARGE_CARD, SMALL_CARD):
        assert not await begin_or_resume(log, stated.with_choices(choices), folder, {}, said.append)
    assert (said, len(await logged_recipes(log))) == ([], 1)
    (again,) = (await History.for_command(log, stated.with_choices(SMALL_CARD))).recipes.values()
    assert again.train.gradient_checkpointing and portable(again) == portable(stated)


def test_a_role_that_joins_a_folder_names_the_key_that_it_cannot_take(tmp_path):
    with pytest.raises(InputError, match=r"'train\.lr' cannot be set here"):
        role._recipe(tmp_path, ["gateway.port=1", "train.lr=1"])
