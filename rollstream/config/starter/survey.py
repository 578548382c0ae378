"""A first look at the user's data: its columns, its first rows, and which column is which."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from rollstream.data.columns import Columns, Row, folded
from rollstream.data.files import read_rows
from rollstream.data.splits import Split, files_of
from rollstream.schemas.errors import InputError, one_line
from rollstream.schemas.recipe.data import DataSettings

SAMPLE_ROWS = 1000
_MAX_TALLIED = 1000
_MAX_LABEL_LENGTH = 60

Names = tuple[tuple[str, ...], ...]
"""The usual names for a column. An earlier rank wins, and two of one rank are a tie."""

PROMPT: Names = (("prompt",), ("instruction",), ("question", "problem", "query"), ("input",))
ANSWER: Names = (
    ("answer",),
    ("final_answer", "correct_answer", "ground_truth", "reward_model.ground_truth"),
    ("completion",),
    ("response", "output", "reply", "expected_output"),
    ("solution", "target"),
    ("label",),
)
CHOSEN: Names = (("chosen",), ("chosen_response", "response_chosen", "preferred"))
REJECTED: Names = (("rejected",), ("rejected_response", "response_rejected", "dispreferred"))
TEXT = (
    *("text", "sentence", "review", "review_text", "tweet", "message", "comment", "comment_text"),
    *("utterance", "content", "body", "sms", "email", "description", "document", "abstract"),
)
CLASS = (
    *("label", "labels", "class", "category", "sentiment", "polarity", "intent", "topic"),
    *("emotion", "target", "spam", "rating", "stars", "priority"),
)


@dataclass(frozen=True)
class DataSurvey:
    name: str
    count: int
    sample: list[tuple[Row, str]]
    """Rows by folded names, with their sources. A field inside a column is `column.field`."""
    spellings: dict[str, str]
    """How the file spells each folded name that has a value."""
    named: dict[Names, str]
    """The columns that the user has named, in place of the usual names."""
    tallies: dict[str, Counter[str] | None]
    """By folded name, the rows of the whole file that have each value. None for free text."""
    first_file: Path

    def tally(self, column: str) -> Counter[str]:
        return self.tallies.get(folded(column)) or Counter()

    def column(self, names: Names, role: str) -> str | None:
        if given := self.named.get(names):
            if folded(given) not in self.spellings:
                raise self.cannot_choose(f"it has no column {one_line(repr(given))} for {role}")
            return self.spellings[folded(given)]
        free = self.spellings.keys() - set(map(folded, self.named.values()))
        for rank in names:
            found = [self.spellings[name] for name in rank if name in free]
            if len(found) > 1:
                raise self.cannot_choose(f"{' and '.join(map(repr, found))} could each be {role}")
            if found:
                return found[0]
        return None

    def values(self, column: str) -> list[tuple[object, str]]:
        name = folded(column)
        return [(row[name], source) for row, source in self.sample if name in row]

    @property
    def columns(self) -> list[str]:
        inner = {name for name in self.spellings if name.rpartition(".")[0] in self.spellings}
        return [spelling for name, spelling in self.spellings.items() if name not in inner]

    def cannot_choose(self, why: str) -> InputError:
        seen = one_line(", ".join(map(repr, self.columns)), 500) or "none"
        return InputError(
            f"cannot choose how to train on {self.name}: {why}. Its columns with values: {seen}. "
            "Pick them with --prompt COLUMN and --answer COLUMN. RL with a function that you write "
            "(--own-reward) needs only the prompt"
        )


def survey(path: Path, prompt: str | None, answer: str | None) -> DataSurvey:
    named = {names: given for names, given in ((PROMPT, prompt), (ANSWER, answer)) if given}
    if prompt and answer and folded(prompt) == folded(answer):
        raise InputError("--prompt and --answer name the same column")
    files = _files(path)
    sample, spellings, count = [], dict[str, str](), 0
    tallies: dict[str, Counter[str] | None] = {}
    for count, (row, source) in enumerate(_rows(files, list(named.values())), start=1):
        _tally(row, tallies)
        if count > SAMPLE_ROWS:
            continue
        filled = {name: value for name, value in _fields(row) if value not in (None, "", [])}
        sample.append(({folded(name): value for name, value in filled.items()}, source))
        for name in filled:
            spellings.setdefault(folded(name), name)
    if count < 2:
        raise InputError(f"{path} has {count} row(s): it takes one to train on and one to hold out")
    return DataSurvey(path.name, count, sample, spellings, named, tallies, files[0])


def _tally(row: Row, tallies: dict[str, Counter[str] | None]) -> None:
    for name, value in {folded(name): value for name, value in _fields(row)}.items():
        tally = tallies.setdefault(name, Counter())
        if tally is None or value is None:
            continue
        text = str(value) if isinstance(value, str | int | float) else None
        if text is None or len(text) > _MAX_LABEL_LENGTH or len(tally) > _MAX_TALLIED:
            tallies[name] = None
        elif text.strip():
            tally[text] += 1


def _files(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"--data names {path}, which does not exist")
    return [path / name for name in files_of(path, Split(None, False))] if path.is_dir() else [path]


def _rows(files: list[Path], named: list[str]) -> Iterator[tuple[Row, str]]:
    # So that a table's header is found below a title, whichever of the names it has.
    usual = DataSettings(
        fields=list(chain(named, *PROMPT, *ANSWER, *CHOSEN, *REJECTED, TEXT, CLASS))
    )
    columns = Columns(usual, by_layout=True, has_replies=True)
    for file in files:
        for row, source in read_rows(file, one_line(file.name), columns):
            if not isinstance(row, dict):
                raise InputError(f"{source}: a row must be a JSON object, not {one_line(row, 60)}")
            yield row, source


def _fields(row: Row) -> Iterator[tuple[str, object]]:
    for name, value in row.items():
        yield name, value
        if isinstance(value, dict):
            yield from ((f"{name}.{inner}", each) for inner, each in value.items())
