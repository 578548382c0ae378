"""Finds by trial which rewrites a chat template needs so that the model sees every message."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from rollstream.schemas.conversations import Message
from rollstream.schemas.errors import InputError
from rollstream.text import rewrites
from rollstream.text.rewrites import Rewrite, TemplateInput

THINKING: dict[str, Any] = {"enable_thinking": True}

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class Renderer:
    """A template behind the rewrites that it needs. The one that was added last comes first."""

    apply: Callable[[TemplateInput], str]
    steps: tuple[Rewrite, ...] = ()

    def __call__(self, given: TemplateInput) -> str:
        for step in reversed(self.steps):
            given = step(given)
        return self.apply(given)

    def behind(self, *steps: Rewrite) -> Self:
        return replace(self, steps=(*self.steps, *steps))

    def attempt(self, given: TemplateInput) -> str:
        """The rendered text, or an empty one if the template refuses it."""
        with suppress(InputError):
            return self(given)
        return ""

    def shows(self, given: TemplateInput, *more: str) -> bool:
        """Whether every message's text is there, in order, and these others anywhere."""
        text, at = self.attempt(given), 0
        for message in given.messages:
            if (at := text.find(message["content"], at)) < 0:
                return False
        return bool(text) and all(each in text for each in more)

    def fixed(self, works: Callable[[Self], bool], *candidates: Rewrite) -> Self:
        """Adds the first candidate that makes it work, unless it works already or none helps."""
        return next(filter(works, [self, *map(self.behind, candidates)]), self)


def probe(roles: str) -> TemplateInput:
    """A conversation with a text of its own in each message."""
    messages: list[Message] = [
        {"role": role, "content": f"probe{number}text"} for number, role in enumerate(roles.split())
    ]
    return TemplateInput(messages, opening=messages[-1]["role"] != "assistant")


def with_turns_in_order(render: Renderer) -> Renderer:
    """Adds the rewrites for a template that insists on alternating turns, or has no system role."""
    trials = [
        (rewrites.text_as_parts, ["user"]),
        (rewrites.joining("user", "user"), ["user user"]),
        (rewrites.joining("assistant", "assistant"), ["user assistant assistant user"]),
        (rewrites.user_speaks_first, ["assistant user"]),
        (rewrites.system_into_user, ["system user assistant", "system user assistant user"]),
        (rewrites.lone_system_as_user, ["system"]),
    ]
    for rewrite, conversations in trials:
        render = render.fixed(_showing(conversations), rewrite)
    return render


def with_first_rewrites(in_order: Renderer) -> Renderer:
    """Its `steps` are only those for system messages and reasoning, which precede any of tools."""
    later = ["system user assistant system user", "user assistant user system"]
    reasoned = replace(probe("user assistant"), variables=THINKING)
    reasoned.messages[-1]["reasoning_content"] = "probe_thought"

    def has_a_switch(each: Renderer) -> bool:
        switches = ({"enable_thinking": on} for on in (True, False))
        return len({each.attempt(replace(probe("user"), variables=s)) for s in switches}) == 2

    def shows_reasoning(each: Renderer) -> bool:
        return each.shows(reasoned, "probe_thought")

    render = Renderer(in_order).fixed(_showing(later), rewrites.later_system_as_user)
    render = render.fixed(has_a_switch, rewrites.thinking_as_switch)
    return render.fixed(shows_reasoning, *map(rewrites.reasoning_as, ("thinking", "reasoning")))


def known_efforts(render: Renderer) -> list[str]:
    def rendered(effort: str) -> str:
        variables = THINKING | {"reasoning_effort": effort}
        return render.attempt(replace(probe("user"), variables=variables))

    if "probe_effort" in rendered("probe_effort"):  # it writes anything, as gpt-oss's does
        return ["low", "medium", "high"]
    return list(filter(rendered, _EFFORTS))


def with_known_effort(
    variables: Mapping[str, Any], known: list[str], source: str
) -> dict[str, Any]:
    """The variables with the template's nearest `reasoning_effort`, and the higher of two."""
    others = dict(variables)
    effort = others.pop("reasoning_effort")
    if effort in _EFFORTS and known:
        place = _EFFORTS.index(effort)
        effort = min(reversed(known), key=lambda each: abs(_EFFORTS.index(each) - place))
    elif isinstance(effort, str) and not any(q + effort + q in source for q in "'\""):
        return others
    return others | {"reasoning_effort": effort}


def _showing(conversations: Iterable[str]) -> Callable[[Renderer], bool]:
    return lambda render: all(render.shows(probe(roles)) for roles in conversations)
