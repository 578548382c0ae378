"""How each family of models sets its reasoning apart from its answer."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    answer: tuple[str, str] = ("", "")
    """What stands around an answer, in a family that writes each part as a message of its own."""
    markup: str = ""
    """A pattern for what stands between such parts, and is no part of any."""
    then: str = ""
    """What begins the part after the reasoning."""
    switch: str = ""
    """What a prompt holds if the model is to reason."""

    @property
    def opening_line(self) -> str:
        return self.opening.rstrip("\n") + "\n"

    def closed(self, thought: str) -> str:
        """Reasoning as it follows the opening tag, up to where the answer begins."""
        return f"{thought.strip()}\n{self.closing}\n\n"

    def opened_by(self, prompt: str) -> str:
        """The end of the prompt from the opening tag on, if the template wrote that itself."""
        end, tag = prompt[-64:], self.opening.rstrip()
        return end[end.rindex(tag) :] if end.rstrip().endswith(tag) else ""

    def may_follow(self, prompt: str) -> bool:
        """Whether the model may open its reasoning, which a template closes to turn it off."""
        return self.switch in prompt and not prompt.rstrip().endswith(self.closing)


REASONING_FORMATS = {
    "think": ReasoningFormat("<think>", "</think>"),
    "mistral": ReasoningFormat("[THINK]", "[/THINK]"),
    "gemma4": ReasoningFormat("<|channel>thought\n", "<channel|>", switch="<|think|>"),
    "seed_oss": ReasoningFormat("<seed:think>", "</seed:think>"),
    "cohere": ReasoningFormat(
        "<|START_THINKING|>", "<|END_THINKING|>", markup=r"<\|(?:START|END)_RESPONSE\|>"
    ),
    "gpt_oss": ReasoningFormat(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        ("<|channel|>final<|message|>", ""),
        r"<\|start\|>assistant|<\|end\|>|<\|call\|>"
        r"|<\|channel\|>(?:final|commentary)(?: ?<\|constrain\|>\w{1,20})?<\|message\|>",
        "<|start|>assistant",
    ),
    "muse": ReasoningFormat(
        " to=self<|message|>",
        "<|eom|>",
        (" to=user<|message|>", ""),
        r"<\|start\|>assistant|<\|eom\|>| to=(?:user|commentary)<\|message\|>",
        "<|start|>assistant",
    ),
    "inkling": ReasoningFormat(
        "<|content_thinking|>",
        "<|end_message|>",
        ("<|content_text|>", "<|end_message|>"),
        r"<\|message_model\|>|<\|content_text\|>|<\|end_message\|>",
        "<|message_model|>",
    ),
}


def reasoning_format_of(template: str) -> str:
    """The name of the template's format. Any model can be asked to reason in <think> tags."""
    signs = {name: each.opening.strip() for name, each in REASONING_FORMATS.items()}
    signs["cohere"] = "<|START_RESPONSE|>"
    del signs["think"]
    return next((name for name, sign in signs.items() if sign in template), "think")


def after_reasoning(text: str) -> str | None:
    """A reply's answer, in whichever format it reasons. None if it was cut off while reasoning."""
    for form in REASONING_FORMATS.values():
        opening = form.opening.strip()
        if form.markup:  # whose closing tag may end an answer too
            if opening in text:
                _, closed, text = text.rpartition(opening)[2].partition(form.closing)
                if not closed:
                    return None
            text = re.sub(form.markup, "", text)
        elif opening in (text := text.rpartition(form.closing)[2]):
            return None
    return text
