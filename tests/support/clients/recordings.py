"""A client's requests as a file: their shape is the client's, and all of their prose is ours.

`<key>` stands for the key, and `<given N>` for the Nth id that the gateway's answers held.
"""

import json
import re
import socket
import uuid
from pathlib import Path

from tests.support.clients.catalog import SECRET, TASK

FOLDER = Path(__file__).with_name("recorded")

_GIVEN = re.compile(r'"(?:id|call_id|signature|encrypted_content)": ?"([^"]+)"')
_PROSE = {"content", "description", "instructions", "output", "system", "text", "title"}
_WORD = re.compile(r"[\w.:#$<>-]{0,80}|#/[\w$/]+|[\w-]+/[\w.-]+")
_RANDOM = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{32,}|(?<=ses_)\w+")
_OF_THE_CONNECTION = {"host", "content-length", "connection", "accept-encoding"}
_OF_THE_MACHINE = {"x-stainless-os", "x-stainless-arch", "x-stainless-runtime-version"}
_BILLING = "x-anthropic-billing-header:"


def given_ids(answer):
    return list(dict.fromkeys(_GIVEN.findall(answer)))


def load(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def filled_in(request, key, given):
    text = re.sub(r"<given (\d+)>", lambda found: given[int(found[1])], json.dumps(request))
    return json.loads(text.replace("<key>", key))


def save(name, exchanges, replies):
    text = "[\n" + ",\n".join(map(json.dumps, rewritten(exchanges, replies))) + "\n]\n"
    private = ["/tmp", str(Path.home()), str(Path(__file__).parents[3]), "127.0.0.1"]
    assert not [each for each in private if each in text]
    assert not re.search(rf"\b{re.escape(socket.gethostname())}\b", text)
    (FOLDER / f"{name}.json").write_text(text)


def rewritten(exchanges, replies):
    writer = _Rewriter(replies)
    for each in exchanges:
        if each["method"] == "POST":
            headers, body = writer.headers(each["headers"]), writer.value(json.loads(each["body"]))
            yield {"path": each["path"], "headers": headers, "body": body}
            writer.given += given_ids(each["answer"])


class _Rewriter:
    """The same text is always replaced in the same way, so a history stays a history."""

    def __init__(self, replies):
        self.given = []
        self._replies = replies
        self._numbers = {}

    def headers(self, headers):
        lower = {name.lower(): value for name, value in headers.items()}
        kept = sorted(lower.keys() - _OF_THE_CONNECTION)
        return {name: self._header(name, lower[name]) for name in kept}

    def _header(self, name, value):
        if name in ("authorization", "x-api-key"):
            return re.sub(r"\S+$", "<key>", value)
        if name in _OF_THE_MACHINE:
            return "unknown"
        if name == "user-agent":
            return value.partition(" (")[0]
        return self.value(value) if value.startswith("{") else self._without_random(value)

    def value(self, value, key=""):
        if isinstance(value, dict):
            return {self._text(name, ""): self.value(each, name) for name, each in value.items()}
        if isinstance(value, list):
            return [self.value(each, key) for each in value]
        if isinstance(value, int) and key.endswith("_unix_ms"):
            return 0
        return self._text(value, key) if isinstance(value, str) else value

    def _text(self, text, key):
        if text in self.given:
            return f"<given {self.given.index(text)}>"
        if key in ("arguments", "stop", "pattern", "$schema") or self._is_ours(text):
            return text
        if key == "definition":
            return "start: /(.|\\n)+/"
        if key not in _PROSE and text.startswith('{"'):
            return json.dumps(self.value(json.loads(text)))
        if key not in _PROSE and _WORD.fullmatch(text):
            return self._without_random(text)
        if text.startswith(_BILLING):
            return f"{_BILLING} build={self._number(text)};"
        reply = [each for each in self._replies if text.startswith(each)]
        ours = [each for each in (TASK, SECRET) if each in text]
        return " ".join([*reply, f"Passage {self._number(text)}.", *ours])

    def _is_ours(self, text):
        forms = (text.strip(), json.dumps(text)[1:-1])
        return any(form in reply for form in forms for reply in self._replies)

    def _without_random(self, text):
        return _RANDOM.sub(lambda found: str(uuid.UUID(int=self._number(found[0]))), text)

    def _number(self, text):
        return self._numbers.setdefault(text, len(self._numbers) + 1)
