"""Refuses a prompt that a chat template has been applied to already."""

import re
from collections.abc import Callable

from rollstream.data.messages import said
from rollstream.schemas.conversations import Message
from rollstream.schemas.errors import InputError

_MARKER = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Za-z_]{1,40}\]")
_ROLE = re.compile(r"(system|developer|user)(\n|<)")
_PROBE = "probe_of_the_template"


def marked_openings(messages: list[Message]) -> list[str]:
    """The texts that could be templated, which takes no tokenizer to tell."""
    texts = (each["content"].lstrip() for each in messages if each["role"] == "user")
    return [text for text in texts if _MARKER.match(text)]


def refuse_templated(messages: list[Message], render: Callable[[list[Message]], str]) -> None:
    """A question about a marker may begin with one, but does not go on as the template does."""
    for text in marked_openings(messages):
        before, _, after = render([said("user", _PROBE)]).partition(_PROBE)
        first, *later = _MARKER.findall(text)
        rest = text.removeprefix(first)
        goes_on = _ROLE.match(rest) or any(each in after for each in later)
        if goes_on and (first in before or first.replace("system", "user") in before):
            raise InputError(
                f"the prompt begins with {first}, so it has the model's chat template already and "
                "would get it twice: give the bare question, or a list of messages (SFT and pairs "
                "also take such text as it is, with data.chat=false)"
            )
