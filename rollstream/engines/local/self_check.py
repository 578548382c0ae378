"""Deciding at start-up which batch, which kernel and which graphs are right for a model."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from rollstream.engines.interface import Sampling
from rollstream.engines.local import cpu_kernel
from rollstream.engines.local.batch import (
    CHUNK_TOKENS,
    HEADROOM,
    DecodeBatch,
    PlainBatch,
    RouteRecorder,
    StockPasses,
)
from rollstream.engines.local.graphs import Recording, recorder_for
from rollstream.engines.local.padded_batch import PaddedBatch
from rollstream.engines.local.paged_batch import PagedBatch
from rollstream.engines.local.plan import tile_length
from rollstream.engines.local.request import Request
from rollstream.events import Notify
from rollstream.model.architecture import (
    experts_in,
    is_blind_to_padding,
    mixes_by_attention_alone,
    rescaling_length,
    routers_in,
    vision_of,
)
from rollstream.model.fusion import fuse_gates_and_rotation
from rollstream.model.probes import find_fault, mean_gap
from rollstream.model.sparse_attention import replace_attention, restore_attention, stock_attention
from rollstream.schemas.errors import RollstreamError, one_line

_PROBE_STEPS = 4
_PROBE_CHUNK = 2


@torch.inference_mode()
def choose_batch(
    model: PreTrainedModel,
    *,
    max_batch: int,
    context_length: int,
    budget: int,
    routes: bool,
    graphs: bool,
    notify: Notify,
) -> tuple[DecodeBatch, str | None]:
    """The fastest batch that is right, and a sentence if there is a faster kind."""
    if model.device.type != "cpu":
        fuse_gates_and_rotation(model)
    route_recorder = RouteRecorder(model) if routes and routers_in(model) else None
    if vision_of(model):
        fault: str | None = "it reads images"
    elif not mixes_by_attention_alone(model):
        fault = "it has its own kind of layers"
    else:
        fault = fault_of(model, context_length)
    if fault:
        passes = _stock_passes(model, route_recorder)
        return _unpaged_batch(passes, fault, max_batch, context_length, budget)
    recording, notice = None, None
    if graphs:
        recording, notice = _choose_recording(model, context_length, route_recorder)
    if recording:
        recording = replace(recording, on_failure=partial(_notify_once, notify, set()))
    paged = partial(
        PagedBatch, model, max_batch=max_batch, context_length=context_length, budget=budget
    )
    if not (recording or notice) and cpu_kernel.suits(model, context_length):
        probe = partial(probe_gap, model, context_length, None, with_cpu_kernel=True)
        if not (fault := _fault_in(probe, model)):
            return paged(with_cpu_kernel=True), None
        notice = (
            f"The local engine's kernel for CPUs does not work here ({fault}), "
            "so it decodes more slowly."
        )
    return paged(recording=recording, recorder=route_recorder), notice


def _stock_passes(model: PreTrainedModel, route_recorder: RouteRecorder | None) -> StockPasses:
    """Passes with sparse attention and chunked prompts, where each suits the model."""
    if replace_attention(model) and _fault_in(partial(_plain_gap, model, None), model):
        restore_attention(model)
    # LongRoPE encodes a position by the length of its pass.
    whole = rescaling_length(model) or _fault_in(partial(_plain_gap, model, _PROBE_CHUNK), model)
    return StockPasses(model, route_recorder, None if whole else CHUNK_TOKENS)


def _unpaged_batch(
    passes: StockPasses, why: str, max_batch: int, context_length: int, budget: int
) -> tuple[DecodeBatch, str]:
    """The fastest batch over the model's own cache that is right. `why` it can have no pages."""
    model, name = passes.model, type(passes.model).__name__
    padded = partial(PaddedBatch, passes, max_batch=max_batch, budget=budget)
    if not is_blind_to_padding(model, context_length):
        fault: str | None = "padding would change its results on long sequences"
    elif not (fault := _fault_in(partial(_padded_gap, passes, True), model)):
        return padded(pads=True), (
            f"The local engine batches {name} in padded rows ({why}), "
            "which is slower than its shared pages."
        )
    if not (worse := _fault_in(partial(_padded_gap, passes, False), model)):
        return padded(pads=False), (
            f"The local engine cannot pad {name} ({fault}), "
            "so it batches only replies that begin together on one prompt, which is slower."
        )
    return PlainBatch(passes, budget), (
        f"The local engine cannot batch {name} ({worse}), "
        "so it computes each reply apart, which is much slower."
    )


def _random_text(model: PreTrainedModel, seed: int, *shape: int) -> NDArray[np.int32]:
    vocab_size = model.config.get_text_config().vocab_size
    if vision := vision_of(model):
        vocab_size = max(min(vision.reserved), 1)
    return np.random.default_rng(seed).integers(vocab_size, size=shape, dtype=np.int32)


def _plain_gap(model: PreTrainedModel, chunk: int | None, seed: int) -> float:
    """How far stock passes are from the model's own forward pass, on a prompt of three chunks."""
    tokens = _random_text(model, seed, 3 * _PROBE_CHUNK)
    ours = StockPasses(model, chunk=chunk).feed(tokens, ()).logits
    return mean_gap(_logprobs([ours]), _logprobs([_own_logits(model, tokens)[-1]]), model.dtype)


