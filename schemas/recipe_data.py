"""The recipe's sections for the data, and for the rewards that score replies to it."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from rollstream.schemas.recipe_base import AtLeastOne, FunctionName, Positive, Section, Text

MAX_SETS = 256


class SetSettings(Section):
    """One set of a mix. From `subset` on, a key that is unset takes its value from `data`."""

    path: Text
    weight: Positive = 1.0
    reward: FunctionName | None = None
    eval: Text | None = None
    subset: str | None = None
    split: Text | None = None
    eval_split: Text | None = None
    columns: dict[str, Text] | None = None
    prompt_field: str | None = None
    fields: list[str] | None = None
    system: str | None = None
    suffix: str | None = None
    chat: bool | None = None


class DataSettings(Section):
    train: Text | None = None
    mix: dict[str, SetSettings] = {}
    eval: Text | None = None
    holdout: AtLeastOne | None = None
    subset: str | None = None
    split: Text | None = None
    eval_split: Text | None = None
    columns: dict[str, Text] = {}
    prompt_field: str = "prompt"
    fields: list[str] = []
    system: str | None = None
    suffix: str = ""
    chat: bool = True
    max_tokens: AtLeastOne | None = None

    @property
    def has_tasks(self) -> bool:
        return self.train is not None or bool(self.mix)

    @property
    def has_eval(self) -> bool:
        return bool(self.eval or self.holdout or any(each.eval for each in self.mix.values()))

    @property
    def name(self) -> str:
        """For messages."""
        return f"the mix of {', '.join(sorted(self.mix))}" if self.mix else str(self.train)

    @property
    def own_rewards(self) -> dict[str, str | None]:
        """By the name of each set of a mix, the reward function that it names, if any."""
        return {name: each.reward for name, each in self.mix.items()}

    def of_set(self, name: str | None) -> "DataSettings":
        """As if that set were all the data. An open ticket may name one that has left the mix."""
        if name is None or (chosen := self.mix.get(name)) is None:
            return self
        own = chosen.model_dump(exclude={"path", "weight", "reward"}, exclude_none=True)
        return self.model_copy(update=own | {"train": chosen.path, "mix": {}})

    @model_validator(mode="after")
    def _a_mix_names_all_the_data(self) -> Self:
        if self.mix and self.train:
            raise ValueError("train and mix both say what to train on: set one of them")
        if self.mix and self.eval:
            raise ValueError("each set of a mix names its own: move eval to data.mix.NAME.eval")
        if self.holdout and any(each.eval for each in self.mix.values()):
            raise ValueError("holdout and a set's eval both say what to evaluate on: set one")
        if len(self.mix) > MAX_SETS:
            raise ValueError(f"a mix holds at most {MAX_SETS} sets")
        return self


class RewardSettings(Section):
    function: FunctionName | None = None
    group: FunctionName | None = None
    model: Text | None = None
    model_weight: float = 1.0
    timeout: Positive = 30
    workers: Annotated[int, Field(ge=1, le=1024)] = 4
    solved_at: float = 1.0
