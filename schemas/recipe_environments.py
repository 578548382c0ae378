"""The recipe's sections for environments, the models around them, and the sandbox."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from rollstream.schemas.recipe_agents import Seconds
from rollstream.schemas.recipe_base import AtLeastOne, FunctionName, Section, Text, Url

Megabytes = Annotated[int, Field(ge=1, le=10**7)]


class SpeakerSettings(Section):
    """A model that is asked and never trained: behind a URL, in this process, or a script."""

    url: Url | None = None
    model: Text | None = None
    key_env: Text | None = None
    path: Text | None = None
    script: FunctionName | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    max_tokens: AtLeastOne = 1024
    timeout: Seconds = 300

    @property
    def name(self) -> str:
        return self.model or self.path or f"the script {str(self.script).rpartition('/')[2]}"

    @model_validator(mode="after")
    def _speaks_in_one_way(self) -> Self:
        if sum(map(bool, (self.url, self.path, self.script))) != 1:
            raise ValueError("set exactly one of url, path and script")
        if bool(self.url) != bool(self.model):
            raise ValueError("url and model go together: a model on this machine is named in path")
        return self


class JudgeSettings(SpeakerSettings):
    rubric: Text | None = None
    mode: Literal["alone", "rank"] = "alone"
    weight: float = 1.0
    fields: list[str] = []


class Tau2Settings(Section):
    python: Text
    domain: Text | None = None
    max_steps: AtLeastOne = 200
    max_errors: AtLeastOne = 10


class EnvironmentSettings(Section):
    function: FunctionName | None = None
    mcp: Text | None = None
    tau2: Tau2Settings | None = None
    check: FunctionName | None = None

    max_turns: AtLeastOne = 100
    max_seconds: Seconds = 1800
    max_tokens: AtLeastOne | None = None
    max_tool_output: Annotated[int, Field(ge=100, le=10**7)] = 32_000
    overflow: Literal["score", "mask", "drop"] = "score"
    tool_timeout: Seconds = 120
    retries: Annotated[int, Field(ge=0, le=100)] = 2

    @model_validator(mode="after")
    def _has_its_tools_from_somewhere(self) -> Self:
        if not (self.function or self.mcp or self.tau2):
            raise ValueError("set function, mcp or tau2")
        if self.tau2 and (self.function or self.mcp or self.check):
            raise ValueError("tau2 has its own tools and checks: unset function, mcp and check")
        return self


class SandboxSettings(Section):
    type: Literal["bubblewrap", "unsafe"] = "bubblewrap"
    timeout: Seconds = 30
    memory_mb: Megabytes = 2048
    disk_mb: Megabytes = 1024
    max_processes: AtLeastOne = 128
    max_output: Annotated[int, Field(ge=100, le=10**9)] = 1_000_000
    mounts: list[Text] = []


class SweSettings(Section):
    repos: Text
    environments: Text | None = None
    test_command: Text = 'python -P -m pytest -rA --tb=line -o pythonpath=". src" "$@"'
    agent_timeout: Seconds = 1800
    test_timeout: Seconds = 600
    protected: list[Text] = []


class SynthSettings(Section):
    writer: SpeakerSettings
    agent: SpeakerSettings | None = None
    brief: str = ""
    rounds: Annotated[int, Field(ge=1, le=1000)] = 2
    plans: Annotated[int, Field(ge=1, le=1024)] = 4
    tasks_per_plan: Annotated[int, Field(ge=1, le=10_000)] = 8
    dialogues_per_task: Annotated[int, Field(ge=1, le=64)] = 1
    checker: Literal["state", "code"] = "state"
    keep_unsolved: bool = False
    similarity: Annotated[float, Field(gt=0, le=1)] = 0.8
    steer: Text | None = None
    concurrency: Annotated[int, Field(ge=1, le=1024)] = 16
