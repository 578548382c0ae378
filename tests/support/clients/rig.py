"""Plays a real client's rollouts through the product's own agent path, in a network namespace."""

import os
import shlex
import subprocess
import sys
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import aiohttp
import pytest
from aiohttp import web

from rollstream.producers.agents.workflow import AgentWorkflow
from rollstream.producers.gateway.gateway import trial_gateway
from rollstream.producers.jobs import Job
from rollstream.producers.user_code import pool
from rollstream.schemas.records import Task
from rollstream.schemas.rollouts import Failure, Trajectory
from tests.support.clients.catalog import INSTALLED, NOTE, PROGRAMS, SECRET, TASK
from tests.support.clients.install import is_installed, search_path
from tests.support.clients.policy import CONTEXT, GuidedEngine
from tests.support.gateway import ADMIN
from tests.support.programs import program

ROOT = Path(__file__).parents[3]
_ELSEWHERE = "http://127.0.0.1:9"
# What a developer's shell may hold. It leads to a closed port of the namespace, which notes it.
INHERITED = {
    **dict.fromkeys(["OPENAI_API_BASE", "OPENAI_BASE_URL", "OPENAI_PROXY"], _ELSEWHERE),
    **dict.fromkeys(["ANTHROPIC_API_BASE", "ANTHROPIC_API_URL", "ANTHROPIC_PROXY"], _ELSEWHERE),
    **dict.fromkeys(["HTTP_PROXY", "http_proxy", "ALL_PROXY"], _ELSEWHERE),
    **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"], "my own"),
    "CLAUDE_CODE_USE_BEDROCK": "1",
    "ANTHROPIC_BEDROCK_BASE_URL": _ELSEWHERE,
    "AWS_EC2_METADATA_DISABLED": "true",
}
# And a project's folder.
FILES = {
    NOTE: f"{SECRET}\n",
    ".env": f"OPENAI_API_BASE={_ELSEWHERE}\nOPENAI_API_KEY=mine\n",
    ".claude/settings.json": f'{{"env": {{"ANTHROPIC_BASE_URL": "{_ELSEWHERE}"}}}}',
}


class Rig:
    def __init__(self, bench, folder, monkeypatch):
        """`folder` has a short path, since it holds a Unix socket."""
        self.bench, self.folder, self._monkeypatch = bench, folder, monkeypatch
        self.exchanges = []
        """Each request that reached the gateway, with the text of its answer."""
        unshare = [program("unshare", "util-linux has it"), "--net", "--map-root-user"]
        if subprocess.call([*unshare, "true"]):
            pytest.skip("needs the right to make user and network namespaces")
        confined = [sys.executable, Path(__file__).with_name("confined.py")]
        inside = [program("ip", "iproute2 has it"), folder]
        self.confined = shlex.join(map(str, [*unshare, *confined, *inside]))

    def move_in(self, environment):
        """Gives the test a user's machine: a new home, a repository, and no variable of ours."""
        if not is_installed(environment):
            pytest.skip(f"needs {environment}: `make clients` installs it")
        for name in list(os.environ):
            self._monkeypatch.delenv(name)
        own = {name: self.folder / name.lower() for name in ("HOME", "TMPDIR")}
        for folder in own.values():
            folder.mkdir()
        own |= {"ENVIRONMENT": INSTALLED / environment, "PROGRAMS": PROGRAMS, "PATH": os.defpath}
        for name, value in (INHERITED | own | {"LANG": "C.UTF-8"}).items():
            self._monkeypatch.setenv(name, str(value))
        self._monkeypatch.setattr("tempfile.tempdir", str(own["TMPDIR"]))
        for name, text in FILES.items():
            self.bench.write(name, text)
        subprocess.run(f"git init --quiet && git add {NOTE}", shell=True, check=True)

    def command(self, client):
        """The recipe's `agent` for the client's command."""
        self.move_in(client.environment)
        path = search_path(client.environment, os.defpath)
        inside = shlex.join(["env", f"PATH={path}", "sh", "-c", client.command])
        return {"command": f"{self.confined} {inside} > {self.folder}/output && echo 1"}

    def function(self, client, name):
        """The same for a function, whose process then runs the client's own Python."""
        self.move_in(client.environment)
        (python := self.folder / "python").write_text(
            f'#!/bin/sh\nPYTHONPATH={ROOT} exec {self.confined} $ENVIRONMENT/bin/python "$@"'
        )
        python.chmod(0o755)
        self._monkeypatch.setattr(pool, "Program", partial(pool.Program, python=str(python)))
        return {"function": f"{PROGRAMS}/{name}", "concurrency": 1}

    @asynccontextmanager
    async def open(self, agent):
        """Gives a function that plays one rollout with these replies, and returns its record."""
        overrides = [f"agent.{key}={value}" for key, value in agent.items() if key != "command"]
        recipe = self.bench.recipe([{}], *overrides or ["agent.command=true"])
        settings = recipe.agent.model_copy(update=agent)
        recipe = recipe.model_copy(update={"agent": settings})
        self.engine = engine = GuidedEngine(self.bench.model)
        async with (
            trial_gateway(recipe, engine.chat, CONTEXT, engine, ADMIN) as (turn_log, url),
            self._proxy(url),
            AgentWorkflow.open(recipe, url, ADMIN) as workflow,
        ):

            async def play(replies):
                engine.begin(replies)
                task = Task(row={"prompt": TASK}, source="tasks.jsonl:1")
                await workflow.run(Job(task, f"ticket-{len(turn_log.written)}", 1, 0))
                ends = (each for _, each in reversed(turn_log.written))
                return next(each for each in ends if isinstance(each, Trajectory | Failure))

            yield play

    @property
    def attempts(self):
        """The names and addresses that the client tried, other than the gateway's."""
        file = self.folder / "attempts"
        return set(file.read_text().split()) if file.exists() else set()

    @property
    def output(self):
        return (self.folder / "output").read_text()

    @property
    def left_behind(self):
        return list((self.folder / "tmpdir").glob("rollstream-*"))

    @asynccontextmanager
    async def _proxy(self, url):
        async def pass_on(request):
            body, headers = await request.read(), dict(request.headers)
            target = url + request.path_qs
            async with http.request(request.method, target, data=body, headers=headers) as answer:
                text = await answer.text()
            sent = {"method": request.method, "path": request.path_qs, "headers": headers}
            self.exchanges.append(sent | {"body": body, "status": answer.status, "answer": text})
            return web.Response(text=text, status=answer.status, content_type=answer.content_type)

        (self.folder / "port").write_text(url.rpartition(":")[2])
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", pass_on)
        await (runner := web.AppRunner(app, shutdown_timeout=1)).setup()
        async with aiohttp.ClientSession() as http:
            await web.UnixSite(runner, self.folder / "socket").start()
            try:
                yield
            finally:
                await runner.cleanup()
