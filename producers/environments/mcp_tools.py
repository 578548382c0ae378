"""An MCP server's tools for one rollout: a process of its own, or a session of its own."""

import json
import os
import tempfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from anyio.from_thread import start_blocking_portal
from mcp import Client, MCPError, StdioServerParameters
from mcp.types import INVALID_PARAMS, ImageContent, TextContent

from rollstream.producers.environments.tools import function_schema
from rollstream.producers.user_code.agent_variables import path_with_this_python
from rollstream.schemas.errors import InputError
from rollstream.schemas.user_functions import first_cause


class McpTools:
    def __init__(self, server: str, folder: str, task: dict[str, Any], stack: ExitStack) -> None:
        target: str | StdioServerParameters = server
        if not server.startswith(("http://", "https://")):
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rollstream-")))
            (scratch / "state").mkdir()
            (scratch / "task.json").write_text(json.dumps(task))
            env = dict(os.environ) | {
                "PATH": path_with_this_python(),
                "ROLLSTREAM_TASK": str(scratch / "task.json"),
                "ROLLSTREAM_STATE_DIR": str(scratch / "state"),
            }
            target = StdioServerParameters(
                command="/bin/sh", args=["-c", server], env=env, cwd=folder
            )
        self._portal = stack.enter_context(start_blocking_portal())
        try:
            client = self._portal.wrap_async_context_manager(Client(target))
            self._client = stack.enter_context(client)
        except Exception as error:
            problem = f"cannot reach the MCP server {server}: {first_cause(error)}"
            raise InputError(problem) from None
        self.instructions = self._client.instructions or ""
        self.schemas = [
            function_schema(tool.name, tool.description or "", tool.input_schema)
            for tool in self._listed(self._client.list_tools, "tools")
        ]

    def call(self, name: str, arguments: dict[str, Any], images: bool) -> tuple[Any, bool]:
        """The result's text or parts, and whether it is an error.

        Without `images`, an image is only named, since many servers add one to their text unasked.
        """
        try:
            result = self._portal.call(self._client.call_tool, name, arguments)
        except MCPError as error:
            if error.code != INVALID_PARAMS:
                raise
            return error.message, True
        parts = [p.text if isinstance(p, TextContent) else f"[{p.type}]" for p in result.content]
        if images and any(isinstance(each, ImageContent) for each in result.content):
            shown = [
                each.model_dump(mode="json") if isinstance(each, ImageContent) else text
                for each, text in zip(result.content, parts, strict=True)
            ]
            return shown, bool(result.is_error)
        if not parts and result.structured_content is not None:
            parts = [json.dumps(result.structured_content, ensure_ascii=False)]
        return "\n".join(parts), bool(result.is_error)

    def state(self) -> dict[str, Any] | None:
        """Its resources by URI, parsed where they are JSON."""
        if not self._client.server_capabilities.resources:
            return None
        state = {}
        for resource in self._listed(self._client.list_resources, "resources"):
            read = self._uncached(self._client.read_resource, uri := str(resource.uri))
            text = "".join(
                getattr(part, "text", None) or getattr(part, "blob", "") for part in read.contents
            )
            try:
                state[uri] = json.loads(text)
            except ValueError:
                state[uri] = text
        return state or None

    def _listed(self, method: Any, field: str) -> list[Any]:
        found, cursor = [], None
        while True:
            page = self._uncached(method, cursor=cursor)
            found += getattr(page, field)
            if not (cursor := page.next_cursor):
                return found

    def _uncached(self, method: Any, *arguments: object, **keywords: object) -> Any:
        return self._portal.call(partial(method, *arguments, **keywords, cache_mode="bypass"))