def _padded_gap(passes: StockPasses, pads: bool, seed: int) -> float:
    """How far the padded batch is from the model's own forward pass, on the seed's random tokens.

    Two replies to a short prompt decode while a long one joins and leaves, and then a fourth joins.
    """
    model = passes.model
    short, twin, long, late = _random_text(model, seed, 4, 24)
    twin[:3] = short[:3]
    images: tuple[bytes, ...] = ()
    # Only where it moves positions: other models' smallest image can take a thousand tokens.
    if (vision := vision_of(model)) and hasattr(model.base_model, "rope_deltas"):
        images, long = (vision.blank[0],), np.insert(long, 2, vision.blank[1])
    paths = {
        Request(path[:length], Sampling(1, images=own)): (path, steps)
        for path, length, own, steps in (
            (short, 3, (), range(6)),
            (twin, 3, (), range(5)),
            (long, len(long) - 3, images, range(1, 4)),
            (late, 5, (), range(4, 6)),
        )
    }
    batch = PaddedBatch(passes, max_batch=len(paths), budget=sys.maxsize, pads=pads)
    ours: dict[Request, list[torch.Tensor]] = {request: [] for request in paths}
    for step in range(6):
        for request, (_, steps) in paths.items():
            if step == steps.start:
                batch.join(request)
            elif step == steps.stop:
                batch.leave(request)
        logits, readers = batch.forward()
        for request, row in readers:
            ours[request].append(logits[row])
            request.append(paths[request][0][len(request.tokens)], logprob=0, version=0)
    plain = [_own_logits(model, r.tokens[:-1], r.sampling.images)[-r.reply_length :] for r in paths]
    return mean_gap(_logprobs([*chain(*ours.values())]), _logprobs([*chain(*plain)]), model.dtype)


def _own_logits(
    model: PreTrainedModel, tokens: NDArray[np.int32], images: tuple[bytes, ...] = ()
) -> torch.Tensor:
    ids = torch.tensor(tokens[None], dtype=torch.long, device=model.device)
    inputs = vision.inputs(model, ids, [images]) if (vision := vision_of(model)) else {}
    with stock_attention(model):
        logits: torch.Tensor = model(input_ids=ids, **inputs).logits[0]
    return logits


def _choose_recording(
    model: PreTrainedModel, context_length: int, route_recorder: RouteRecorder | None
) -> tuple[Recording | None, str | None]:
    if (recorder := recorder_for(model.device)) is None:
        return None, None
    name, recording = type(model).__name__, Recording(recorder)
    if route_recorder:  # a graph would run without the hooks that take them
        fault: str | None = "moe.routing_replay reads each step's experts"
    elif not (fault := fault_of(model, context_length, recording)):
        return recording, None
    elif experts_in(model):
        own_fault, recording = fault, replace(recording, dense_experts=True)
        if not (fault := fault_of(model, context_length, recording)):
            return recording, (
                f"The experts of {name} cannot run as a CUDA graph on this device ({own_fault}), "
                "so the local engine's graphs compute every expert for every token."
            )
    return None, f"{name} cannot run as a CUDA graph ({fault}), so it decodes more slowly."


def _notify_once(notify: Notify, reported: set[type], error: RuntimeError) -> None:
    if type(error) not in reported:
        reported.add(type(error))
        notify(
            f"The local engine could not record a step as a CUDA graph ({one_line(error)}), "
            "so steps of that size run more slowly."
        )


def fault_of(
    model: PreTrainedModel, context_length: int, recording: Recording | None = None
) -> str | None:
    """Why the paged batch is wrong for the model, with that recording if one is given."""
    return _fault_in(partial(probe_gap, model, context_length, recording), model)


def _fault_in(probe: Callable[[int], float], model: PreTrainedModel) -> str | None:
    try:
        return find_fault(probe, model.device, model.dtype)
    except torch.OutOfMemoryError as error:
        raise RollstreamError(
            f"the local engine ran out of memory on {model.device} with only a few tokens "
            f"({one_line(error)}): give its role a larger share under `gpus`, or use a smaller "
            "model or model.dtype"
        ) from error


@torch.inference_mode()
def probe_gap(
    model: PreTrainedModel,
    context_length: int,
    recording: Recording | None = None,
    seed: int = 0,
    with_cpu_kernel: bool = False,
) -> float:
    """How far the paged batch is from the model's own forward pass, on the seed's random tokens.

    A short prompt decodes while three more join. One of them fills a tile, so its reply goes on
    into the next. The other two are its beginnings, which show whether a token sees later ones.
    """
    tile = min(tile_length(model.device), max(context_length - _PROBE_STEPS, 1))
    lengths = (4, tile, 4, 6)
    vocab_size = model.config.get_text_config().vocab_size
    size = (len(lengths), max(lengths) + _PROBE_STEPS)
    paths = np.random.default_rng(seed).integers(vocab_size, size=size, dtype=np.int32)
    for path, common in zip(paths, (2, *lengths[1:]), strict=True):
        path[:common] = paths[1, :common]
    requests = [Request(p[:n], Sampling(_PROBE_STEPS)) for p, n in zip(paths, lengths, strict=True)]
    batch = PagedBatch(
        model,
        max_batch=len(paths),
        context_length=context_length,
        budget=paths.size + HEADROOM * len(paths),
        recording=recording,
        with_cpu_kernel=with_cpu_kernel,
    )
    ours: list[list[torch.Tensor]] = [[] for _ in paths]
    for step in range(_PROBE_STEPS):
        for request in requests[len(batch.requests) : None if step else 1]:
            batch.join(request)
        logits, readers = batch.forward()
        for path, found, (request, row) in zip(paths, ours, readers, strict=False):
            found.append(logits[row].clone())
            request.append(path[len(request.tokens)], logprob=0, version=0)
    plain = []
    for request in requests:
        tokens = torch.tensor(request.tokens[None, :-1], dtype=torch.long, device=model.device)
        plain += model(tokens).logits[0, -request.reply_length :]
    return mean_gap(_logprobs([*chain(*ours)]), _logprobs(plain), model.dtype)


def _logprobs(logits: list[torch.Tensor]) -> torch.Tensor:
    return torch.stack(logits).float().log_softmax(-1)
