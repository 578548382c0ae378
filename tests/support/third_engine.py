"""An engine as a user would write one: with `rollstream.engines` and nothing else of ours."""

import asyncio
from itertools import groupby

import torch
from transformers import AutoModelForCausalLM

from rollstream.engines import Generation, Segment


class PlainEngine:
    def __init__(self, setup):
        self.setup, self.version = setup, 0
        self.model = AutoModelForCausalLM.from_pretrained(setup.model, dtype=setup.dtype)

    async def generate(self, prompt, sampling, watch=None):
        tokens, sampled, finish = prompt.tolist(), [], "length"
        while len(sampled) < sampling.max_new_tokens and len(tokens) < self.setup.context_length:
            with torch.no_grad():
                logits = self.model(torch.tensor([tokens])).logits[0, -1]
            logprobs = (logits / sampling.temperature).log_softmax(-1)
            tokens.append(token := int(logprobs.exp().multinomial(1)))
            sampled.append((self.version, token, float(logprobs[token])))
            if (watch and watch(token)) or token in self.setup.end_tokens:
                finish = "stop"
                break
            await asyncio.sleep(0)
        segments = []
        for version, run in groupby(sampled, lambda each: each[0]):
            _, ids, logprobs = map(list, zip(*run, strict=True))
            segments.append(
                Segment(
                    tokens=ids, logprobs=logprobs, version=version, temperature=sampling.temperature
                )
            )
        return Generation(segments, finish)

    async def load(self, weights):
        model = self.model
        self.model = type(model).from_pretrained(
            weights.uri,
            config=model.config,
            generation_config=model.generation_config,
            dtype=model.dtype,
        )
        self.version = weights.version

    async def close(self):
        del self.model


def engine(setup):
    torch.manual_seed(int(setup.options["seed"]))
    return PlainEngine(setup)
