import gzip
import io

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rollstream.data.text_files import open_text
from rollstream.schemas.recipe.data import DataSettings
from tests.support.data import load_tasks

TEXTS = [
    ("cp1252", "Où est la gare ?|Quelle crème préférez-vous ?|C'est très bien"),
    ("cp1252", "¿Cuántos años tiene el niño?|Mañana será otro día"),
    ("cp1252", "Wie groß ist München?|Käse kostet 5 €"),
    ("cp1252", "Não recebi a encomenda|As informações estão corretas"),
    ("cp1252", "Perché la città è così bella?|Più tardi andrò lì"),
    ("cp1252", "Hvor er båten?|Jeg bor i København|Blåbær er godt"),
    ("cp1252", "It\u2019s late|I don\u2019t know"),
    ("cp1252", "The ticket was £8 and the coffee £3"),
    ("cp1252", "£2|£5 + £3?"),
    ("cp1252", "What is 6 \xd7 7?|8 ÷ 2|½ + ¼|3² + 4²"),
    ("cp1252", "Qual è 1 più 1?|Qual è 2 più 1?"),
    ("cp1252", "0 \xd7 3|1 \xd7 3"),
    ("cp1250", "Gdzie jest dworzec główny?|Książka leży na stole|Cześć jak się masz?"),
    ("cp1250", "Kde je nejbližší nádraží?|Děkuji vám za pomoc|Zboží ještě nepřišlo"),
    ("cp1250", "Hol van a következő megálló?|Köszönöm a gyönyörű képeket"),
    (
        "cp1254",
        "Sipari\u015fim hen\xfcz gelmedi|Yard\u0131m\u0131n\u0131z i\xe7in te\u015fekk\xfcrler",
    ),
    ("cp1251", "Где находится вокзал?|Спасибо за помощь|Товар не пришёл"),
    ("cp932", "駅はどこですか|ありがとうございます|商品が届きません"),
    ("gb18030", "火车站在哪里|中国的首都是北京|谢谢你的帮助|商品没有收到"),
    ("big5hkscs", "火車站在哪裡|台灣最高的山是玉山|謝謝你的幫助"),
    ("cp949", "기차역이 어디에 있습니까?|도와주셔서 감사합니다"),
]


def load(path, content):
    path.write_bytes(content)
    return load_tasks(DataSettings(train=str(path)))


@pytest.mark.parametrize(("encoding", "text"), TEXTS)
def test_a_code_page_is_read_and_named(tmp_path, encoding, text):
    prompts = ["Plain English"] * 50 + text.split("|")
    table = "prompt;n\r\n" + "".join(f"{prompt};1\r\n" for prompt in prompts)
    tasks = load(tmp_path / "a.csv", table.encode(encoding))
    assert [task.row["prompt"] for task in tasks] == prompts
    (note,) = tasks.notes
    assert f"a.csv is not UTF-8, and is read as {encoding}" in note


@pytest.mark.parametrize(
    ("encoding", "notes"), [("utf-8", []), ("utf-8-sig", []), ("utf-16", ["a is read as UTF-16"])]
)
def test_only_utf_8_goes_without_a_note(tmp_path, encoding, notes):
    assert load(tmp_path / "a", '{"prompt": "é"}'.encode(encoding)).notes == notes


@pytest.mark.integration
@settings(max_examples=30)
@example("∑√≤±÷→¬\x01\x85")
@given(st.text(st.characters(codec="utf-8", exclude_characters="\r")))
def test_valid_utf_8_is_read_as_utf_8(text):
    assert open_text(io.BytesIO(f"text{text}".encode()), "a", []).read() == f"text{text}"


@pytest.mark.parametrize("start", ["a", "ab", "abc"])
def test_a_line_that_is_longer_than_the_sample_stays_utf_8(start):
    assert open_text(io.BytesIO((start + "語 語" * 400_000).encode()), "a", []).encoding == "utf-8"


def test_the_first_accent_may_come_late(tmp_path):
    table = "prompt\n" + ("x" * 100_000 + "\n") * 25 + "A crème brûlée for two\n"
    tasks = load(tmp_path / "a.csv.gz", gzip.compress(table.encode("cp1252")))
    assert tasks[-1].row == {"prompt": "A crème brûlée for two"}


@pytest.mark.parametrize("before", range(2**17 + 4093, 2**17 + 4096))
def test_a_character_at_the_edge_of_the_sample_is_read_whole(before):
    text = "x" * before + "\N{GRINNING FACE}\n"
    assert open_text(io.BufferedReader(io.BytesIO(text.encode())), "f", []).read() == text
