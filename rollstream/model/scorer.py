"""Scoring sampled tokens over prefix trees: their log-probs, or with a scalar head their values."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

from rollstream.algorithms.arrays import to_device
from rollstream.model.architecture import rescaling_length, vision_of
from rollstream.model.layouts import Form, keeps_to
from rollstream.model.logprobs import ChunkedHead, Extra, Targets, read_off
from rollstream.model.probes import find_fault, mean_gap
from rollstream.model.sparse_attention import stock_attention
from rollstream.model.tree import PrefixTree, cut, packed_size
from rollstream.model.tree_model import IN_PADDED_BATCHES, RankView, TreeModel
from rollstream.schemas.errors import RollstreamError, out_of_memory
from rollstream.schemas.rollouts import Segment, Trajectory

_BEYOND = Segment(tokens=np.zeros(1, np.int32), logprobs=np.zeros(1, np.float32), version=0)


class Scorer(TreeModel):
    """A call gives float32 log-probs like the sampler's, in the order of `sampled_logprobs`.

    With `extra`, they are the first of two rows.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self.head = ChunkedHead(model)
        self._stock_logits = False
        self._most_tokens = sys.maxsize

    @torch.no_grad()
    def score(self, trajectories: Sequence[Trajectory], budget: int) -> NDArray[np.float32]:
        """The log-probs without gradients, at most `budget` packed tokens at a time.

        After a pass that ran out of memory, all passes are at most half its size.
        """
        scores = [np.empty(0, np.float32)]
        for indices in cut(trajectories, min(budget, self._most_tokens)):
            piece = [trajectories[index] for index in indices]
            try:
                scores.append(self(piece).cpu().numpy())
                continue
            except Exception as error:
                if not out_of_memory(error):
                    raise
                self._most_tokens = (size := packed_size(piece)) // 2
                if len(piece) == 1:
                    raise RollstreamError(
                        f"a rollout of {size:,} tokens does not fit in the device's memory: raise "
                        "this role's share under gpus, or lower rollout.max_new_tokens"
                    ) from error
            # Only out here, since the error holds on to the failed pass's tensors.
            scores.append(self.score(piece, budget))
        return np.concatenate(scores)

    @torch.no_grad()
    def self_check(self, *, trains: bool = False) -> str | None:
        if not self._has_head:
            return super().self_check(trains=trains)
        notice, head_fault = self._choose_form(self._gap_of_logprobs, trains), None
        if self.form == "padded":
            gap = partial(self._gap_of_logprobs, "padded")
            head_fault = find_fault(gap, self.device, self.dtype, self.agree)
        self._stock_logits = head_fault is not None

        name, slower = type(self.model).__name__, IN_PADDED_BATCHES
        if head_fault:
            notice = f"{name} computes its logits in its own way ({head_fault}), so it is {slower}."
        elif vision_of(self.model):
            notice = f"{name} reads images, so it is {slower}."
        sentences = [notice]
        if self.window and self.form != "padded" and not keeps_to(self.form, self.window):
            sentences.append(
                f"{name} has a window of {self.window.length} tokens, so longer rollouts are "
                f"{slower}."
            )
        if length := rescaling_length(self.model):
            sentences.append(
                f"{name} encodes all positions of a batch differently once one is beyond {length}, "
                "so log-probs are exact only while every rollout stays within that length."
            )
        return " ".join(filter(None, sentences)) or None

    def _gap_of_logprobs(self, form: Form, seed: int) -> float:
        self._stock_logits = True
        with stock_attention(self.model):
            stock = self._probe("padded", seed)
        self._stock_logits = False
        return mean_gap(self._probe(form, seed), stock, self.dtype)

    def _logits(self, inputs: dict[str, Any]) -> torch.Tensor:
        logits: torch.Tensor = self.model(**inputs).logits
        return logits

    def _read(
        self, view: RankView, trajectories: Sequence[Trajectory], extra: Extra
    ) -> torch.Tensor:
        targets = Targets.of(view.tree, self.device)
        if self._stock_logits:
            logits = self._outputs_at(view.tree, targets.predictors, self._logits)
            table = targets.as_sampled(logits).log_softmax(-1, dtype=torch.float32)
            found = read_off(table, (targets.rows, targets.tokens), extra)
        else:
            hidden = self._outputs_at(view.tree, targets.predictors, self._states)
            found = self.head(hidden, targets, extra)
        return self._joined(found, view)[slice(None) if extra else 0].clone()


def with_end(trajectory: Trajectory) -> Trajectory:
    """Appends a token, which brings the last one into a tree: that holds only predicting ones."""
    return trajectory.model_copy(update={"segments": [*trajectory.segments, _BEYOND]})


class Values(NamedTuple):
    before: torch.Tensor
    """Of the state before each sampled token, in the order of `sampled_logprobs`."""
    final: torch.Tensor
    """At each trajectory's last token."""


class ValueScorer(TreeModel):
    """A critic or a reward model. A call gives `Values`."""

    def _tree(self, trajectories: Sequence[Trajectory]) -> PrefixTree:
        return super()._tree(list(map(with_end, trajectories)))

    def _read(self, view: RankView, trajectories: Sequence[Trajectory], extra: None) -> Values:
        own = self.model.get_submodule("score")(self._predicting(view))
        values = self._joined(own.T.float(), view)[0]
        ends = np.cumsum([t.sampled_count + 1 for t in trajectories], dtype=int) - 1
        others = np.delete(np.arange(len(values)), ends)
        return Values(*(values[to_device(each, values.device)] for each in (others, ends)))
