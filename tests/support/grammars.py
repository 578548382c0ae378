"""Following a grammar by its masks, as an engine does, with no model."""

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from rollstream.text.reply_reader import ReplyReader, as_message

# What ends a value, and what a careless grammar would let end one too early.
_FRAGMENTS = [
    *('"', "'", "]", "}", ")", ", ", "\n", "\\", "null", "None", "12", "[1]", "{}", "a:", "é"),
    *("\n</parameter>\n", "</parameter>", "</atem:parameter>", "</arg_value>", '<|"|>', "</think>"),
    *("</tool_call>", "</invoke>", "</function><function=", "[TOOL_CALLS]", "</function_calls>"),
    *(f"</\uff5cDSML\uff5c{space}parameter>" for space in ("", " ")),
    *("<|tool_call_end|>", "<|end_message|>", "<|end|>", "<|eom|>", "@a.bc", ".com", "9" * 60),
]


class Walker:
    def __init__(self, chat):
        self.chat = chat
        own = chat._tokenizer.backend_tokenizer
        self._tokenizer = LLTokenizer(own.to_str(), None, sorted(chat.end_tokens), slices=[])
        self._fragments = [chat.encode(each).tolist() for each in _FRAGMENTS]
        self._fragments += [
            [token for letter in each for token in chat.encode(letter).tolist()]
            for each in _FRAGMENTS
        ]

    def start(self, grammar):
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def allowed(self, matcher):
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        assert not matcher.is_error(), matcher.get_error()
        return np.unpackbits(bits, bitorder="little")

    def refused(self, grammar, text):
        """The text from the first token that a mask forbids, or None if it may be the reply."""
        matcher, tokens = self.start(grammar), self.chat.encode(text).tolist()
        for place, token in enumerate(tokens):
            if not self.allowed(matcher)[token]:
                return self.chat.decode(tokens[place:])
            matcher.consume_token(token)
        return None if self.allowed(matcher)[min(self.chat.end_tokens)] else ""

    def walk(self, matcher, random, limit, choose=None):
        """A reply's tokens, or None if it does not end within the limit."""
        matcher, tokens, planned = matcher.deep_copy(), [], []
        while len(tokens) < limit:
            allowed = self.allowed(matcher)
            if not (planned and allowed[planned[0]]):
                fitting = [each for each in self._fragments if allowed[each[0]]]
                if choose:
                    planned = [choose(allowed)]
                elif fitting and random.random() < 0.7:
                    planned = list(random.choice(fitting))
                else:
                    planned = [int(random.choice(np.flatnonzero(allowed)))]
            if (token := planned.pop(0)) in self.chat.end_tokens:
                return tokens
            tokens.append(token)
            matcher.consume_token(token)
        return None


def read(chat, tokens, prompt="", tools=()):
    reader = ReplyReader(chat, prompt, tools)
    for token in tokens:
        reader.feed(token)
    reader.finish()
    return as_message(reader.pieces)
