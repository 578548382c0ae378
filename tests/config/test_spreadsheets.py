import openpyxl
import pytest

from rollstream.cli.commands import trying, writing

ROWS = [["Sums"], [], ["Question", "Answer"]]
ROWS += [[f"Où est {n} + 1 à Noël ?", "" if n == 4 else n + 1] for n in range(30)]


def write_workbook(path):
    book = openpyxl.Workbook()
    book.active.append(["Saved in May"])
    sheet = book.create_sheet("Sums")
    for row in ROWS:
        sheet.append(row)
    book.save(path)


def write_csv(path):
    path.write_text("sep=;\n" + "\n".join(";".join(map(str, row)) for row in ROWS), "cp1252")


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "write", "note"),
    [
        ("a.xlsx", write_workbook, "only the sheet 'Sums' is read"),
        ("a.csv", write_csv, "is read as cp1252"),
    ],
)
def test_check_says_how_a_file_from_excel_is_read(tmp_path, tiny_model, capsys, name, write, note):
    write(tmp_path / name)
    writing.init(tmp_path / "task", tmp_path / name, str(tiny_model))
    capsys.readouterr()
    trying.check(tmp_path / "task/recipe.yaml", [])
    said = capsys.readouterr()
    assert said.err.count(note) == 1
    assert "passing over 1 of 30 rows" in said.err
    assert ":8: the row has null in the field 'answer'" in said.err
    assert "the recipe is valid" in said.out
