"""An engine that says what it is told to, and remembers what it saw and sampled."""

import asyncio
from collections import deque
from typing import NamedTuple

import numpy as np

from rollstream.engines.interface import Generation
from rollstream.schemas.rollouts import Segment


class Sampled(NamedTuple):
    prompt: tuple
    tokens: tuple
    logprobs: tuple


class ScriptedEngine:
    def __init__(self, chat, default="ok"):
        self._chat = chat
        self._default = default
        self._script = deque()
        self.sampled = []
        self.samplings = []
        self.version = 0
        self.gate = None
        """If set, every token after the first waits for one release of this semaphore."""

    def will_say(self, *pieces, end="<|im_end|>"):
        """Each piece is encoded by itself, so a test chooses where tokens begin."""
        self._script.append([*pieces, end])

    async def generate(self, prompt, sampling, watch=None):
        pieces = self._script.popleft() if self._script else [self._default, "<|im_end|>"]
        planned = [token for piece in pieces for token in self._chat.encode(piece).tolist()]
        self.samplings.append(sampling)
        tokens, finish = [], "length"
        for token in planned[: sampling.max_new_tokens]:
            if self.gate and tokens:
                await self.gate.acquire()
            tokens.append(token)
            if (watch and watch(token)) or token in self._chat.end_tokens:
                finish = "stop"
                break
        await asyncio.sleep(0)
        # Each token's own, so that a log-prob in the wrong place is noticed.
        logprobs = -(np.array(tokens) + np.arange(len(tokens)) / 512).astype(np.float32) / 512
        self.sampled.append(
            Sampled(tuple(prompt.tolist()), tuple(tokens), tuple(logprobs.tolist()))
        )
        trained = sampling.temperature > 0 and sampling.grammar is None
        segment = Segment(
            tokens=tokens,
            logprobs=logprobs if trained else None,
            version=self.version,
            temperature=float(sampling.temperature),
        )
        return Generation([segment], finish)

    async def load(self, weights):
        self.version = weights.version


def trained_tokens(segments):
    """Every token that is trained on, with all that comes before it and its log-prob."""
    paths, trained = [], []
    for index, segment in enumerate(segments):
        parent = index - 1 if segment.parent is None else segment.parent
        before, own = paths[parent] if parent >= 0 else (), tuple(segment.tokens.tolist())
        paths.append(before + own)
        if segment.sampled:
            logprobs = segment.logprobs.tolist()
            trained += [(before + own[:i], own[i], logprobs[i]) for i in range(len(own))]
    return sorted(trained)


def sampled_tokens(calls):
    """The same, from the engine's side."""
    return sorted(
        (call.prompt + call.tokens[:i], token, call.logprobs[i])
        for call in calls
        for i, token in enumerate(call.tokens)
    )
