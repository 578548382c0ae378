"""Turns messages into a prompt's tokens, and a reply's tokens into text."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, SupportsInt

import numpy as np
from numpy.typing import NDArray

from rollstream.schemas.errors import InputError
from rollstream.schemas.user_input import one_line
from rollstream.text.model_files import read_facts, require_chat_template


class Chat:
    def __init__(self, folder: Path) -> None:
        require_chat_template(folder)
        self._end_tokens = read_facts(folder).end_tokens

        from transformers import AutoTokenizer  # takes seconds

        try:
            self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # transformers has no common base for its errors
            raise InputError(f"cannot load the tokenizer in {folder}: {one_line(error)}") from None

    def prompt_tokens(self, messages: list[dict[str, Any]]) -> NDArray[np.int32]:
        """The conversation, followed by the opening of the assistant's turn."""
        try:
            text = self._tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"the model's chat template failed: {one_line(error)}") from None
        # The template has already written the special tokens.
        tokens = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if not tokens:
            raise InputError("the model's chat template made an empty prompt")
        return np.array(tokens, dtype=np.int32)

    def reply_text(self, tokens: Iterable[SupportsInt]) -> str:
        """Drops the closing end token only: tags such as <think> may be special tokens too."""
        ids = list(map(int, tokens))
        if ids and ids[-1] in self._end_tokens:
            ids.pop()
        return str(
            self._tokenizer.decode(
                ids, skip_special_tokens=False, clean_up_tokenization_spaces=False
            )
        )
