"""One reply in the making."""

from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from rollstream.engines.grammar import Guide
from rollstream.engines.interface import Alternatives, Generation, Sampling, ScoredToken, Watch
from rollstream.schemas.rollouts import Finish, Segment

Routes = NDArray[np.int16]
"""A row for each token that was fed: the experts of every layer, or -1."""


class Request:
    def __init__(self, prompt: NDArray[np.int32], sampling: Sampling) -> None:
        self.tokens = prompt.astype(np.int32)
        """The prompt and the reply so far."""
        self.sampling = sampling
        self._random = np.random.default_rng(sampling.seed % 2**64)
        self.draw = self._random.random()
        """For its next token. A step that is run again takes the same one."""
        self.abandoned = False
        self.guide: Guide | None = None
        self.banned: list[int] = []
        self.watch: Watch | None = None
        self.shown = 0
        """How many of the reply's tokens its watch has seen."""
        self.alternatives: Alternatives = ()
        """To its last token."""
        self.routes: Routes | None = None
        """Of its last token, and of the whole prompt until the reply has begun."""
        self._predicting: list[Routes] = []
        self._logprobs: list[float] = []
        self._versions: list[int] = []

    @property
    def reply_length(self) -> int:
        return len(self._versions)

    @property
    def prompt(self) -> NDArray[np.int32]:
        return self.tokens[: len(self.tokens) - self.reply_length]

    @property
    def last_token(self) -> int:
        token = int(self.tokens[-1])
        if self.sampling.top_logprobs is None:
            return token
        return ScoredToken(token, self._logprobs[-1], self.alternatives)

    def append(self, token: int, logprob: float, version: int) -> None:
        self.tokens = np.concatenate((self.tokens, (token,)), dtype=np.int32)
        self.draw = self._random.random()
        self._logprobs.append(logprob)
        if self.routes is not None:  # a swap routes the earlier tokens anew, but they are sampled
            self._predicting.append(self.routes[-1:] if self._versions else self.routes)
        if self.guide:
            self.guide.take(token)
        self._versions.append(version)

    def generation(self, finish: Finish) -> Generation:
        reply = self.tokens[-self.reply_length :].copy()
        logprobs = np.array(self._logprobs, np.float32)
        temperature = self.sampling.temperature
        of_prompt = of_reply = None
        if self.sampling.routes and self._predicting:
            rows = np.concatenate([np.full_like(self._predicting[-1][:1], -1), *self._predicting])
            of_prompt, of_reply = rows[: -len(reply)].ravel(), rows[-len(reply) :]
        segments, start = [], 0
        for version, run in groupby(self._versions):
            end = start + len(list(run))
            segments.append(
                Segment(
                    tokens=reply[start:end],
                    logprobs=logprobs[start:end] if temperature > 0 else None,
                    version=version,
                    temperature=temperature,
                    experts=None if of_reply is None else of_reply[start:end].ravel(),
                )
            )
            start = end
        return Generation(self.guide.split(segments) if self.guide else segments, finish, of_prompt)
