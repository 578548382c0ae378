"""Does to a row what the run will do, so that a faulty one is found before the run starts."""

import os
from collections.abc import Callable
from pathlib import Path

from rollstream.data.agent_rows import agent_rows
from rollstream.data.columns import BlankField, Columns, Row, require
from rollstream.data.examples import UnfitRow
from rollstream.data.images import FIELD, require_places, with_checked_images
from rollstream.data.labels import LabelSurvey
from rollstream.data.layouts import demonstration_in, preference_in
from rollstream.data.media import refuse_media_columns, refuse_placeholders
from rollstream.data.prompts import prompt_in, tools_in
from rollstream.data.splits import Split
from rollstream.data.spool import encode_row
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe import Recipe
from rollstream.schemas.recipe.data import DataSettings
from rollstream.schemas.user_input import one_line


class RowCheck:
    def __init__(self, recipe: Recipe, settings: DataSettings, path: Path, split: Split) -> None:
        """For the rows at `path`. `settings` are those of their set."""
        self._settings, self._images = settings, recipe.model.images
        self._folder = path if os.path.isdir(path) else path.parent
        self._reading = reading = _reading(recipe)
        self._labels = LabelSurvey(settings)
        for_agent = agent_rows(recipe) if reading is None else None
        self.prepare = for_agent.of_file(path, split, settings) if for_agent else None
        self.columns = Columns(settings, by_layout=reading is not None, has_replies=recipe.offline)

    def encoded(self, given: object) -> bytes | None:
        """The row as tickets carry it, or None for one of another split. Raises InputError."""
        if not isinstance(given, dict):
            raise InputError(f"a row must be a JSON object, not {one_line(given, 60)}")
        named = self.columns.named(given)
        if (row := self.prepare(named) if self.prepare else named) is None:
            return None
        if self._images:
            row = with_checked_images(row, self._folder)
        if self._reading:  # before encoding, which would stop at an image's bytes
            refuse_media_columns(row, self._settings, has_images=bool(self._images and row[FIELD]))
        encoded = encode_row(row)
        for field in self._settings.fields:
            if field in row and row[field] is None:
                raise BlankField(f"the row has null in the field {field!r} (data.fields)")
            if field == "label" and not str(row.get(field)).strip():
                raise BlankField("the row has no text in the field 'label' (data.fields)")
            require(row, field, "data.fields")
        if self._reading is prompt_in:
            messages = prompt_in(row, self._settings)
            tools_in(row, self._settings)
            if self._images:
                require_places(messages, len(row[FIELD]))
            else:
                refuse_placeholders(messages)
        elif self._reading:
            unfit = None
            try:
                self._reading(row, self._settings)
            except UnfitRow as error:
                unfit = error
            self._labels.add(row, unfit)
        return encoded


def _reading(recipe: Recipe) -> Callable[[Row, DataSettings], object] | None:
    """None for an agent, which is handed the row whole."""
    if recipe.offline:
        return preference_in if recipe.on_pairs else demonstration_in
    return None if recipe.agent else prompt_in
