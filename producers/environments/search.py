"""An environment whose tools search and read a corpus on this machine, by SQLite's BM25."""

import re
import sqlite3
from collections.abc import Iterator
from os import PathLike
from pathlib import Path
from typing import Any

from rollstream.data.columns import Columns, listed
from rollstream.data.files import read_rows
from rollstream.data.text_files import open_text
from rollstream.schemas.errors import InputError
from rollstream.schemas.recipe.data import DataSettings

MAX_CORPUS_CHARS = 4_000_000_000
MAX_DOCUMENT_BYTES = 50_000_000
_PAGE_CHARS = 4000
_QUERY_WORDS = 32
_TEXT_FILES = (".txt", ".md", ".rst")
_TEXT_FIELDS = ("text", "contents", "content")
_SEARCH = """SELECT rowid, title, snippet(corpus, 1, '', '', '...', 48) FROM corpus
WHERE corpus MATCH ? ORDER BY bm25(corpus, 3, 1) LIMIT ?"""
_READ = "SELECT text FROM corpus WHERE rowid = ?"


class Search:
    instructions = "Search the documents for what you need, and then answer the question."

    def __init__(self, corpus: str | PathLike[str], hits: int = 3) -> None:
        """Indexes a folder of text files, or a data file with `text` and perhaps `title`."""
        self._hits = hits
        self._index = sqlite3.connect(":memory:")  # which forks share, page by page
        self._index.execute("CREATE VIRTUAL TABLE corpus USING fts5(title, text, tokenize=porter)")
        size = 0
        for title, text in _documents(Path(corpus)):
            if (size := size + len(text)) > MAX_CORPUS_CHARS:
                raise InputError(f"{corpus} has over {MAX_CORPUS_CHARS:,} characters")
            self._index.execute("INSERT INTO corpus VALUES (?, ?)", (title, text))
        self._index.commit()
        if not size:
            raise InputError(f"the corpus {corpus} holds no text")
        self.tools = [self.search, self.read]

    def __call__(self, task: dict[str, Any]) -> "Search":
        """Gives every task the same tools, which makes it an `environment.function`."""
        return self

    def search(self, query: str) -> list[dict[str, Any]] | str:
        """Finds the documents that best match some words."""
        # Quoted, so that nothing in a query is taken for the index's own syntax.
        words = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", query)[:_QUERY_WORDS])
        found = self._index.execute(_SEARCH, (words, self._hits)).fetchall() if words else []
        hits = [dict(zip(("document", "title", "passage"), each, strict=True)) for each in found]
        return hits or "No document matches."

    def read(self, document: int, page: int = 1) -> str:
        """Shows a document that a search has found."""
        found = self._index.execute(_READ, [document]).fetchone()
        if found is None:
            raise ValueError(f"there is no document {document}")
        pages = max(1, -(-len(found[0]) // _PAGE_CHARS))
        if not 1 <= page <= pages:
            raise ValueError(f"its pages are 1 to {pages}")
        text: str = found[0][(page - 1) * _PAGE_CHARS : page * _PAGE_CHARS]
        return f"{text}\n[page {page} of {pages}]" if pages > 1 else text


def _documents(corpus: Path) -> Iterator[tuple[str, str]]:
    if corpus.is_dir():
        for file in sorted(corpus.rglob("*")):
            hidden = any(part.startswith(".") for part in file.relative_to(corpus).parts)
            if file.suffix.lower() in _TEXT_FILES and file.is_file() and not hidden:
                yield _valid(file.stem), _text_of(file)
        return
    columns = Columns(
        DataSettings(fields=["title", *_TEXT_FIELDS]), by_layout=False, has_replies=False
    )
    columns.text |= {"title", *_TEXT_FIELDS}
    for row, source in read_rows(corpus, corpus.name, columns):
        fields = columns.named(row) if isinstance(row, dict) else {}
        text = next((fields[name] for name in _TEXT_FIELDS if name in fields), None)
        if not isinstance(text, str):
            raise InputError(
                f"{source}: a document needs text in the field 'text'; {listed(fields)}"
            )
        title = str(fields.get("title") or "")
        if _valid(title + text) != title + text:
            raise InputError(f"{source}: this is not valid text: save the file as UTF-8")
        yield title, text


def _text_of(file: Path) -> str:
    if file.stat().st_size > MAX_DOCUMENT_BYTES:
        raise InputError(f"{file} is larger than {MAX_DOCUMENT_BYTES // 10**6} MB: split it")
    try:
        with file.open("rb") as stream, open_text(stream, str(file), []) as text:
            text.reconfigure(errors="strict")
            return text.read()
    except UnicodeError:
        raise InputError(f"{file} is not valid text: save the file as UTF-8") from None


def _valid(text: str) -> str:
    return text.encode(errors="replace").decode()
