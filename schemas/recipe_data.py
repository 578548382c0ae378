"""The recipe's sections for the data, and for the rewards that score replies to it."""

from typing import Annotated

from pydantic import Field

from rollstream.schemas.recipe_base import AtLeastOne, FunctionName, Positive, Section, Text


class DataSettings(Section):
    train: Text | None = None
    eval: Text | None = None
    holdout: AtLeastOne | None = None
    subset: str | None = None
    prompt_field: str = "prompt"
    fields: list[str] = []
    system: str | None = None
    suffix: str = ""
    max_tokens: AtLeastOne | None = None

    @property
    def has_tasks(self) -> bool:
        return self.train is not None

    @property
    def has_eval(self) -> bool:
        return self.eval is not None or self.holdout is not None

    @property
    def name(self) -> str:
        """For messages."""
        return str(self.train)

    @property
    def own_rewards(self) -> dict[str, str | None]:
        """By the name of each set of a mix, the reward function that it names, if any."""
        return {}


class RewardSettings(Section):
    function: FunctionName | None = None
    model: Text | None = None
    model_weight: float = 1.0
    timeout: Positive = 30
    workers: Annotated[int, Field(ge=1, le=1024)] = 4
    solved_at: float = 1.0
