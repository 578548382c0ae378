"""Deciding at start-up whether the paged batch and graphs are right for a model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from transformers import PreTrainedModel

from rollstream.engines.interface import Sampling
from rollstream.engines.local.batch import Batch
from rollstream.engines.local.graphs import Recording
from rollstream.engines.local.paged_batch import PagedBatch
from rollstream.engines.local.plain_batch import PlainBatch
from rollstream.engines.local.request import Request
from rollstream.engines.local.routes import RouteNotes
from rollstream.model.accelerator import recorder_for
from rollstream.model.architecture import (
    logprobs_agree,
    mixes_by_attention_alone,
    probe_seeds,
    vision_of,
)
from rollstream.model.experts import experts_in, routers_in
from rollstream.schemas.errors import RollstreamError
from rollstream.schemas.user_input import one_line


@torch.inference_mode()
def choose_batch(
    model: PreTrainedModel,
    *,
    max_batch: int,
    context_length: int,
    budget: int,
    routes: bool,
    graphs: bool,
    notify: Callable[[str], None],
) -> tuple[Batch, str | None]:
    """The fastest batch that is right, and a sentence if there is a faster kind."""
    notes = RouteNotes(model) if routes and routers_in(model) else None
    if vision_of(model):
        fault: str | None = "it reads images"
    elif not mixes_by_attention_alone(model):
        fault = "it has its own kind of layers"
    else:
        fault = _fault_of(model, context_length)
    if fault:
        return PlainBatch(model, budget, notes), (
            f"The local engine cannot batch {type(model).__name__} ({fault}), "
            "so it computes each reply apart, which is much slower."
        )
    recording, notice = _choose_recording(model, context_length, notes) if graphs else (None, None)
    if recording:
        recording = replace(recording, on_failure=partial(_tell_once, notify, set()))
    sizes = {"max_batch": max_batch, "context_length": context_length, "budget": budget}
    return PagedBatch(model, **sizes, recording=recording, notes=notes), notice


def _choose_recording(
    model: PreTrainedModel, context_length: int, notes: RouteNotes | None
) -> tuple[Recording | None, str | None]:
    if (recorder := recorder_for(model.device)) is None:
        return None, None
    name, recording = type(model).__name__, Recording(recorder)
    if notes:  # a graph would run without the hooks that take them
        fault: str | None = "moe.routing_replay reads each step's experts"
    elif not (fault := _fault_of(model, context_length, recording)):
        return recording, None
    elif experts_in(model):
        own_fault, recording = fault, replace(recording, dense_experts=True)
        if not (fault := _fault_of(model, context_length, recording)):
            return recording, (
                f"The experts of {name} cannot run as a CUDA graph on this device ({own_fault}), "
                "so the local engine's graphs compute every expert for every token."
            )
    return None, f"{name} cannot run as a CUDA graph ({fault}), so it decodes more slowly."


def _tell_once(notify: Callable[[str], None], told: set[type], error: RuntimeError) -> None:
    if type(error) not in told:
        told.add(type(error))
        notify(
            f"The local engine could not record a step as a CUDA graph ({one_line(error)}), "
            "so steps of that size run more slowly."
        )


def _fault_of(
    model: PreTrainedModel, context_length: int, recording: Recording | None = None
) -> str | None:
    try:
        seeds = probe_seeds(model.dtype)
        if any(passes_probe(model, context_length, recording, seed) for seed in seeds):
            return None
    except torch.OutOfMemoryError as error:
        raise RollstreamError(
            f"the local engine ran out of memory on {model.device} with only a few tokens "
            f"({one_line(error)}): give its role a larger share under `gpus`, or use a smaller "
            "model or model.dtype"
        ) from error
    except Exception as error:  # each architecture refuses in its own way
        return one_line(error) or type(error).__name__
    return "the results differ from its own forward pass"


@torch.inference_mode()
def passes_probe(
    model: PreTrainedModel, context_length: int, recording: Recording | None = None, seed: int = 0
) -> bool:
    """Two prompts that begin alike, of which the second joins while the first decodes."""
    vocab_size = model.config.get_text_config().vocab_size
    paths = np.random.default_rng(seed).integers(vocab_size, size=(2, 10), dtype=np.int32)
    paths[1, :2] = paths[0, :2]
    stock = model(torch.tensor(paths, dtype=torch.long, device=model.device)).logits

    batch = PagedBatch(
        model, max_batch=2, context_length=context_length, budget=paths.size, recording=recording
    )
    ours, expected = [], []
    for prompt in (paths[0, :4], paths[1, :6], None, None):
        if prompt is not None:
            batch.join(Request(prompt, Sampling(max_new_tokens=4)))
        logits, readers = batch.forward()
        for index, (request, row) in enumerate(readers):
            ours.append(logits[row].clone())
            expected.append(stock[index, len(request.tokens) - 1])
            request.append(paths[index, len(request.tokens)], logprob=0, version=0)
    return logprobs_agree(_logprobs(ours), _logprobs(expected), model.dtype)


def _logprobs(logits: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(logits).float().log_softmax(-1)
