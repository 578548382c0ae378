import datetime
import json
import zipfile

import openpyxl
import pytest

from rollstream.config.starter.survey import survey
from rollstream.data import evaluation_tasks, limits, training_tasks
from rollstream.schemas.errors import InputError
from tests.support.data import recipe_of

SHEET = "xl/worksheets/sheet1.xml"
HEADER = ["prompt", "answer"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.xlsx"


def book_of(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def rewrite(path, old, new, part=SHEET):
    """For what other programs write and openpyxl does not."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name).decode() for name in archive.namelist()}
    assert old in parts[part]
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in parts.items():
            archive.writestr(name, text.replace(old, new) if name == part else text)


def tasks_of(path, **keys):
    return training_tasks(recipe_of(train=str(path), **keys))


def answers(path, **keys):
    return [task.row["answer"] for task in tasks_of(path, **keys)]


def test_a_sheet_gives_the_rows_and_row_numbers_of_its_csv(path):
    rows = [[None, "Sums"], [], [None, "Prompt", "answer", "id"], [None, "a\nb", 5.0, "007"]]
    book = book_of(Sheet=[*rows, [], [None, 42, -2.5]])
    book.active.merge_cells("B1:D1")
    book.save(path)
    (csv := path.with_suffix(".csv")).write_text(
        ',Sums,,\n,,,\n,Prompt,answer,id\n,"a\nb",5,007\n,,,\n,42,-2.5,\n'
    )
    found = [json.dumps([task.row for task in tasks_of(each)]) for each in (path, csv)]
    assert found[0] == found[1]
    assert [task.source for task in tasks_of(path)] == ["a.xlsx:4", "a.xlsx:6"]


@pytest.mark.parametrize(
    ("value", "form", "read"),
    [
        (1200.0, "#,##0.00", 1200),
        (0.1 * 3, "General", 0.3),
        (2.345, "0.0", 2.345),
        (7, "000", "007"),
        (0.07, "0%", "7%"),
        (0.125, "0%", "12.5%"),
        (0.25, "0.0%", "25.0%"),
        (5, '0"%"', 5),
        (True, "General", True),
        (datetime.date(2024, 3, 1), "dd/mm/yyyy", "2024-03-01"),
        (datetime.datetime(2024, 3, 1, 14, 30), "d/m/yy h:mm", "2024-03-01 14:30:00"),
        (datetime.time(14, 30), "h:mm", "14:30:00"),
        (datetime.timedelta(hours=26, minutes=5), "[h]:mm:ss", "26:05:00"),
        ("[1, 2]", "General", "[1, 2]"),
        ("a_x000D_\nb", "General", "a\nb"),
    ],
)
def test_a_cell_is_read_as_it_is_meant(path, value, form, read):
    book = book_of(Sheet=[HEADER, ["p", value]])
    book.active["B2"].number_format = form
    book.save(path)
    assert json.dumps(answers(path)) == json.dumps([read])


@pytest.mark.parametrize(
    ("kind", "saved", "read"), [("n", "2", 2), ("n", "0", 0), ("str", "x", "x"), ("str", "", None)]
)
def test_a_formula_gives_its_saved_result(path, kind, saved, read):
    book = book_of(Sheet=[HEADER, ["p", 99]])
    book.calculation.fullCalcOnLoad = None
    book.save(path)
    rewrite(path, 't="n"><v>99</v>', f't="{kind}"><f>C9</f><v>{saved}</v>')
    assert answers(path) == [read]


@pytest.mark.parametrize("saved", ["", "<v/>", "<v>0</v>"])
def test_a_formula_that_was_never_calculated_is_refused(path, saved):
    book_of(Sheet=[HEADER, ["p", 99]]).save(path)
    rewrite(path, "<v>99</v>", f"<f>1+1</f>{saved}")
    with pytest.raises(InputError, match=r"a.xlsx:2: the column 'answer' holds a formula whose"):
        answers(path)


def test_an_error_cell_is_refused_only_inside_the_table(path):
    rows = [["#REF!"], HEADER, ["p", 1, "#N/A"], [None, None, "a remark"]]
    book_of(Sheet=rows).save(path)
    assert answers(path) == [1]
    book_of(Sheet=[*rows, ["q", "#DIV/0!"]]).save(path)
    with pytest.raises(InputError, match=r"a.xlsx:5: .*'answer' holds the error #DIV/0!.* B5"):
        answers(path)


def test_a_merged_cell_counts_for_each_of_its_rows(path):
    book = book_of(Sheet=[HEADER, ["a", "yes"], ["b"], ["c"], ["d"], ["tall", "no"]])
    for cells in ("B2:B4", "A6:A7", "B6:B7"):
        book.active.merge_cells(cells)
    book.save(path)
    assert answers(path) == ["yes", "yes", "yes", None, "no"]


def test_rows_beyond_the_size_that_a_sheet_declares_are_read(path):
    book_of(Sheet=[HEADER, ["a", 1], ["b", 2]]).save(path)
    rewrite(path, 'ref="A1:B3"', 'ref="A1:A1"')
    assert answers(path) == [1, 2]


def named(*titles):
    return {title: [HEADER, ["p", title]] for title in titles}


def test_sheets_are_splits(path):
    book_of(**named("Test", "Train", "Old")).save(path)
    assert answers(path) == ["Train"]
    assert answers(path, split="old") == ["Old"]
    (task,) = evaluation_tasks(recipe_of(eval=str(path)))
    assert (task.row["answer"], task.source) == ("Test", "a.xlsx[Test]:2")


def test_notes_and_hidden_and_empty_sheets_are_left_out(path):
    book = book_of(About=[["Made in May", "by us"]], Empty=[], **named("Old", "Rows"))
    book["Old"].sheet_state = "hidden"
    book.save(path)
    assert answers(path) == ["Rows"]
    assert tasks_of(path).notes == ["a.xlsx: only the sheet 'Rows' is read (data.split)"]


@pytest.mark.parametrize("split", [None, "March"])
def test_two_sheets_that_could_be_meant_are_refused(path, split):
    book_of(**named("May", "June")).save(path)
    with pytest.raises(InputError, match=r"the sheets 'May', 'June': name one in data.split"):
        answers(path, split=split)


def test_a_folder_with_an_open_workbook(path):
    book_of(Sheet=[HEADER, ["a", 1], ["b", 2]]).save(path)
    path.with_name("~$a.xlsx").write_bytes(b"\x05owner")
    assert answers(path.parent) == [1, 2]
    assert survey(path.parent, None, None).count == 2


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("<sheetData>", "<sheetData>" + " " * 200_000),
        ('r="B2"', 'r="XFD2"'),
        ('<row r="2"', '<row r="2000000000"'),
    ],
    ids=["bytes", "columns", "rows"],
)
def test_a_small_file_that_unpacks_to_a_huge_one_is_refused(path, monkeypatch, old, new):
    monkeypatch.setattr(limits, "MAX_WORKBOOK_BYTES", 100_000)
    monkeypatch.setattr(limits, "MAX_SHEET_CELLS", 10_000)
    book_of(Sheet=[HEADER, ["a", 1]]).save(path)
    assert answers(path) == [1]
    rewrite(path, old, new)
    assert path.stat().st_size < 10_000
    with pytest.raises(InputError, match="a workbook holds at most"):
        answers(path)


def test_a_damaged_workbook_and_another_archive_are_named(path):
    book_of(Sheet=[HEADER, ["a", 1]]).save(path)
    rewrite(path, "</sheetData>", "")
    with pytest.raises(InputError, match=r"a.xlsx is a workbook or zip archive, but damaged"):
        answers(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a.csv", "prompt\na\n")
    with pytest.raises(InputError, match=r"a.xlsx is a zip archive"):
        answers(path)
