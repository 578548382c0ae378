"""The host for an OpenEnv server: one at a URL, or an app that this process has imported.

It may run in OpenEnv's own Python, where nothing of ours can be imported. It answers as
`episode.py` describes.
"""

import base64
import importlib
import json
import random
import re
import struct
import sys
import urllib.request
import zlib
from contextlib import ExitStack, suppress
from typing import Any

_MAX_BYTES = 100_000_000
_SECONDS = 30
_FENCED = re.compile(r"```\w*\n(.*?)```", re.DOTALL)
_NUMBER = re.compile(r"-?[0-9]{1,18}(?:\.[0-9]+)?")
_MAX_OPENINGS = 200
_IMAGE_FIELD = re.compile("screenshot|image|frame|pixels")
_BASE64_IMAGE = ("iVBORw0KGgo", "/9j/")  # how a PNG and a JPEG begin
_PNG_COLOURS = {3: 2, 4: 6}  # by the number of channels
_LEAST_SIDE = 32  # a smaller array may well be a board


class ServerFault(Exception):
    """The server's own words, or why it gave none."""


class OpenEnvHost:
    def __init__(self, settings: dict[str, Any], ask: object) -> None:
        self._options, self._url = settings["options"], settings.get("url", "").rstrip("/")
        self._images, self._stack = settings["images"], ExitStack()
        schema = self._served_schema() if self._url else self._own_schema(settings)
        self._schema = schema["action"]
        self._fields = self._schema.get("properties", {})
        self._fields.pop("metadata", None)
        self._by_tools = not self._fields or "tool_name" in self._fields
        required = self._schema.get("required") or list(self._fields)
        self._only = required[0] if len(required) == 1 else None

    def begin(self, row: dict[str, Any]) -> dict[str, Any]:
        self._row = row
        return {"steps": True}

    def reset(self, seed: int) -> dict[str, Any]:
        random.seed(seed)  # for an app in this process, many of which take no seed
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed)
        self._connect()
        answer = self._exchange("reset", self._options | self._row | {"seed": seed})
        if answer.get("code") == "CAPACITY_REACHED":
            self.close()
            return {"full": True}
        first = self._observed(answer) | {"reward": None}
        if not self._by_tools:
            return first | {"instructions": self._instructions()}
        listed = _step(self._exchange("step", {"type": "list_tools"}))["observation"]
        return first | {"tools": list(map(_function, listed["tools"]))}

    def step(self, action: Any) -> dict[str, Any]:
        if self._by_tools:
            call = {"tool_name": action["name"], "arguments": action["arguments"]}
            answer = self._exchange("step", {"type": "call_tool"} | call)
        elif (fields := self._action(action)) is None:
            return {"refused": "your reply holds no JSON object"}
        else:
            answer = self._exchange("step", fields)
        if answer.get("code") == "VALIDATION_ERROR":
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in answer["errors"][:5])
            return {"refused": "; ".join(faults)}
        return _tool_step(answer, self._images) if self._by_tools else self._observed(answer)

    def close(self) -> None:
        self._stack.close()

    def _observed(self, answer: dict[str, Any]) -> dict[str, Any]:
        step = _step(answer)
        # Metadata is for the trainer, and may hold the answer. Some have nothing else to show.
        notes = step["observation"].pop("metadata", None)
        fields = step["observation"].items()
        seen = {name: each for name, each in fields if each not in (None, "", [], {})}
        seen = seen or notes or {"": ""}
        parts = {name: part for name in seen if (part := self._image_part(name, seen[name]))}
        first, *others = (seen := seen | parts).values()
        alone = not others and (parts or isinstance(first, str))
        return step | {"observation": first if alone else seen}

    def _image_part(self, name: str, value: object) -> dict[str, Any] | None:
        """A field such as `screenshot`, if it holds a file in base64 or rows of pixels."""
        if not _IMAGE_FIELD.search(name.lower()):
            return None
        if isinstance(value, list):
            value = _png(value, 1 if self._images else _LEAST_SIDE)
        if isinstance(value, str) and value.startswith(_BASE64_IMAGE):
            value = f"data:image/*;base64,{value}"
        is_image = isinstance(value, str) and value.startswith("data:image/")
        return {"type": "image_url", "image_url": {"url": value}} if is_image else None

    def _served_schema(self) -> Any:
        import websockets.sync.client  # noqa: F401  # once, and not in each fork

        try:
            with urllib.request.urlopen(f"{self._url}/schema", timeout=_SECONDS) as response:
                return {"action": json.loads(response.read(_MAX_BYTES))["action"]}
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise ServerFault(f"no OpenEnv server answers at {self._url}: {error}") from None

    def _own_schema(self, settings: dict[str, Any]) -> Any:
        from starlette.testclient import TestClient

        name, folder = settings["module"], settings["module_folder"]
        sys.path[:0] = [folder, f"{folder}/{name}"] if folder else []
        module = importlib.import_module(name)
        if not hasattr(module, "app"):
            module = importlib.import_module(f"{name}.server.app")
        self._client = TestClient(module.app)
        return self._client.get("/schema").json()

    def _connect(self) -> None:
        if self._url:
            from websockets.sync.client import connect

            # Its own thread answers the server's pings while the model writes.
            address = f"ws{self._url.removeprefix('http')}/ws"
            opening = connect(address, max_size=_MAX_BYTES, ping_interval=None, close_timeout=2)
            socket = self._stack.enter_context(opening)
            self._send, self._receive = socket.send, socket.recv
        else:
            client = self._stack.enter_context(self._client)
            session = self._stack.enter_context(client.websocket_connect("/ws"))
            self._send, self._receive = session.send_text, session.receive_text

    def _exchange(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        with suppress(Exception):  # a server that has hung up has said why
            self._send(json.dumps({"type": kind, "data": data}))
        return dict(json.loads(self._receive())["data"])

    def _instructions(self) -> str:
        fields = {name: self._spelled(field) for name, field in self._fields.items()}
        if self._only:
            return f"Reply with only your {self._only}: {json.dumps(fields[self._only])}"
        return f"Reply with your action, as a JSON object with these fields: {json.dumps(fields)}"

    def _spelled(self, schema: Any, depth: int = 0) -> Any:
        """A field's schema, with its references filled in and no titles."""
        if isinstance(schema, list):
            return [self._spelled(each, depth) for each in schema]
        if not isinstance(schema, dict):
            return schema
        if "$ref" in schema and depth < 4:
            named = self._schema["$defs"][schema["$ref"].rpartition("/")[2]]
            rest = {key: each for key, each in schema.items() if key != "$ref"}
            return self._spelled(named | rest, depth + 1)
        titles = ["title"] if isinstance(schema.get("title"), str) else []
        return {
            key: self._spelled(each, depth) for key, each in schema.items() if key not in titles
        }

    def _action(self, reply: str) -> dict[str, Any] | None:
        """The reply's last JSON object, or else the reply as the action's only field."""
        found = _last_object(reply)
        if not self._only or (found and self._only in found):
            return found
        text = (_FENCED.findall(reply) or [reply])[-1].strip()
        field = self._spelled(self._fields[self._only])
        if choices := field.get("enum"):
            by_word = {str(each).casefold(): each for each in choices}
            words = [text.casefold(), *reversed(re.findall(r"[\w-]+", text.casefold()))]
            return {self._only: next((by_word[w] for w in words if w in by_word), text)}
        if field.get("type") in ("integer", "number"):
            return {self._only: (_NUMBER.findall(text) or [text])[-1]}
        if field.get("type") != "string":
            with suppress(ValueError, RecursionError):
                return {self._only: json.loads(text)}
        return {self._only: text}


load = OpenEnvHost


def describe_error(error: BaseException) -> str:
    return str(error) if isinstance(error, ServerFault) else f"raised {error!r}"


def _step(answer: dict[str, Any]) -> dict[str, Any]:
    if "observation" not in answer:
        raise ServerFault(f"failed on the server: {answer.get('message', answer)}")
    seen = answer["observation"]
    return {"observation": seen, "reward": answer.get("reward"), "done": bool(answer.get("done"))}


def _png(rows: list[Any], least_side: int) -> str | None:
    """Rows of RGB or RGBA pixels as a PNG in base64, or None for other data. It needs no Pillow."""
    try:
        (width,), (channels,) = set(map(len, rows)), {len(each) for row in rows for each in row}
        header = struct.pack(">IIBB3x", width, len(rows), 8, _PNG_COLOURS[channels])
        lines = b"".join(b"\0" + b"".join(map(bytes, row)) for row in rows)
    except (TypeError, ValueError, KeyError):
        return None
    if min(width, len(rows)) < least_side:
        return None
    file = b"\x89PNG\r\n\x1a\n"
    for chunk in (b"IHDR" + header, b"IDAT" + zlib.compress(lines), b"IEND"):
        file += struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    return base64.b64encode(file).decode()


def _tool_step(answer: dict[str, Any], images: bool) -> dict[str, Any]:
    step = _step(answer)
    if error := step["observation"].get("error"):
        return step | {"observation": f"Error: {error['message']}", "failed": True}
    result = step["observation"].get("result")
    if isinstance(result, dict) and isinstance(result.get("content"), list):
        parts = [
            part if images and part.get("type") == "image" else part.get("text", "")
            for part in result["content"]
        ]
        result = "\n".join(parts) if all(isinstance(each, str) for each in parts) else parts
    return step | {"observation": result}


def _function(tool: dict[str, Any]) -> dict[str, Any]:
    about = {"name": tool["name"], "description": tool["description"]}
    return {"type": "function", "function": about | {"parameters": tool["input_schema"]}}


def _last_object(text: str) -> dict[str, Any] | None:
    found, end = None, 0
    for _ in range(_MAX_OPENINGS):
        if (start := text.find("{", end)) < 0:
            break
        try:
            found, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            end = start + 1
    return found
