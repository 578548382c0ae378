"""The part of a transcript that a reward should grade."""

from typing import Any

from rollstream.text.reasoning import after_reasoning


def final_reply(transcript: list[dict[str, Any]]) -> str:
    """The model's last message without its reasoning. Empty if it was cut off while thinking."""
    replies = [each for each in transcript if each["role"] == "assistant"]
    content = (replies[-1].get("content") if replies else None) or ""
    if not isinstance(content, str):
        content = "".join(part["text"] for part in content if part.get("type") == "text")
    return (after_reasoning(content) or "").strip()
