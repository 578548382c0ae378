"""Choosing next tokens, by inverting the cumulative distribution at each request's own draw."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollstream.algorithms.arrays import to_device
from rollstream.engines.local.plan import upload_together
from rollstream.engines.local.request import Request

_FIRST_CANDIDATES = 256


def sample(
    logits: Tensor, readers: Sequence[tuple[Request, int]]
) -> list[tuple[Request, int, float]]:
    """A token and its log-prob for each request, from the row of logits paired with it.

    The log-prob is taken after temperature and grammar, and before penalties, top-p and top-k. The
    host waits for the device once, however many settings there are. A row that is not finite gives
    a log-prob that is not, and its token means nothing.
    """
    if not readers:
        return []
    alike: defaultdict[Hashable, list[tuple[Request, int]]] = defaultdict(list)
    for request, row in readers:
        sampling = request.sampling
        steering = request if request.guide or sampling.is_penalised else tuple(request.banned)
        alike[sampling.temperature, sampling.top_p, sampling.top_k, steering].append((request, row))

    chosen, alternatives = [], {}
    for members in alike.values():
        requests, rows = zip(*members, strict=True)
        first, sampling = requests[0], requests[0].sampling
        temperature, top_p, top_k = sampling.temperature, sampling.top_p, sampling.top_k
        steered = first if first.guide or sampling.is_penalised or first.banned else None
        distinct, own_rows = upload_together(np.unique(rows, return_inverse=True), logits.device)
        scores = logits[distinct].float()
        if steered and steered.guide:
            scores.masked_fill_(to_device(~steered.guide.allowed(), scores.device), -math.inf)
        if temperature == 0:
            scores = scores.log_softmax(-1)
            tokens = _steer(scores, steered).argmax(-1)[own_rows]
        else:
            scores = scores.div_(temperature).log_softmax(-1)
            # Never 0, which would select a first token that has no probability.
            draws = np.array([1 - request.draw for request in requests], np.float32)
            allowed = _steer(scores, steered)
            tokens = _draw(allowed.exp(), own_rows, to_device(draws, scores.device), top_p, top_k)
            if steered:  # a GPU's running sum can rise by rounding at a token that is forbidden
                tokens = tokens.where(
                    allowed[own_rows, tokens] > -math.inf, allowed.argmax(-1)[own_rows]
                )
        # The log-probs travel beside the tokens, as their bits.
        chosen.append(torch.stack([tokens.int(), scores[own_rows, tokens].view(torch.int32)]))
        if count := max(request.sampling.top_logprobs or 0 for request in requests):
            values, top = (each[own_rows] for each in scores.topk(min(count, scores.shape[-1])))
            alternatives[requests] = torch.stack([top.int(), values.view(torch.int32)])

    columns = [*chosen, *(each.flatten(1) for each in alternatives.values())]
    received = torch.cat(columns, 1).cpu().numpy()
    (ids, bits), start = received[:, : len(readers)], len(readers)
    for requests, sent in alternatives.items():
        _hand_out(requests, received[:, start : (start := start + sent[0].numel())])
    logprobs = bits.view(np.float32)
    in_order = [request for members in alike.values() for request, _ in members]
    return list(zip(in_order, ids.tolist(), logprobs.tolist(), strict=True))


def _hand_out(requests: Sequence[Request], received: NDArray[np.int32]) -> None:
    """Gives each request its alternatives, less those that a grammar forbids."""
    ids, bits = received.reshape(2, len(requests), -1)
    for request, own, values in zip(requests, ids, bits.view(np.float32), strict=True):
        pairs = list(zip(own.tolist(), values.tolist(), strict=True))
        wanted = pairs[: request.sampling.top_logprobs or 0]
        request.alternatives = tuple(pair for pair in wanted if math.isfinite(pair[1]))


def _steer(scores: Tensor, request: Request | None) -> Tensor:
    """Log-probs after the request's penalties and banned tokens. With penalties, of one row."""
    if request is None:
        return scores
    sampling, penalties = request.sampling, np.zeros(scores.shape[-1], np.float32)
    reply = request.tokens[len(request.tokens) - request.reply_length :]
    seen, counts = np.unique(reply, return_counts=True)
    penalties[seen] = counts * sampling.frequency_penalty + sampling.presence_penalty
    penalties[seen] /= sampling.temperature or 1
    penalties[request.banned] = math.inf
    return (scores - to_device(penalties, scores.device)).log_softmax(-1)


def _draw(
    probabilities: Tensor, rows: Tensor, draws: Tensor, top_p: float, top_k: int | None
) -> Tensor:
    if top_p >= 1 and top_k is None:
        cumulative = probabilities.cumsum_(-1)
        return _invert(cumulative, cumulative[:, -1:], rows, draws)
    cumulative, candidates = _likeliest(probabilities, top_p, top_k)
    last_kept = (cumulative[:, :-1] < top_p).sum(-1, keepdim=True)
    return candidates[rows, _invert(cumulative, cumulative.gather(1, last_kept), rows, draws)]


def _likeliest(probabilities: Tensor, top_p: float, top_k: int | None) -> tuple[Tensor, Tensor]:
    """The cumulative mass and the ids of enough top tokens. Sorting them all is seldom needed,
    but costs an accelerator less than asking it whether it is.
    """
    vocab_size = probabilities.shape[-1]
    limit = min(top_k or vocab_size, vocab_size)
    count = _FIRST_CANDIDATES if probabilities.is_cpu else limit
    while True:
        masses, candidates = probabilities.topk(min(count, limit))
        cumulative = masses.cumsum_(-1)
        if count >= limit or cumulative[:, -1].min() >= top_p:
            return cumulative, candidates
        count *= 16


def _invert(cumulative: Tensor, kept_mass: Tensor, rows: Tensor, draws: Tensor) -> Tensor:
    # Searching every row for every draw costs less than copying a row for each draw.
    found = torch.searchsorted(cumulative, kept_mass * draws)
    return found.gather(0, rows[None])[0].clamp_(max=cumulative.shape[-1] - 1)
