"""Deciding at start-up whether the shared batch is right for a model."""

from contextlib import suppress

import numpy as np
import torch
from transformers import PreTrainedModel

from rollstream.engines.interface import Sampling
from rollstream.engines.local.batch import Batch, PlainBatch, SharedBatch
from rollstream.engines.local.graphs import Recorder, forgiving, recorder_for
from rollstream.engines.local.request import Request
from rollstream.engines.local.routes import RouteNotes
from rollstream.model.architecture import (
    logprobs_agree,
    mixes_by_attention_alone,
    probe_seeds,
    vision_of,
)
from rollstream.model.experts import routers_in


@torch.inference_mode()
def choose_batch(
    model: PreTrainedModel, max_batch: int, context_length: int, routes: bool = False
) -> tuple[Batch, str | None]:
    """The fastest batch that is right, and a sentence if that is the slow one."""
    notes = RouteNotes(model) if routes and routers_in(model) else None
    try:
        if vision_of(model):
            cause = "it reads images"
        elif not mixes_by_attention_alone(model):
            cause = "it has its own kind of layers"
        elif not _reproduces_stock(model, context_length):
            cause = "the results differ from its own forward pass"
        else:
            # A graph would run without the hooks that take the notes.
            recorder, notice = (None, None) if notes else _choose_recorder(model, context_length)
            return SharedBatch(model, max_batch, context_length, recorder, notes), notice
    except Exception as error:  # each architecture refuses in its own way
        cause = str(error).partition("\n")[0]
    return PlainBatch(model, notes), (
        f"The local engine cannot batch {type(model).__name__} ({cause}), "
        "so it computes each reply apart, which is much slower."
    )


def _choose_recorder(
    model: PreTrainedModel, context_length: int
) -> tuple[Recorder | None, str | None]:
    if (recorder := recorder_for(model.device)) is None:
        return None, None
    # A model that reads a result on the host in mid-pass cannot be recorded.
    with suppress(Exception):
        if _reproduces_stock(model, context_length, recorder):
            return forgiving(recorder), None
    return None, f"{type(model).__name__} cannot run as a CUDA graph, so it decodes more slowly."


def _reproduces_stock(
    model: PreTrainedModel, context_length: int, recorder: Recorder | None = None
) -> bool:
    seeds = probe_seeds(model.dtype)
    return any(_passes_probe(model, context_length, recorder, seed) for seed in seeds)


def _passes_probe(
    model: PreTrainedModel, context_length: int, recorder: Recorder | None, seed: int
) -> bool:
    """Two prompts that begin alike, of which the second joins while the first decodes."""
    vocab_size = model.config.get_text_config().vocab_size
    paths = np.random.default_rng(seed).integers(vocab_size, size=(2, 10), dtype=np.int32)
    paths[1, :2] = paths[0, :2]
    stock = model(torch.tensor(paths, dtype=torch.long, device=model.device)).logits

    batch = SharedBatch(model, len(paths), max(context_length, paths.shape[1]), recorder)
    ours, expected = [], []
    for prompt in (paths[0, :4], paths[1, :6], *[None] * (2 if recorder else 0)):
        if prompt is not None:
            batch.join(Request(prompt, Sampling(max_new_tokens=4)))
        logits, rows = batch.forward()
        for index, (request, row) in enumerate(zip(batch.requests, rows, strict=True)):
            ours.append(logits[row].clone())
            expected.append(stock[index, len(request.tokens) - 1])
            request.append(paths[index, len(request.tokens)], logprob=0, version=0)
    judged = slice(-4 if recorder else 0, None)  # only the last two steps are graphs
    return logprobs_agree(_logprobs(ours[judged]), _logprobs(expected[judged]), model.dtype)


def _logprobs(logits: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(logits).float().log_softmax(-1)
